//! One buffer on every rank, and the signals between the ranks.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use te_overlap_device::{Address, Error, Poison, ProgressWords, Result, SignalOp, Stream};
use te_overlap_plan::{Hardware, Peers, Phase, Transport};

use crate::group::Group;
use crate::nccl::{Message, SendReceive};
use crate::process::all_survive;
use crate::settings::OnFailure;
use crate::setup::Link;
use crate::setup::bootstrap::Bootstrap;
use crate::setup::path::Path;
use crate::signals::call_id::CallId;
use crate::signals::flags::{FLAG_BYTES, flag_offset};
use crate::signals::page::Skipped;
use crate::signals::stream_ops::queue;
use crate::signals::wait_word::Wait;
use crate::trust::Feature;
use crate::watchdog::monitor::{DeviceFlags, Monitor, lock};

/// A buffer on each rank of a group. Its owner must let all its work finish before dropping it.
///
/// # Safety
/// The `unsafe` methods queue steps of a plan. The plans of all ranks must pass the verifier
/// together, and addresses are subject to the rules of [`Device`](te_overlap_device::Device).
pub struct Window {
    monitor: Arc<Monitor>,
    pub(crate) link: Link,
    /// The number of the latest call that has signalled, where flags are in device memory.
    latest_signalled: AtomicU64,
    /// How many calls this rank has [skipped](Self::skip) since the last that it queued.
    skipped: AtomicU64,
    /// The same since set-up.
    total_skipped: AtomicU64,
    /// The capture of the latest captured call, and `total_skipped` at that call.
    latest_captured: Mutex<(Option<u64>, u64)>,
    group: Arc<Group>,
}

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl Window {
    /// Sets up a buffer of `bytes` together with all other ranks, which must have the same `terms`.
    pub fn connect(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        bytes: usize,
        terms: &[(&str, String)],
    ) -> Result<Self> {
        Ok(Self::new(
            group,
            Link::connect(group, bootstrap, bytes, terms)?,
        ))
    }

    /// A window with no peers, for benchmarks: each signal comes back as the matching one of a peer,
    /// and every peer's buffer is said to be at `peers`.
    ///
    /// # Safety
    /// The group's device must intercept copies to and from there.
    pub unsafe fn mirrored(group: &Arc<Group>, bytes: usize, peers: Address) -> Result<Self> {
        Ok(Self::new(group, Link::mirrored(group, bytes, peers)?))
    }

    fn new(group: &Arc<Group>, link: Link) -> Self {
        let signals = &link.mapped.signals;
        let device_flags = signals.device_words.as_ref().map(|words| DeviceFlags {
            own: signals.flags[group.rank()],
            silent_alarms: words.alarms.clone(),
        });
        let (rank, object) = (group.rank(), group.next_object());
        let (page, peers) = (signals.page.clone(), link.mapped.peers.clone());
        let mut monitor = Monitor::new(page, rank, object, link.mapped.buffers[rank], peers);
        (monitor.device_flags, monitor.communicator) =
            (device_flags.into(), link.communicator.clone());
        let monitor = Arc::new(monitor);
        group.watchdog.watch(&monitor);
        for (way, reason) in &link.path.declined {
            log::info!("{}: no {way}: {reason}", monitor.name());
        }
        log::info!(
            "{}: {} bytes on {}; {}",
            monitor.name(),
            link.mapped.layout.scales,
            group.device().info().name,
            link.path
        );
        Self {
            monitor,
            link,
            latest_signalled: AtomicU64::new(0),
            skipped: AtomicU64::new(0),
            total_skipped: AtomicU64::new(0),
            latest_captured: Mutex::default(),
            group: group.clone(),
        }
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// How the ranks reach each other.
    pub fn path(&self) -> &Path {
        &self.link.path
    }

    /// False for one rank, and for a [`mirrored`](Self::mirrored) window.
    pub fn has_real_peers(&self) -> bool {
        self.link.mapped.contact.group_ids.len() > 1
    }

    /// What all ranks plan for.
    pub fn hardware(&self) -> Hardware {
        self.link.mapped.hardware
    }

    /// The rank and the object, as reports name them.
    pub fn name(&self) -> String {
        self.monitor.name()
    }

    /// The word on the page that is not 0 once the window has failed.
    pub fn alarm_word(&self) -> Address {
        self.link.mapped.signals.alarm()
    }

    /// Proposes a value that is not 0, and returns the first that any rank has proposed for this
    /// window. It waits for nobody. `None` on all ranks if they share no page.
    pub fn first_proposal(&self, value: u64) -> Option<u64> {
        let page = Some(&self.monitor.page).filter(|page| page.holds_flags)?;
        let earlier = page.proposal().compare_exchange(0, value, SeqCst, SeqCst);
        Some(earlier.err().unwrap_or(value))
    }

    /// Whether the path is to be tried with real calls before it is used. All ranks get one answer.
    pub fn needs_check(&self) -> bool {
        self.link.needs_check
    }

    /// An error if a peer has exited, or is about to. It takes seconds, so it is for explaining a failure.
    pub fn all_survive(&self) -> Result<()> {
        all_survive(&self.link.mapped.peers)
    }

    /// Spares the group's later windows the check.
    pub fn trust_path(&self) {
        self.group.trust().proven = Some(self.link.mapped.contact.clone());
    }

    /// Has the group's later windows do without the least safe part of this one's path, and names
    /// that part. `None` if there is nothing safer.
    pub fn distrust_path(self, fault: &str) -> Option<&'static str> {
        let feature = match self.path().transport {
            Transport::Multicast => Feature::Multicast,
            Transport::Copies if self.path().copies_signals => Feature::SharedBuffers,
            Transport::Copies => Feature::PageFlags,
            Transport::Messages => return None,
        };
        self.group.trust().distrusted.push((feature, fault.into()));
        self.group.take_back_object();
        Some(feature.name())
    }

    /// Each rank's buffer. A peer's is there only if the path has a way of sharing.
    pub fn buffers(&self) -> &[Address] {
        &self.link.mapped.buffers
    }

    /// One of the [`buffers`](Self::buffers).
    pub fn buffer(&self, rank: usize) -> Address {
        self.buffers()[rank]
    }

    /// A rank's table of scales, an `f32` for each rank.
    pub fn scales(&self, rank: usize) -> Address {
        self.buffer(rank) + self.link.mapped.layout.scales
    }

    /// An `f32` of this rank's, at first 0.
    pub fn scratch(&self) -> Address {
        self.buffer(self.group.rank()) + self.link.mapped.layout.scratch
    }

    /// The words through which this rank's fused GEMM and streams see each other.
    pub fn progress_words(&self) -> ProgressWords {
        ProgressWords(self.buffer(self.group.rank()) + self.link.mapped.layout.progress)
    }

    /// The word on the page that this rank's fused GEMM sets if it keeps giving up its waits.
    pub fn starved_word(&self) -> Address {
        let signals = &self.link.mapped.signals;
        signals.pinned_page.address() + signals.page.starved_offset(signals.rank)
    }

    /// As [`Group::check`], and it sees a peer's alarm before the watchdog does.
    pub fn check(&self) -> Result<()> {
        self.group.check()?;
        self.monitor
            .relayed()
            .map_or(Ok(()), |report| Err(self.fail(report)))
    }

    /// Fails the group on all ranks, and returns the error for the caller.
    pub fn fail(&self, report: String) -> Error {
        Error::Failed(self.group.watchdog.fail(report).into())
    }

    /// Counts `calls` that have queued nothing, because they were refused or empty.
    ///
    /// If the other ranks have made such a call, this rank is now a call behind, and its next must not
    /// pass for the one that they are in. So the count is part of the next signature.
    pub fn skip(&self, calls: u64, reason: &str) {
        self.skipped.fetch_add(calls, SeqCst);
        let total = self.total_skipped.fetch_add(calls, SeqCst) + calls;
        let number = self.monitor.calls.load(SeqCst) + 1;
        (self.monitor.page).show_skipped(self.group.rank(), Skipped { number, total }, reason);
    }

    /// How many calls this rank has [skipped](Self::skip) since set-up.
    pub fn total_skipped(&self) -> u64 {
        self.total_skipped.load(SeqCst)
    }

    /// Counts a call. Ranks pass each other's waits only if they agree on the window, on the `terms`
    /// and on how many calls they have skipped. `describe` puts the terms in words for a report.
    pub fn begin(
        &self,
        terms: &[usize],
        capture: Option<u64>,
        describe: impl FnOnce() -> String,
    ) -> CallId {
        let number = self.monitor.calls.fetch_add(1, SeqCst) + 1;
        let skipped = match capture {
            None => self.skipped.swap(0, SeqCst),
            // A graph may run any number of times, or never. So it takes only what was skipped
            // between its own calls, and the rest is left to the next eager call.
            Some(_) => {
                let (total, mut latest) = (self.total_skipped(), lock(&self.latest_captured));
                let within = if latest.0 == capture {
                    total - latest.1
                } else {
                    0
                };
                *latest = (capture, total);
                let within = within.min(self.skipped.load(SeqCst));
                self.skipped.fetch_sub(within, SeqCst);
                within
            }
        };
        let terms = terms.iter().map(|&term| term as u64);
        let call = CallId::new(number, terms.chain([self.link.mapped.id.into(), skipped]));
        self.monitor.remember(call.signature, || match skipped {
            0 => describe(),
            _ => format!("{}, after {skipped} refused or empty", describe()),
        });
        self.group.call_sum.fetch_add(call.signature.into(), SeqCst);
        call
    }

    /// `call` as made by a rank whose GEMM has been refused. It passes only the waits of ranks that
    /// have no product to send either.
    pub fn without_data(&self, call: CallId) -> CallId {
        let emptied = CallId::new(call.number, [call.signature.into()]);
        let description = self.monitor.description(call.signature) + ", whose GEMM was refused";
        self.monitor.remember(emptied.signature, || description);
        emptied
    }

    /// Queues [`Action::Signal`](te_overlap_plan::Action::Signal). `ops` is room to build it in.
    pub unsafe fn signal(
        &self,
        call: CallId,
        phase: Phase,
        [distances, lowered]: [Range<usize>; 2],
        ops: &mut Vec<SignalOp>,
        stream: Stream,
    ) -> Result<()> {
        let wait = Wait {
            call,
            phase,
            distances,
        };
        let (signals, device) = (&self.link.mapped.signals, &**self.group.device());
        // A call's first wait may be on a rank that has failed, and says so only in device memory.
        if signals.device_words.is_some()
            && self.latest_signalled.swap(call.number, SeqCst) != call.number
        {
            self.show_far_alarm(stream)?;
        }
        // SAFETY: the plan has its signals on one lane, and within the group.
        unsafe { signals.queue_step(device, &wait, lowered, ops, stream) }
    }

    /// Queues [`Action::Multicast`](te_overlap_plan::Action::Multicast) of a range of bytes.
    pub unsafe fn multicast(&self, bytes: Range<usize>, stream: Stream) -> Result<()> {
        let absent = || Error::Invalid("the window has no multicast".into());
        let multicast = self.link.multicast.as_ref().ok_or_else(absent)?;
        // SAFETY: set-up has bound all ranks, and the plan keeps the range free.
        unsafe { multicast.send(bytes.start, bytes.len(), stream) }
    }

    /// Queues [`Action::Exchange`](te_overlap_plan::Action::Exchange) of two ranges of addresses.
    ///
    /// NCCL pairs a send with the next receive, whatever call that belongs to. So the call's
    /// signature travels too, and becomes a flag that the stream awaits and the watchdog can read.
    pub unsafe fn exchange(
        &self,
        call: CallId,
        distance: usize,
        send: Range<Address>,
        receive: Range<Address>,
        stream: Stream,
    ) -> Result<()> {
        let absent = || Error::Invalid("the window has no communicator".into());
        let communicator = self.link.communicator.as_ref().ok_or_else(absent)?;
        let (device, phase) = (self.group.device(), Phase::Close);
        let (rank, ranks) = (self.group.rank(), self.group.ranks());
        let ring = Peers { rank, ranks };
        let (to, from) = (phase.receiver(ring, distance), phase.sender(ring, distance));
        let pair = |send: Range<Address>, receive: Range<Address>| {
            let message = |peer, range: Range<Address>| Message {
                peer,
                address: range.start,
                bytes: range.len(),
            };
            SendReceive {
                send: message(to, send),
                receive: message(from, receive),
            }
        };
        // No peer raises the flags in the allocation, so two of them hold the signatures.
        let flags = self.buffer(rank) + self.link.mapped.layout.flags;
        let sent_signature = flags + flag_offset(ranks, Phase::Open, distance);
        let received_signature = flags + flag_offset(ranks, phase, distance);
        let word_at = |address: Address| address..address + FLAG_BYTES;
        let pairs = [
            pair(word_at(sent_signature), word_at(received_signature)),
            pair(send, receive),
        ];
        let signals = &self.link.mapped.signals;
        let flag = signals.flag_in_page(phase, distance);
        let wait = Wait {
            call,
            phase,
            distances: distance..distance + 1,
        };
        let before = [
            SignalOp::Store(sent_signature, call.signature),
            // An aborted communicator receives nothing, and the last call's value must not pass.
            SignalOp::Store(received_signature, 0),
            signals.show_wait(&wait),
        ];
        let after = [
            SignalOp::Await(flag, call.signature),
            signals.clear_wait(),
            SignalOp::Store(flag, 0),
        ];
        let monitor = self.monitor.clone();
        let alarm = move |error| {
            monitor
                .page
                .sound_alarm(&format!("{}: {error}", monitor.name()))
        };
        // SAFETY: the words are the window's own, and the caller vouches for the ranges.
        unsafe {
            queue(&**device, &before, stream)?;
            communicator.exchange(&**device, pairs, stream, alarm)?;
            device.copy(flag, received_signature, FLAG_BYTES, stream)?;
            queue(&**device, &after, stream)
        }
    }

    /// Queues what turns a call's result into NaN if the group has failed by then. Where a failure
    /// aborts the process, no wait is ever released and there is nothing to do.
    pub unsafe fn poison_if_failed(&self, result: Range<Address>, stream: Stream) -> Result<()> {
        if self.group.settings().on_failure == OnFailure::Abort || result.is_empty() {
            return Ok(());
        }
        let (signals, device) = (&self.link.mapped.signals, self.group.device());
        let (at, bytes) = (result.start, result.len());
        let poison = |alarm| Poison { alarm, at, bytes };
        // SAFETY: the words are the window's own, and the caller vouches for the range.
        unsafe {
            device.launch(&poison(signals.alarm()), stream)?;
            let Some(words) = &signals.device_words else {
                return Ok(());
            };
            let far_alarm = words.alarms[signals.rank];
            device.launch(&poison(far_alarm), stream)?;
        }
        self.show_far_alarm(stream)
    }

    /// Queues a copy of the alarm in device memory, if one can sound, to where the CPU can read it.
    fn show_far_alarm(&self, stream: Stream) -> Result<()> {
        let signals = &self.link.mapped.signals;
        let can_sound = self.group.settings().on_failure != OnFailure::Abort;
        let Some(words) = signals.device_words.as_ref().filter(|_| can_sound) else {
            return Ok(());
        };
        let on_page = signals.pinned_page.address() + signals.page.far_alarm_offset(signals.rank);
        // SAFETY: both words are the window's own.
        unsafe {
            self.group
                .device()
                .copy(on_page, words.alarms[signals.rank], FLAG_BYTES, stream)
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        lock(&self.monitor.device_flags).take();
        self.monitor.page.closed(self.group.rank()).store(1, SeqCst);
    }
}
