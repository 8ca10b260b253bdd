//! Fetches from every peer that no GEMM waits for.
//!
//! They go in batches, with one step for each signal, which takes the least CPU time. But where the
//! call ends with them, the first and the last peer's go alone, and the other peers are opened and
//! closed meanwhile.

use std::ops::Range;

use crate::builder::Builder;
use crate::cost::{Hardware, whole_gemm_us};
use crate::handshake::{Gates, Handshake, LatestTransfers, Lowering, Pace};
use crate::plan::{BATCH_COPIES, Phase, RowCopy, StepId};
use crate::problem::Problem;

/// Which ends of the call a round of fetches is at: straight after the opening, before the closing.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    first: bool,
    last: bool,
}

impl Ends {
    pub const BOTH: Self = Self {
        first: true,
        last: true,
    };
    pub const FIRST: Self = Self {
        first: true,
        last: false,
    };
    pub const NEITHER: Self = Self {
        first: false,
        last: false,
    };
}

pub(super) struct Fetches {
    pub gates: Gates,
    pub transfers: LatestTransfers,
    ends_call: bool,
}

impl Fetches {
    /// Opens this rank's buffer once step `after` has finished.
    pub fn open(builder: &mut Builder, handshake: &Handshake, after: StepId) -> Self {
        let ends_call = outlast_gemm(builder.problem, handshake.hardware);
        let gates = handshake.open(builder, after, pace(ends_call));
        Self {
            transfers: LatestTransfers::new(builder.problem, gates.all),
            gates,
            ends_call,
        }
    }

    /// Makes `copy_of` each distance. Returns the step after which all have ended.
    pub fn fetch(
        &mut self,
        builder: &mut Builder,
        ends: Ends,
        copy_of: impl Fn(usize) -> RowCopy,
    ) -> StepId {
        let Range { start, end } = builder.problem.peers().distances();
        let alone = |is_end: bool| usize::from(self.ends_call && is_end);
        let after_first = end.min(start + alone(ends.first));
        let before_last = after_first.max(end - alone(ends.last));
        for distances in [
            start..after_first,
            after_first..before_last,
            before_last..end,
        ] {
            let distances = Vec::from_iter(distances);
            // A batch has no empty copies.
            let has_rows = distances
                .iter()
                .all(|&distance| !copy_of(distance).from.rows.is_empty());
            for batch in distances.chunks(if has_rows { BATCH_COPIES } else { 1 }) {
                let open = [self.gates.peer(batch[batch.len() - 1])];
                let step = builder.copy_all(&open, batch.iter().copied().map(&copy_of).collect());
                batch
                    .iter()
                    .for_each(|&distance| self.transfers.set(distance, step));
            }
        }
        self.transfers.last()
    }

    /// Returns the step after which all peers have closed.
    pub fn close(self, builder: &mut Builder, handshake: &Handshake) -> StepId {
        let (pace, lowering) = (pace(self.ends_call), Lowering::InLastSignal);
        handshake.report(builder, Phase::Close, &self.transfers, pace, lowering)
    }
}

fn pace(ends_call: bool) -> Pace {
    match ends_call {
        true => Pace::Split { urgent_peers: 1 },
        false => Pace::Relaxed,
    }
}

/// Whether the fetches are expected to end after the GEMM beside them.
fn outlast_gemm(problem: &Problem, hardware: &Hardware) -> bool {
    let peers = problem.ranks - 1;
    let link_us = hardware.link_us(peers * problem.slots().block() * problem.row_bytes);
    let signals_us = 2.0 * hardware.overheads.signal_us(peers);
    let is_known = problem.local.side_gemm_rows > 0;
    is_known && peers > 2 && link_us + signals_us > whole_gemm_us(problem, hardware)
}
