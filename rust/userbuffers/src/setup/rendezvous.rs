//! Rounds of the caller's all-gather, in which each rank says how it has fared.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use te_overlap_device::{Error, Result, ensure};

use super::bootstrap::{Bootstrap, MAX_BOOTSTRAP_RANKS};
use super::record::{
    self, LONG_RECORD_BYTES, Origin, Outcome, RECORD_BYTES, Record, Terms, Wishes,
};
use crate::group::Group;
use crate::identity::Identity;
use crate::process::{Peer, all_alive};
use crate::variables::timeout_from_env;

/// How often a round that takes long is looked at.
const TICK: Duration = Duration::from_millis(250);
/// A round that takes this long is worth a warning, whatever the timeout.
const SLOW_ROUND: Duration = Duration::from_secs(120);

/// One rank's part in the rounds of one set-up.
pub(super) struct Rendezvous<'a> {
    pub bootstrap: &'a mut dyn Bootstrap,
    group: Option<&'a Group>,
    identity: Identity,
    /// This group's positions in the all-gather.
    members: Range<usize>,
    terms: Terms,
    /// The members, from the first round on.
    pub peers: Vec<Peer>,
    /// This rank's, and after a round all ranks'.
    pub wishes: Wishes,
    /// Where the cause lies, if this rank brings an error to the next round.
    pub origin: Origin,
    start: Instant,
}

/// Takes the place of a constructor that cannot even begin, so that the other ranks' constructors
/// fail too instead of waiting. Returns the error that all ranks get.
pub fn refuse(bootstrap: &mut dyn Bootstrap, error: Error) -> Error {
    let agreed = agree::<()>(bootstrap, Err(error.clone()), &[]);
    agreed.err().unwrap_or(error)
}

/// One round by itself. Each rank gets its own `outcome` back if all have succeeded, with the same
/// `terms`.
pub fn agree<T>(
    bootstrap: &mut dyn Bootstrap,
    outcome: Result<T>,
    terms: &[(&str, String)],
) -> Result<T> {
    // There is no other way to try, so any error is final.
    let outcome = outcome.map_err(|error| Error::Invalid(error.to_string()));
    Rendezvous::without_group(bootstrap, terms).confirm("comparing the ranks", outcome)
}

impl<'a> Rendezvous<'a> {
    /// Every round fails unless all ranks have the same `terms`.
    pub fn new(
        bootstrap: &'a mut dyn Bootstrap,
        group: &'a Group,
        terms: &[(&str, String)],
    ) -> Result<Self> {
        let (position, size) = (bootstrap.rank(), bootstrap.ranks());
        let (rank, ranks) = (group.rank(), group.ranks());
        if position >= size || size % ranks != 0 || position % ranks != rank {
            let problem = format!(
                "rank {rank} of {ranks} cannot be position {position} of {size} in the all-gather"
            );
            return Err(refuse(bootstrap, Error::Invalid(problem)));
        }
        Ok(Self {
            group: Some(group),
            identity: bootstrap.identity().on(&**group.device()),
            members: position - rank..position - rank + ranks,
            ..Self::without_group(bootstrap, terms)
        })
    }

    fn without_group(bootstrap: &'a mut dyn Bootstrap, terms: &[(&str, String)]) -> Self {
        let owned = |(name, value): &(&str, String)| (name.to_string(), value.clone());
        Self {
            identity: bootstrap.identity(),
            bootstrap,
            group: None,
            members: 0..0,
            terms: terms.iter().map(owned).collect(),
            peers: Vec::new(),
            wishes: Wishes::default(),
            origin: Origin::Here,
            start: Instant::now(),
        }
    }

    /// A round about this rank's `result` of `phase`, of which it sends only what `tell` makes. It
    /// returns the result and what each member has told, if all have succeeded.
    ///
    /// Otherwise all ranks get the same error. That is [`Error::Unavailable`], a reason to try another
    /// way, if no rank had worse than that or an error of the system's, and else [`Error::Setup`].
    pub fn settle<Kept, Told: Serialize + DeserializeOwned>(
        &mut self,
        phase: &str,
        result: Result<Kept>,
        tell: impl FnOnce(&Kept) -> Told,
    ) -> Result<(Kept, Vec<Told>)> {
        let result = result.map_err(Error::into_refusal);
        let mine = result.as_ref().map(tell).map_err(Error::clone);
        // The caller's all-gather might wait for ever for a dead rank.
        all_alive(&self.peers)?;
        let ranks = self.bootstrap.ranks();
        ensure!(
            (1..=MAX_BOOTSTRAP_RANKS).contains(&ranks),
            "the all-gather has {ranks} ranks, and the limit is {MAX_BOOTSTRAP_RANKS}"
        );
        let has_failed = |group: &Group| group.is_replaceable && group.check().is_err();
        self.wishes.new_group |= self.group.is_some_and(has_failed);
        let record = Record {
            position: self.bootstrap.rank(),
            identity: self.identity.clone(),
            terms: self.terms.clone(),
            wishes: self.wishes,
            outcome: Outcome::of(mine, std::mem::replace(&mut self.origin, Origin::Here)),
        };
        let mut all = self.all_gather(phase, &record.to_bytes(RECORD_BYTES))?;
        if record::any_is_too_long(&all) {
            all = self.all_gather(phase, &record.to_bytes(LONG_RECORD_BYTES))?;
        }

        let records = record::read(&all, all.len() / ranks)?;
        for Record { wishes, .. } in &records {
            self.wishes.new_group |= wishes.new_group;
            self.wishes.first_contact |= wishes.first_contact;
            self.wishes.nccl |= wishes.nccl;
        }
        if let Some(group) = self.group.filter(|_| self.wishes.new_group) {
            group.is_retired.store(true, Relaxed);
            let reason = "the group has failed, or a rank has left it";
            return Err(Error::Setup(reason.into()));
        }
        if self.peers.is_empty() {
            let meet = |record: &Record| Peer::new(record.identity.clone());
            self.peers = records[self.members.clone()].iter().map(meet).collect();
        }
        let mut told = record::values(&records)?;
        Ok((result?, told.drain(self.members.clone()).collect()))
    }

    /// The caller's code cannot be interrupted, so a thread at least says what it is waiting for.
    fn all_gather(&mut self, phase: &str, mine: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; mine.len() * self.bootstrap.ranks()];
        let timeout = (self.group).map_or_else(timeout_from_env, |group| group.config.timeout);
        let timeout = timeout.unwrap_or(SLOW_ROUND).min(SLOW_ROUND);
        let (rank, peers) = (&self.identity, &self.peers);
        let waiter = &format!("{rank} is in the bootstrap all-gather after {phase}");
        log::debug!("{waiter}, {:.1?} into set-up", self.start.elapsed());
        let outcome = std::thread::scope(|scope| {
            let (_until_return, returned) = channel();
            let warn = move || warn_unless(&returned, waiter, timeout, peers);
            let _ = std::thread::Builder::new().spawn_scoped(scope, warn);
            self.bootstrap.all_gather(mine, &mut all)
        });
        outcome.map(|()| all).map_err(|error| match error {
            Error::Unavailable(reason) => Error::System(reason),
            other => other,
        })
    }

    /// A round with nothing to tell but success.
    pub fn confirm<Kept>(&mut self, phase: &str, result: Result<Kept>) -> Result<Kept> {
        Ok(self.settle(phase, result, |_| ())?.0)
    }
}

/// Warns once, of a dead peer or else of the `timeout`, unless the all-gather has `returned` first.
fn warn_unless(returned: &Receiver<()>, waiter: &str, timeout: Duration, peers: &[Peer]) {
    let start = Instant::now();
    // A peer may leave straight after its own part, so its exit counts only one tick later.
    let mut exit = None;
    while returned.recv_timeout(TICK.min(timeout)) == Err(RecvTimeoutError::Timeout) {
        let late =
            || format!("some rank has not reached this constructor's callback within {timeout:?}");
        if let Some(cause) = exit.or_else(|| (start.elapsed() >= timeout).then(late)) {
            return log::warn!("{cause}. {waiter}, and goes on waiting");
        }
        exit = peers.iter().find_map(Peer::exit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_all_gather_of_too_many_ranks_is_refused() {
        struct Crowd(usize);

        impl Bootstrap for Crowd {
            fn rank(&self) -> usize {
                0
            }

            fn ranks(&self) -> usize {
                self.0
            }

            fn all_gather(&mut self, _: &[u8], _: &mut [u8]) -> Result<()> {
                Ok(())
            }
        }

        for ranks in [MAX_BOOTSTRAP_RANKS + 1, 1 << 40, usize::MAX] {
            let error = agree(&mut Crowd(ranks), Ok(()), &[]).unwrap_err();
            assert!(error.to_string().ends_with("the limit is 65536"), "{error}");
        }
    }
}
