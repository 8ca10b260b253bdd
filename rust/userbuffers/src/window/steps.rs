//! Queues the steps of a plan that involve peers, and the NaN that marks a failed call's results.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use te_overlap_device::{
    Address, Error, ExchangeWords, PeerWords, Poison, Result, SignalOp, Stream,
};
use te_overlap_plan::{Peers, Phase};

use super::Window;
use crate::config::OnFailure;
use crate::nccl::Exchange;
use crate::signals::call_id::CallId;
use crate::signals::flags::FLAG_BYTES;
use crate::signals::stream_ops::queue;
use crate::signals::wait_word::Wait;

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl Window {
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
        let (signals, device) = (&self.link.signals, &**self.group.device());
        // A call's first wait may be on a rank that has failed, and says so only in device memory.
        if signals.device_words.is_some()
            && self.latest_signalled.swap(call.number, SeqCst) != call.number
        {
            self.show_far_alarm(stream)?;
        }
        // SAFETY: the plan has its signals on one lane, and within the group.
        unsafe { signals.queue_step(device, &wait, lowered, ops, stream) }
    }

    /// Whether [`exchange_words`](Self::exchange_words) can serve. It is the same on all ranks.
    pub fn can_exchange_words(&self) -> bool {
        let peers = self.group.ranks() - 1;
        self.link.signals.are_on_page && (1..=ExchangeWords::MAX_PEERS).contains(&peers)
    }

    /// Queues a whole call as one kernel: an all-gather of `table`, which has 32 bits for each rank.
    /// The words travel on the page.
    pub unsafe fn exchange_words(
        &self,
        call: CallId,
        table: Address,
        stream: Stream,
    ) -> Result<()> {
        let (signals, rank, ranks) = (&self.link.signals, self.group.rank(), self.group.ranks());
        let (ring, phases) = (Peers { rank, ranks }, [Phase::Open, Phase::Close]);
        let shared = |rank| signals.page.address_of(&signals.page.row(rank).shared);
        let entry = |rank| table + size_of::<u32>() * rank;
        let wait = |phase| Wait {
            call,
            phase,
            distances: ring.distances(),
        };
        let mut exchange = ExchangeWords {
            own: entry(rank),
            shared: shared(rank),
            wait_word: signals.wait_word(),
            waits: phases.map(|phase| wait(phase).encode()),
            signature: call.signature,
            ..ExchangeWords::default()
        };
        for (peer, distance) in exchange.peers.iter_mut().zip(ring.distances()) {
            let opener = Phase::Open.sender(ring, distance);
            *peer = PeerWords {
                raised: phases.map(|it| signals.flag(it.receiver(ring, distance), it, distance)),
                awaited: phases.map(|phase| signals.flag(rank, phase, distance)),
                from: shared(opener),
                to: entry(opener),
            };
        }
        // SAFETY: the caller vouches for the table, and the other words are the window's own.
        unsafe { self.group.device().launch(&exchange, stream) }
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
        // No peer raises the flags in the allocation, so two of them hold the signatures.
        let signals = &self.link.signals;
        let [sent_signature, received_signature] =
            [Phase::Open, phase].map(|phase| signals.flag(rank, phase, distance));
        let word_at = |address: Address| address..address + FLAG_BYTES;
        let signatures = (word_at(sent_signature), word_at(received_signature));
        let ranges = [signatures, (send, receive)];
        let flag = (signals.page).address_of(signals.page.flag(rank, phase, distance));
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
            let report = format!("{}: {error}", monitor.name());
            monitor.signals.page.sound_alarm(&report)
        };
        // SAFETY: the words are the window's own, and the caller vouches for the ranges.
        unsafe {
            queue(&**device, &before, stream)?;
            communicator.exchange(&**device, Exchange { to, from, ranges }, stream, alarm)?;
            device.copy(flag, received_signature, FLAG_BYTES, stream)?;
            queue(&**device, &after, stream)
        }
    }

    /// Queues what turns a call's result into NaN if the group has failed by then. Where a failure
    /// aborts the process, no wait is ever released and there is nothing to do.
    pub unsafe fn poison_if_failed(&self, result: Range<Address>, stream: Stream) -> Result<()> {
        if self.group.config.on_failure == OnFailure::Abort || result.is_empty() {
            return Ok(());
        }
        let (signals, device) = (&self.link.signals, self.group.device());
        let (at, bytes) = (result.start, result.len());
        let poison = |alarm| Poison { alarm, at, bytes };
        // SAFETY: the words are the window's own, and the caller vouches for the range.
        unsafe {
            device.launch(&poison(signals.page.alarm_word()), stream)?;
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
        let signals = &self.link.signals;
        let can_sound = self.group.config.on_failure != OnFailure::Abort;
        let Some(words) = signals.device_words.as_ref().filter(|_| can_sound) else {
            return Ok(());
        };
        let on_page = signals.page.address_of(&signals.row().far_alarm);
        let (device, alarm) = (self.group.device(), words.alarms[signals.rank]);
        // SAFETY: both words are the window's own.
        unsafe { device.copy(on_page, alarm, FLAG_BYTES, stream) }
    }
}
