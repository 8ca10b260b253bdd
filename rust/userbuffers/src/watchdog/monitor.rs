//! What the watchdog knows of one window: whether it is stuck, on whom, and how to free it.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::Duration;

use lru::LruCache;
use te_overlap_device::{Address, Finding, Result, SideChannel, futex, lock};
use te_overlap_plan::Peers;

use super::tags::{Tag, Tags};
use crate::identity::Identity;
use crate::nccl::Communicator;
use crate::process::Peer;
use crate::signals::page::Row;
use crate::signals::stream_ops::Signals;
use crate::signals::wait_word::{SEEN, Wait};

/// Where the flags cannot be read, a wait this long on a dead peer is taken to be stuck.
const BLIND_PATIENCE: Duration = Duration::from_secs(2);
/// How long a peer that has refused the call is left to print its own error.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(2);
/// How long the watchdog of a peer that is in another call is given to describe it.
const DESCRIPTION_PATIENCE: Duration = Duration::from_millis(500);
/// A caller whose shapes never repeat must not fill memory with descriptions.
const MAX_DESCRIPTIONS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// A report has to fit the page.
const NAME_CHARS: usize = 64;

/// Watches one rank's waits on one window.
pub(crate) struct Monitor {
    pub signals: Signals,
    /// The window's number among its group's.
    pub object: u64,
    /// What the caller calls the object.
    given_name: Mutex<Option<String>>,
    peers: Vec<Peer>,
    pub communicator: Option<Arc<Communicator>>,
    /// The ranks' alarms in device memory that have yet to be sounded. `None` if the flags are not in
    /// device memory, or once that is freed.
    pub silent_alarms: Mutex<Option<Vec<Address>>>,
    /// How many calls have been queued.
    pub calls: AtomicU64,
    /// How long the current wait has lasted.
    waited: Mutex<Duration>,
    /// The latest kinds of call, by signature.
    descriptions: Mutex<LruCache<u32, String>>,
    /// Whether its waits count in the group's [`Waits`](super::waits::Waits).
    pub is_sampled: bool,
    pub tags: Tags,
    /// What to log if a kernel sets the warning word on the page.
    pub warning: OnceLock<String>,
    has_warned: Once,
    /// Puts the finding on the page in words.
    pub explain: OnceLock<Box<dyn Fn(Finding) -> String + Send + Sync>>,
}

/// How long a wait may last, and what the report then advises.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub timeout: Duration,
    pub advice: &'static str,
}

impl Deadline {
    pub fn usual(timeout: Duration) -> Self {
        let advice = "Look there for a hang or a skipped call, or raise UB_TIMEOUT";
        Self { timeout, advice }
    }
}

/// A rank's stream that has yet to get some signals.
pub(crate) struct Waiting<'a> {
    monitor: &'a Monitor,
    wait: Wait,
    pub rank: usize,
    /// The ranks that have not signalled.
    pub awaited: Vec<usize>,
    /// The wait word, without `SEEN`.
    pub word: u64,
    /// Whether the rank's watchdog has seen this very wait before.
    pub is_seen: bool,
    /// Known only for this rank's own waits.
    pub tag: Option<Tag>,
}

impl Waiting<'_> {
    /// The rank, the object and the call, if the wait is this rank's own.
    pub fn position(&self) -> String {
        self.monitor.position(Some(&self.wait))
    }
}

/// The ranks at the ends of the chains of waits that lead from `rank` through the peers in `direct`.
/// A peer that is itself waiting is not the one to look at.
pub(crate) fn ends_of_chains(
    rank: usize,
    direct: Vec<usize>,
    awaited_by: impl Fn(usize) -> Vec<usize>,
) -> BTreeSet<usize> {
    let (mut unvisited, mut visited, mut ends) = (direct, BTreeSet::from([rank]), BTreeSet::new());
    while let Some(rank) = unvisited.pop() {
        if visited.insert(rank) {
            let awaited = awaited_by(rank);
            ends.extend(awaited.is_empty().then_some(rank));
            unvisited.extend(awaited);
        }
    }
    ends
}

/// How an attempt to release a stream has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    NoWait,
    /// The wait has been released, or is new since the last attempt.
    Moving,
    /// The flag is in device memory, which only a second CUDA context can write while streams wait.
    NeedsSideChannel,
    Impossible,
}

impl Monitor {
    /// With no communicator.
    pub fn new(signals: Signals, object: u64, peers: Vec<Peer>) -> Self {
        Self {
            silent_alarms: Mutex::new(signals.device_words.clone().map(|words| words.alarms)),
            signals,
            object,
            given_name: Mutex::default(),
            peers,
            communicator: None,
            calls: 0.into(),
            waited: Mutex::default(),
            descriptions: Mutex::new(LruCache::new(MAX_DESCRIPTIONS)),
            is_sampled: true,
            tags: Tags::new(),
            warning: OnceLock::new(),
            has_warned: Once::new(),
            explain: OnceLock::new(),
        }
    }

    fn rank(&self) -> usize {
        self.signals.rank
    }

    fn row(&self, rank: usize) -> &Row {
        self.signals.page.row(rank)
    }

    pub fn identities(&self) -> Vec<Identity> {
        Vec::from_iter(self.peers.iter().map(|peer| peer.identity.clone()))
    }

    pub fn has_had_calls(&self) -> bool {
        self.calls.load(SeqCst) > 0
    }

    /// The waits of all ranks that this rank can see.
    pub fn waiting(&self) -> impl Iterator<Item = Waiting<'_>> {
        (0..self.peers.len()).filter_map(|rank| {
            let wait_word = &self.row(rank).wait_word;
            let word = wait_word.load(SeqCst);
            let wait = self.decode(word)?;
            let awaited = self.awaited_in(rank, &wait);
            // The flags that were read belong to this wait only if the stream is still in it.
            let is_waiting = !awaited.is_empty() && wait_word.load(SeqCst) | SEEN == word | SEEN;
            is_waiting.then(|| Waiting {
                monitor: self,
                rank,
                awaited,
                word: word & !SEEN,
                is_seen: word & SEEN != 0,
                tag: (rank == self.rank())
                    .then(|| self.tags.of(wait.call))
                    .flatten(),
                wait,
            })
        })
    }

    /// Keeps a description of the calls with `signature`. `describe` runs only for a new one.
    pub fn remember(&self, signature: u32, describe: impl FnOnce() -> String) {
        lock(&self.descriptions).get_or_insert(signature, describe);
    }

    pub fn description(&self, signature: u32) -> String {
        let known = lock(&self.descriptions).peek(&signature).cloned();
        known.unwrap_or("a call that was queued or captured long ago".into())
    }

    /// Logs the owner's [`warning`](Self::warning), once, if a kernel has asked for that.
    pub fn log_warning(&self) {
        let is_due = self.signals.row().warning.load(SeqCst) != 0;
        if let Some(text) = self.warning.get().filter(|_| is_due) {
            (self.has_warned).call_once(|| log::warn!("{}: {text}", self.name()));
        }
    }

    /// The rank and the object, as reports name them.
    pub fn name(&self) -> String {
        let (rank, object) = (&self.peers[self.rank()].identity, self.object);
        match &*lock(&self.given_name) {
            Some(name) => format!("{rank}, object {object} ({name})"),
            None => format!("{rank}, object {object}"),
        }
    }

    pub fn set_name(&self, name: &str) {
        let printable = name.chars().filter(|character| !character.is_control());
        *lock(&self.given_name) = Some(printable.take(NAME_CHARS).collect());
    }

    /// Whether a peer on this host has destroyed the window.
    pub fn is_closed_at_a_peer(&self) -> bool {
        let mut peers = (0..self.peers.len()).filter(|&peer| peer != self.rank());
        peers.any(|peer| self.row(peer).closed.load(SeqCst) != 0)
    }

    /// The rank that has sounded the alarm in this rank's device memory, if a call has seen that.
    fn far_alarm(&self) -> Option<&Peer> {
        let word = self.signals.row().far_alarm.load(SeqCst) as usize;
        self.peers.get(word.checked_sub(1)?)
    }

    /// The report of a wrong element that one of this rank's kernels has found.
    fn finding(&self) -> Option<String> {
        let explanation = self.explain.get()?(self.signals.row().finding.read()?);
        Some(format!("{explanation}. Seen by {}", self.name()))
    }

    /// The report of a failure that another rank or a kernel has found.
    pub fn relayed(&self) -> Option<String> {
        let from_afar = || {
            let finder = &self.far_alarm()?.identity;
            Some(finder.who("has found a failure") + ". Its own output says which")
        };
        // After any other failure, results are wrong as a matter of course.
        let Some(cause) = self.signals.page.alarm().or_else(from_afar) else {
            return self.finding();
        };
        let stopped = self.position(self.wait_of(self.rank()).as_ref());
        Some(format!("{cause}. That has stopped {stopped}"))
    }

    /// The report of a failure, if there is one. The last look was `interval` ago.
    pub fn inspect(&self, interval: Duration, deadline: Option<Deadline>) -> Option<String> {
        if let Some(report) = self.relayed() {
            return Some(report);
        }
        let wait_word = &self.signals.row().wait_word;
        let word = wait_word.load(SeqCst);
        let wait = self.decode(word)?;
        let mut waited = lock(&self.waited);
        if word & SEEN == 0 {
            // The wait is new since the last look.
            let _ = wait_word.compare_exchange(word, word | SEEN, SeqCst, SeqCst);
            *waited = Duration::ZERO;
            // Peers that find themselves in another call name this one in their reports.
            let (row, signature) = (self.signals.row(), wait.call.signature);
            row.described.store(0, SeqCst);
            row.description.write(&self.description(signature));
            row.described.store(signature, SeqCst);
            return None;
        }
        *waited += interval;
        let mut distances = wait.distances.clone();
        let certain = distances.find_map(|distance| self.certain_cause(&wait, distance, *waited));
        let expired = deadline.filter(|deadline| *waited >= deadline.timeout);
        let cause = certain.or_else(|| self.blame(expired?))?;
        // The flags that were read belong to this wait only if the stream is still in it.
        (wait_word.load(SeqCst) == word)
            .then(|| format!("{cause}. Seen by {}", self.position(Some(&wait))))
    }

    /// Lets the stream past its current wait, if the CPU can.
    pub fn release(&self) -> Release {
        let wait_word = &self.signals.row().wait_word;
        let word = wait_word.load(SeqCst);
        let Some(wait) = self.decode(word) else {
            return Release::NoWait;
        };
        for distance in wait.distances {
            let flag = self.signals.page.flag(self.rank(), wait.phase, distance);
            futex::store(flag, wait.call.signature);
        }
        match &self.communicator {
            Some(communicator) if !communicator.abort() => Release::Impossible,
            None if !self.signals.are_on_page && word & SEEN != 0 => Release::NeedsSideChannel,
            _ => {
                let _ = wait_word.compare_exchange(word, word | SEEN, SeqCst, SeqCst);
                Release::Moving
            }
        }
    }

    /// Whether peers that share no page may know nothing of a failure.
    pub fn has_peers_to_tell(&self) -> bool {
        // The lock is held for as long as a write takes, and the driver may never return from one.
        let alarms = self.silent_alarms.try_lock();
        self.far_alarm().is_none() && alarms.map_or(true, |it| it.iter().flatten().count() > 0)
    }

    /// Tells all ranks' devices, where they share no page, that no result can be trusted any more.
    pub fn sound_device_alarms(&self, channel: &dyn SideChannel) -> Result<()> {
        let finder = u32::try_from(self.rank() + 1).unwrap_or(u32::MAX);
        if let Some(alarms) = &mut *lock(&self.silent_alarms) {
            while let Some(&alarm) = alarms.last() {
                // SAFETY: the window's memory stays mapped while the lock is held.
                unsafe { channel.store(alarm, finder)? };
                alarms.pop();
            }
        }
        Ok(())
    }

    /// Lets the stream past a wait on device memory. False if it is in none.
    pub fn raise_device_flags(&self, channel: &dyn SideChannel) -> Result<bool> {
        let mapped = lock(&self.silent_alarms);
        let Some(wait) = self.wait_of(self.rank()).filter(|_| mapped.is_some()) else {
            return Ok(false);
        };
        for distance in wait.distances {
            let flag = self.signals.flag(self.rank(), wait.phase, distance);
            // SAFETY: the window's memory stays mapped while the lock is held, and `decode` has
            // checked the distance.
            unsafe { channel.store(flag, wait.call.signature)? };
        }
        Ok(true)
    }

    /// What `rank`'s stream is waiting for, as far as this rank can see.
    fn wait_of(&self, rank: usize) -> Option<Wait> {
        self.decode(self.row(rank).wait_word.load(SeqCst))
    }

    /// Every rank can write to the page, so a word may name distances that the group lacks.
    fn decode(&self, word: u64) -> Option<Wait> {
        Wait::decode(word, self.calls.load(SeqCst))
            .filter(|wait| wait.distances.end <= self.peers.len())
    }

    /// The rank, the object and the call.
    fn position(&self, wait: Option<&Wait>) -> String {
        let Some(Wait { call, .. }) = wait else {
            return self.name();
        };
        let description = self.description(call.signature);
        format!("{}, call {}, {description}", self.name(), call.number)
    }

    /// The peer that raises `rank`'s flag at `distance`.
    fn sender(&self, rank: usize, wait: &Wait, distance: usize) -> usize {
        let ranks = self.peers.len();
        wait.phase.sender(Peers { rank, ranks }, distance)
    }

    /// The flag, if it can be read. One that NCCL carries may be on its way while it is still 0.
    fn flag(&self, rank: usize, wait: &Wait, distance: usize) -> Option<u32> {
        let page = &self.signals.page;
        let flag = page.flag(rank, wait.phase, distance).load(SeqCst);
        (self.signals.are_on_page || flag != 0).then_some(flag)
    }

    /// The ranks whose signals `rank`'s stream has yet to get.
    fn awaited_by(&self, rank: usize) -> Vec<usize> {
        (self.wait_of(rank)).map_or(Vec::new(), |wait| self.awaited_in(rank, &wait))
    }

    fn awaited_in(&self, rank: usize, wait: &Wait) -> Vec<usize> {
        let is_late =
            |&distance: &usize| self.flag(rank, wait, distance) != Some(wait.call.signature);
        let late = wait.distances.clone().filter(is_late);
        late.map(|distance| self.sender(rank, wait, distance))
            .collect()
    }

    /// Names the ranks at the ends of the chains of waits that start here.
    fn blame(&self, Deadline { timeout, advice }: Deadline) -> Option<String> {
        let direct = self.awaited_by(self.rank());
        let mut ends = ends_of_chains(self.rank(), direct.clone(), |rank| self.awaited_by(rank));
        if ends.is_empty() {
            ends.extend(direct);
        }
        let late = ends.iter().map(|&rank| &self.peers[rank].identity);
        let cause = Identity::each_who(late, &format!("has not answered within {timeout:?}"));
        (!ends.is_empty()).then(|| format!("{cause}. {advice}"))
    }

    /// Why `peer` has skipped the call in which this rank waits, if it has. Its next call may be on
    /// another object, where it would raise no flag that shows the difference.
    fn skipped_by(&self, peer: usize, wait: &Wait) -> Option<String> {
        let (theirs, ours) = (self.row(peer), self.signals.row());
        // Numbers alone would not do: a rank that replays a call does not count it.
        let has_skipped = theirs.total_skipped.load(SeqCst) > ours.total_skipped.load(SeqCst)
            && theirs.latest_skipped.load(SeqCst) == wait.call.number;
        has_skipped.then(|| format!(". Its cause: {}", theirs.skip_reason.read()))
    }

    /// The report for a `peer` whose `flag` is another call's, once it has had time to describe it.
    fn other_call(&self, peer: usize, flag: u32, wait: &Wait, waited: Duration) -> Option<String> {
        let theirs = match self.row(peer).described.load(SeqCst) == flag {
            true => format!(": {}", self.row(peer).description.read()),
            false if waited < DESCRIPTION_PATIENCE => return None,
            false => ", which its own report describes".into(),
        };
        Some(format!(
            "{}{theirs}{}. All ranks must make the same calls on the same objects, and a call that \
             one refuses must be refused by all",
            self.peers[peer].identity.who("is in a different call"),
            self.skipped_by(peer, wait).unwrap_or_default()
        ))
    }

    /// Why the peer at `distance` will never answer, if that is certain.
    fn certain_cause(&self, wait: &Wait, distance: usize, waited: Duration) -> Option<String> {
        let peer = self.sender(self.rank(), wait, distance);
        // A peer raises its flag before it goes, so the flag is read last.
        let closed = self.row(peer).closed.load(SeqCst) != 0;
        let (exit, identity) = (self.peers[peer].exit(), &self.peers[peer].identity);
        match self.flag(self.rank(), wait, distance) {
            Some(value) if value == wait.call.signature => None,
            Some(value) if value != 0 => self.other_call(peer, value, wait, waited),
            None if waited < BLIND_PATIENCE => None,
            _ => {
                let skipped = self.skipped_by(peer, wait);
                let left = closed
                    .then(|| identity.who("has destroyed the object without making this call"));
                let is_due = skipped.is_some() && waited >= REFUSAL_PATIENCE;
                let refused = is_due.then(|| identity.who("has skipped this call"));
                Some(exit.or(left).or(refused)? + &skipped.unwrap_or_default())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use te_overlap_device::{Mapping, open_host};
    use te_overlap_plan::Phase;

    use super::*;
    use crate::signals::call_id::CallId;
    use crate::signals::page::Page;
    use crate::signals::wait_word::MAX_RANKS;

    #[test]
    fn a_wait_on_ranks_outside_the_group_counts_as_none() {
        let mapping = Arc::new(Mapping::private(Page::bytes(2)).unwrap());
        let pinned = open_host(1).pin(mapping.clone()).unwrap();
        let page = Page::new(mapping, &pinned, 2);
        let peers = [0, 1].map(|rank| Peer::new(Identity::in_job(rank, 2)));
        let monitor = Monitor::new(Signals::on_page(page.clone(), 0), 0, peers.into());
        monitor.calls.store(1, SeqCst);
        let show = |rank, distances| {
            let (call, phase) = (CallId::new(1, []), Phase::Close);
            let wait = Wait {
                call,
                phase,
                distances,
            };
            page.row(rank).wait_word.store(wait.encode() | SEEN, SeqCst);
        };
        let inspect = || monitor.inspect(Duration::ZERO, Some(Deadline::usual(Duration::ZERO)));

        show(0, 1..MAX_RANKS);
        assert_eq!(inspect(), None);
        assert_eq!(monitor.release(), Release::NoWait);
        assert_eq!(page.flag(1, Phase::Open, 1).load(SeqCst), 0);

        show(0, 1..2);
        show(1, 1..MAX_RANKS);
        assert!(inspect().unwrap().contains("rank 1 has not answered"));
    }
}
