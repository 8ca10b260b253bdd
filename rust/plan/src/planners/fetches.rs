//! Fetches from every peer that no GEMM waits for.
//!
//! They go in batches, with one step for each signal, which takes the least CPU time. But where the
//! call ends with them, the first and the last peer's go alone, and the other peers are opened and
//! closed meanwhile.

use std::ops::Range;

use crate::builder::Builder;
use crate::cost::whole_gemm_us;
use crate::handshake::{Lowering, Pace};
use crate::plan::{BATCH_COPIES, Phase, RowCopy, StepId};

/// Which ends of the call a round of fetches is at: straight after the opening, before the closing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ends {
    Both,
    First,
    Neither,
}

/// Opens this rank's buffer once step `after` has finished.
pub(super) fn open(builder: &mut Builder, after: StepId) {
    builder.open(after, pace(builder));
}

/// Makes `copy_of` each distance.
pub(super) fn fetch(builder: &mut Builder, ends: Ends, copy_of: impl Fn(usize) -> RowCopy) {
    let Range { start, end } = builder.problem.peers().distances();
    let alone = |is_end: bool| usize::from(is_end && outlast_gemm(builder));
    let second = end.min(start + alone(ends != Ends::Neither));
    let last = second.max(end - alone(ends == Ends::Both));
    for distances in [start..second, second..last, last..end] {
        let copies = Vec::from_iter(distances.map(&copy_of));
        // A batch has no empty copies.
        let have_rows = copies.iter().all(|copy| !copy.from.rows.is_empty());
        for batch in copies.chunks(if have_rows { BATCH_COPIES } else { 1 }) {
            builder.copy(&[], batch.to_vec());
        }
    }
}

/// Returns the step after which all peers have closed.
pub(super) fn close(builder: &mut Builder) -> StepId {
    builder.report(Phase::Close, pace(builder), Lowering::InLastSignal)
}

fn pace(builder: &Builder) -> Pace {
    match outlast_gemm(builder) {
        true => Pace::Split(1),
        false => Pace::Relaxed,
    }
}

/// Whether the fetches are expected to end after the GEMM beside them.
fn outlast_gemm(builder: &Builder) -> bool {
    let (problem, hardware, peers) = (builder.problem, builder.hardware, builder.problem.ranks - 1);
    let link_us = hardware.link_us(peers * problem.slots().block() * problem.row_bytes);
    let signals_us = 2.0 * hardware.overheads.signal_us(peers);
    let is_known = problem.local.side_gemm_rows > 0;
    is_known && peers > 2 && link_us + signals_us > whole_gemm_us(problem, hardware)
}
