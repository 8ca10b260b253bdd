//! All-gather, then GEMM.
//!
//! ```text
//! copy     | slot r+1 | slot r+2 | slot r+3 | ...
//! main   | GEMM r       | GEMM r+1   | GEMM r+2, r+3         | ...
//! ```
//!
//! The GEMMs follow the arrivals. Each takes as many neighbouring rows as the schedule says.

use super::{equal_scales, fused_gather, gather};
use crate::builder::{Builder, START};
use crate::handshake::Pace;
use crate::plan::{Action, Lane, RowCopy, StepId};
use crate::problem::Transport;
use crate::ring_chunks::RingChunks;
use crate::schedule::Schedule;
use crate::spaces::{Region, Space};

pub(super) fn plan(builder: &mut Builder, schedule: &Schedule) {
    let (problem, gemms, filled) = (builder.problem, &schedule.gemms, fill_slot(builder));
    if let Some(fused) = &schedule.fused {
        fused_gather::plan(builder, fused, filled);
        return copy_scales_out(builder, &[filled]);
    }
    // Rows that this rank fetches can go straight to the caller's copy, and the GEMMs read them there.
    // Those that peers write reach only the buffer.
    let fetches = problem.transport != Transport::Multicast
        && RingChunks::of(problem, builder.hardware).is_none();
    let target = match problem.may_bypass_buffer() && fetches {
        true => Space::Copy,
        false => Space::Buffer,
    };
    let pace = Pace::Urgent(problem.slots().block());
    let arrivals = gather::plan(builder, filled, target, gemms, pace);
    if target != Space::Buffer {
        copy_input_to(builder, target);
    }
    equal_scales::compare(builder);
    for rows in gemms {
        let [input, output] = [target, Space::Output].map(|space| problem.own(space, rows.clone()));
        builder.push(
            Lane::Main,
            &arrivals.providers(rows),
            Action::Gemm { input, output },
        );
    }
    let gathered = [vec![filled], arrivals.providers(&(0..problem.rows))].concat();
    if problem.local.keep_copy && target == Space::Buffer {
        copy_buffer_out(builder, &gathered);
    }
    copy_scales_out(builder, &gathered);
}

/// Returns the step after which this rank's rows are in its slot.
fn fill_slot(builder: &mut Builder) -> StepId {
    let problem = builder.problem;
    if !problem.local.fill_slot {
        return START;
    }
    if problem.gathers_scales() {
        let from = problem.own(Space::Scale, 0..1);
        let to = Region::scales(problem.rank, problem.rank);
        builder.push(Lane::Main, &[], Action::copy(from, to));
    }
    copy_input_to(builder, Space::Buffer)
}

/// Copies the caller's rows to this rank's slot of `space`, on the main lane.
pub(super) fn copy_input_to(builder: &mut Builder, space: Space) -> StepId {
    let from = builder.problem.all_of(Space::Input);
    let to = builder.problem.own(space, builder.problem.own_slot());
    builder.push(Lane::Main, &[], Action::copy(from, to))
}

/// Gives the caller the gathered scales, if it wants them.
fn copy_scales_out(builder: &mut Builder, after: &[StepId]) {
    let problem = builder.problem;
    if problem.rows_in(Space::ScalesCopy) > 0 {
        let [from, to] = [Space::Scales, Space::ScalesCopy].map(|space| problem.all_of(space));
        builder.copy(after, vec![RowCopy { from, to }]);
    }
}

/// Fills the caller's copy from the gathered buffer.
pub(super) fn copy_buffer_out(builder: &mut Builder, after: &[StepId]) {
    let [from, to] = [Space::Buffer, Space::Copy].map(|space| builder.problem.all_of(space));
    builder.copy(after, vec![RowCopy { from, to }]);
}
