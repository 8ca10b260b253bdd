//! GEMM, then all-reduce.
//!
//! ```text
//! main   | GEMMs and reduce-scatter | sum |
//! copy                                    | slot r+1 | ... | slot r+P-1 | slot r
//! ```
//!
//! Each rank sums its slot into its buffer, and all gather those sums into their outputs. Every row
//! is summed by one rank, so all ranks get the same bits.

use super::{gather, gemm_scatter};
use crate::builder::Builder;
use crate::handshake::Pace;
use crate::plan::{RowCopy, StepId};
use crate::schedule::Schedule;
use crate::spaces::Space;

/// Returns the step after which the whole sum is there.
pub(super) fn plan(builder: &mut Builder, schedule: &Schedule) -> StepId {
    let (problem, summed) = (builder.problem, gemm_scatter::plan(builder, schedule));
    let (target, pace) = (problem.sum_space(), Pace::Urgent(problem.slots().block()));
    gather::plan(builder, summed, target, &[], pace);
    let [from, to] = [Space::Buffer, target].map(|space| problem.own(space, problem.own_slot()));
    builder.copy(&[summed], vec![RowCopy { from, to }])
}
