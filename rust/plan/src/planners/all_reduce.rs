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
use crate::builder::{Builder, Pace};
use crate::{Schedule, Space};

pub(super) fn plan(builder: &mut Builder, schedule: &Schedule) {
    let slot = builder.problem.slot(builder.problem.rank);
    let summed = gemm_scatter::plan(builder, schedule, (Space::Buffer, slot.start));
    let pace = Pace::Urgent(builder.problem.block());
    gather::plan(builder, summed, Space::Output, &[], pace);
    let from = builder.own(Space::Buffer, slot.clone());
    builder.copy(&[summed], from, builder.own(Space::Output, slot));
}
