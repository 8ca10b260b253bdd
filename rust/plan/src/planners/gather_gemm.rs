//! All-gather, then GEMM.
//!
//! ```text
//! copy     | slot r+1 | slot r+2 | slot r+3 | ...
//! main   | GEMM r       | GEMM r+1   | GEMM r+2, r+3         | ...
//! ```
//!
//! The GEMMs follow the arrivals. Each takes as many neighbouring rows as the schedule says.

use super::pieces::providers;
use super::{equal_scales, fused_gather, gather};
use crate::builder::{Builder, START};
use crate::handshake::{Handshake, Pace};
use crate::plan::{Action, Lane, StepId};
use crate::problem::{Problem, Transport};
use crate::ring_chunks::RingChunks;
use crate::schedule::Schedule;
use crate::spaces::{Region, Space};

pub(super) fn plan(builder: &mut Builder, handshake: &Handshake, schedule: &Schedule) {
    let (problem, gemms) = (builder.problem, &schedule.gemms);
    let filled = fill_slot(builder);
    if let Some(fused) = &schedule.fused {
        return fused_gather::plan(builder, handshake, fused, filled);
    }
    let rows_per_peer = problem.slots().block();
    let pace = Pace::Urgent { rows_per_peer };
    let target = target(problem, handshake);
    let arrivals = gather::plan(builder, handshake, filled, target, gemms, pace);
    if target != Space::Buffer {
        let from = problem.own(Space::Input, 0..problem.own_slot().len());
        let to = problem.own(target, problem.own_slot());
        builder.push(Lane::Main, &[], Action::Copy { from, to });
    }
    equal_scales::compare(builder);
    for rows in gemms {
        let gemm = Action::Gemm {
            input: problem.own(target, rows.clone()),
            output: problem.own(Space::Output, rows.clone()),
        };
        builder.push(Lane::Main, &providers(&arrivals, rows), gemm);
    }
    if problem.local.keep_copy && target == Space::Buffer {
        let all = 0..problem.rows;
        let after = [vec![filled], providers(&arrivals, &all)].concat();
        let from = problem.own(Space::Buffer, all.clone());
        builder.copy(&after, from, problem.own(Space::Copy, all));
    }
}

/// Where the peers' rows land, and the GEMMs read them. Rows that this rank fetches can go straight
/// to the caller's copy. Those that peers write reach only the buffer.
fn target(problem: &Problem, handshake: &Handshake) -> Space {
    let fetches = problem.transport != Transport::Multicast
        && RingChunks::of(problem, handshake.hardware).is_none();
    match problem.may_bypass_buffer() && fetches {
        true => Space::Copy,
        false => Space::Buffer,
    }
}

/// Returns the step after which this rank's rows are in its slot.
fn fill_slot(builder: &mut Builder) -> StepId {
    let (problem, slot) = (builder.problem, builder.problem.own_slot());
    if !problem.local.fill_slot {
        return START;
    }
    if problem.gathers_scales() {
        let from = problem.own(Space::Scale, 0..1);
        let to = Region::scales(problem.rank, problem.rank);
        builder.push(Lane::Main, &[], Action::Copy { from, to });
    }
    let from = problem.own(Space::Input, 0..slot.len());
    let to = problem.own(Space::Buffer, slot);
    builder.push(Lane::Main, &[], Action::Copy { from, to })
}
