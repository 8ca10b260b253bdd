//! Turns a plan's signals into stream memory operations.

use std::ops::Range;

use te_overlap_device::{Address, Device, Result, SignalOp, Stream};
use te_overlap_plan::{Peers, Phase};

use super::flags::{FLAG_BYTES, flag_offset};
use super::page::{Page, Row};
use super::wait_word::Wait;

/// A window's flags and page, at the addresses by which one rank's streams reach them.
#[derive(Clone)]
pub(crate) struct Signals {
    pub rank: usize,
    pub page: Page,
    /// Where each rank's flags start.
    pub flags: Vec<Address>,
    /// Whether those are on the page, where a stream write raises them and the watchdog reads them.
    pub are_on_page: bool,
    /// Present if peers raise their flags in device memory.
    pub device_words: Option<DeviceWords>,
}

/// What flags in device memory need beside them. A copy raises such a flag: from CUDA 13.1 on, a
/// stream write cannot reach a peer's memory.
#[derive(Clone)]
pub(crate) struct DeviceWords {
    /// Holds a call's signature while it is copied to the peers' flags. Only the signal lane uses it.
    pub outgoing: Address,
    /// Each rank's alarm: 0, or 1 more than the rank that has sounded it.
    pub alarms: Vec<Address>,
}

/// Queues `ops`, in halves on a device that has none of 64 bits.
///
/// # Safety
/// As [`Device::signal`].
pub(crate) unsafe fn queue(device: &dyn Device, ops: &[SignalOp], stream: Stream) -> Result<()> {
    // SAFETY: the caller's promise is passed on, and the halves cover the same words.
    unsafe {
        match device.info().wide_signals {
            true => device.signal(ops, stream),
            false => device.signal(&Vec::from_iter(ops.iter().flat_map(halves)), stream),
        }
    }
}

/// The high half of a wait word tells whether there is a wait, so it is set last and cleared first.
fn halves(op: &SignalOp) -> Vec<SignalOp> {
    use SignalOp::{Await, AwaitPair, Store, StoreWide};
    match *op {
        StoreWide(at, 0) => vec![Store(at + FLAG_BYTES, 0), Store(at, 0)],
        StoreWide(at, value) => {
            let (low, high) = ((value & 0xffff_ffff) as u32, (value >> 32) as u32);
            vec![Store(at, low), Store(at + FLAG_BYTES, high)]
        }
        AwaitPair(at, value) => vec![Await(at, value), Await(at + FLAG_BYTES, value)],
        narrow => vec![narrow],
    }
}

impl Signals {
    /// With all ranks' flags on the page.
    pub fn on_page(page: Page, rank: usize) -> Self {
        let first_flag = |owner| page.address_of(page.flag(owner, Phase::ALL[0], 0));
        Self {
            rank,
            flags: (0..page.ranks).map(first_flag).collect(),
            page,
            are_on_page: true,
            device_words: None,
        }
    }

    /// This rank's row of the page.
    pub fn row(&self) -> &Row {
        self.page.row(self.rank)
    }

    /// Tells the watchdog that the stream is about to wait.
    pub fn show_wait(&self, wait: &Wait) -> SignalOp {
        SignalOp::StoreWide(self.wait_word(), wait.encode())
    }

    /// Tells the watchdog that the stream waits no more.
    pub fn clear_wait(&self) -> SignalOp {
        SignalOp::StoreWide(self.wait_word(), 0)
    }

    /// Queues one signal step. It raises a flag at the peer at each of `wait`'s distances, awaits this
    /// rank's flags at the same distances, and then lowers those at `lowered`. `ops` is room to work in.
    ///
    /// # Safety
    /// The group must have a peer at each distance, and `stream` must be the window's signal lane.
    pub unsafe fn queue_step(
        &self,
        device: &dyn Device,
        wait: &Wait,
        lowered: Range<usize>,
        ops: &mut Vec<SignalOp>,
        stream: Stream,
    ) -> Result<()> {
        let (phase, signature) = (wait.phase, wait.call.signature);
        let ring = Peers {
            rank: self.rank,
            ranks: self.page.ranks,
        };
        let peers_flags = (wait.distances.clone())
            .map(|distance| self.flag(phase.receiver(ring, distance), phase, distance));
        ops.clear();
        // SAFETY: all the words are the window's own.
        unsafe {
            match &self.device_words {
                None => ops.extend(peers_flags.map(|flag| SignalOp::Store(flag, signature))),
                Some(_) if wait.distances.is_empty() => {}
                Some(DeviceWords { outgoing, .. }) => {
                    device.signal(&[SignalOp::Store(*outgoing, signature)], stream)?;
                    for flag in peers_flags {
                        device.copy(flag, *outgoing, FLAG_BYTES, stream)?;
                    }
                }
            }
            self.append_waits(wait, lowered, ops);
            queue(device, ops, stream)
        }
    }

    pub fn flag(&self, owner: usize, phase: Phase, distance: usize) -> Address {
        self.flags[owner] + flag_offset(self.page.ranks, phase, distance)
    }

    /// Appends the operations of a step that concern this rank's own flags.
    fn append_waits(&self, wait: &Wait, lowered: Range<usize>, ops: &mut Vec<SignalOp>) {
        let signature = wait.call.signature;
        let flag = |distance| self.flag(self.rank, wait.phase, distance);
        // A watchdog that can read the flags sees which of them is late. Any other has to be told of
        // each flag in turn.
        if self.are_on_page && !wait.distances.is_empty() {
            ops.push(self.show_wait(wait));
        }
        for (distance, is_pair) in self.words(wait.distances.clone()) {
            if !self.are_on_page {
                let distances = distance..distance + 1;
                ops.push(self.show_wait(&Wait { distances, ..*wait }));
            }
            ops.push(match is_pair {
                true => SignalOp::AwaitPair(flag(distance), signature),
                false => SignalOp::Await(flag(distance), signature),
            });
        }
        // While the flags stay raised, a watchdog that reads them knows that the wait is over.
        if !self.are_on_page || !lowered.is_empty() {
            ops.push(self.clear_wait());
        }

        for (distance, is_pair) in self.words(lowered) {
            ops.push(match is_pair {
                true => SignalOp::StoreWide(flag(distance), 0),
                false => SignalOp::Store(flag(distance), 0),
            });
        }
    }

    pub fn wait_word(&self) -> Address {
        self.page.address_of(&self.row().wait_word)
    }

    /// Each operation takes time, so two flags in the page that share 64 bits are taken together.
    /// An item is a distance, and whether its word takes in the flag at the next.
    fn words(&self, distances: Range<usize>) -> impl Iterator<Item = (usize, bool)> {
        distances.clone().filter_map(move |distance| {
            let is_pair = self.are_on_page && distances.contains(&(distance ^ 1));
            let is_second_of_pair = is_pair && distance % 2 == 1;
            (!is_second_of_pair).then_some((distance, is_pair))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use te_overlap_device::{DeviceKind, Mapping, open_device};

    use super::*;
    use crate::signals::call_id::CallId;

    /// Rank 0 of 4 in an `Open` step with all peers. Rank r's flags are said to be at 100 r.
    fn open_step(are_on_page: bool, lowered: Range<usize>) -> String {
        let mapping = Arc::new(Mapping::private(Page::bytes(4)).unwrap());
        let device = open_device(Some(DeviceKind::Host), 0).unwrap();
        let pinned = device.pin(mapping.clone()).unwrap();
        let signals = Signals {
            flags: vec![0, 100, 200, 300],
            are_on_page,
            ..Signals::on_page(Page::new(mapping, &pinned, 4), 0)
        };
        let wait = Wait {
            call: CallId::new(1, []),
            phase: Phase::Open,
            distances: 1..4,
        };
        let mut ops = Vec::new();
        signals.append_waits(&wait, lowered, &mut ops);
        let name = |op: &SignalOp| match *op {
            SignalOp::StoreWide(at, word) if at == signals.wait_word() => Wait::decode(word, 1)
                .map_or("clear".into(), |wait| format!("show {:?}", wait.distances)),
            SignalOp::StoreWide(at, _) => format!("lower pair {at}"),
            SignalOp::Store(at, 0) => format!("lower {at}"),
            SignalOp::Await(at, _) => format!("await {at}"),
            SignalOp::AwaitPair(at, _) => format!("await pair {at}"),
            other => format!("{other:?}"),
        };
        ops.iter().map(name).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn flags_in_the_page_are_awaited_and_lowered_in_pairs() {
        let are_on_page = true;
        let wait = "show 1..4, await 4, await pair 8";
        assert_eq!(open_step(are_on_page, 0..0), wait);
        assert_eq!(
            open_step(are_on_page, 1..4),
            format!("{wait}, clear, lower 4, lower pair 8")
        );
    }

    #[test]
    fn flags_in_device_memory_are_shown_to_the_watchdog_one_by_one() {
        let are_on_page = false;
        let wait = "show 1..2, await 4, show 2..3, await 8, show 3..4, await 12, clear";
        assert_eq!(open_step(are_on_page, 0..0), wait);
        assert_eq!(
            open_step(are_on_page, 2..4),
            format!("{wait}, lower 8, lower 12")
        );
    }
}
