//! What travels round the neighbour ring at a time, and when the cost model expects it to arrive.
//!
//! Each ring chunk is announced by a signal, so all ranks must cut the slots alike. The cuts therefore
//! follow from the rows, their size and the link alone, and not from any rank's GEMM.

use std::ops::Range;

use crate::cost::Hardware;
use crate::problem::{Operation, Problem, Transport};
use crate::slots::common;

/// A ring chunk takes at least this long on the link. That hides the announcement of the one before,
/// which takes about 10 µs, and outlasts the CPU's queueing of its copy and signals.
const MIN_US: f64 = 25.0;
/// With two ring chunks to a slot, one is on the link while the other is being announced.
const PER_SLOT: usize = 2;
/// Nothing hides the GEMM on the very last ring chunk, so the last slot is cut finer, if the GEMM can be.
const IN_LAST_SLOT: usize = 4;
/// Larger ring chunks end where a GEMM may: on multiples of the usual tile's height.
const TILE_ROWS: usize = 128;

/// The same rows of one slot on every rank. In hop h a rank sends them from the slot at distance h,
/// and receives them in the slot at distance h + 1.
pub(crate) struct RingChunk {
    pub sent: Range<usize>,
    pub received: Range<usize>,
    /// How many rows it has of a full slot. The last slots may be short.
    rows: usize,
}

/// The neighbour ring of one call.
pub(crate) struct RingChunks<'a> {
    problem: &'a Problem,
    /// With the ring's speed as its link's.
    link: Hardware,
}

impl<'a> RingChunks<'a> {
    /// `None` if an all-gather does not go round the ring.
    pub fn of(problem: &'a Problem, hardware: &Hardware) -> Option<Self> {
        let applies = problem.ranks > 1 && problem.transport != Transport::Multicast;
        let link = hardware.with_link_gbps(hardware.ring_gbps.filter(|_| applies)?);
        Some(Self { problem, link })
    }

    /// Moving `bytes` to the neighbour, without the cost of starting.
    pub fn link_us(&self, bytes: usize) -> f64 {
        self.link.link_us(bytes)
    }

    /// In the order in which they travel.
    pub fn all(&self) -> impl Iterator<Item = RingChunk> {
        let (problem, block) = (self.problem, self.problem.slots().block());
        (0..problem.ranks - 1).flat_map(move |hop| {
            let size = self.rows_in_ring_chunk(hop);
            let within = move |slot: Range<usize>, start: usize| {
                slot.end.min(slot.start + start)..slot.end.min(slot.start + start + size)
            };
            (0..block).step_by(size).map(move |start| RingChunk {
                sent: within(problem.slot_at(hop), start),
                received: within(problem.slot_at(hop + 1), start),
                rows: size.min(block - start),
            })
        })
    }

    fn rows_in_ring_chunk(&self, hop: usize) -> usize {
        let (problem, block) = (self.problem, self.problem.slots().block());
        let ends_gemm = problem.operation == Operation::GatherGemm && hop + 2 == problem.ranks;
        let most = match problem.transport == Transport::Messages {
            true => 1,
            false if ends_gemm && block > TILE_ROWS => IN_LAST_SLOT,
            false => PER_SLOT,
        };
        let slot_us = self.link_us(block * problem.row_bytes);
        let pays = |&count: &usize| count <= most && slot_us >= MIN_US * count as f64;
        let count = [IN_LAST_SLOT, PER_SLOT].into_iter().find(pays).unwrap_or(1);
        let size = block.div_ceil(count);
        match block > TILE_ROWS {
            true => size.next_multiple_of(TILE_ROWS),
            false => size,
        }
    }

    /// When a GEMM could start on each of `pieces`, if all ranks keep the same pace.
    pub fn arrivals_us(&self, pieces: &[Range<usize>]) -> Vec<f64> {
        let (problem, overheads) = (self.problem, &self.link.overheads);
        let signalled_us = overheads.signal_between_lanes_us(1);
        let mut arrived: Vec<(Range<usize>, f64)> = Vec::new();
        let complete = |arrived: &[(Range<usize>, f64)], wanted: &Range<usize>| {
            let mut latest_first = arrived.iter().rev();
            let last = latest_first.find(|(rows, _)| !common(rows, wanted).is_empty());
            last.map_or(0.0, |&(_, time_us)| time_us)
        };
        let mut link_idle = signalled_us;
        for chunk in self.all() {
            link_idle = link_idle.max(complete(&arrived, &chunk.sent));
            link_idle += overheads.copy_us + self.link_us(chunk.rows * problem.row_bytes);
            arrived.push((chunk.received, link_idle + signalled_us));
        }
        pieces.iter().map(|rows| complete(&arrived, rows)).collect()
    }
}
