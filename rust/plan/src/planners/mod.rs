//! One planner for each operation. In their timelines r is the rank and P the number of ranks.

mod all_reduce;
mod bulk_scatter;
mod gather;
mod gather_gemm;
mod gemm_scatter;
mod sum;

use std::ops::Range;

use crate::builder::{Builder, Pace, START};
use crate::problem::common;
use crate::{Action, Hardware, Lane, Operation, Plan, Problem, Schedule, Space};

pub(crate) fn plan(problem: &Problem, schedule: Schedule, hardware: &Hardware) -> Plan {
    let mut builder = Builder::new(problem, hardware);
    if matches!(
        problem.operation,
        Operation::BulkGather | Operation::BulkScatter
    ) {
        builder.push(Lane::Main, &[], Action::SideGemm);
    }
    match problem.operation {
        Operation::GatherGemm => gather_gemm::plan(&mut builder, &schedule),
        Operation::GemmScatter => {
            gemm_scatter::plan(&mut builder, &schedule, (Space::Output, 0));
        }
        Operation::GemmAllReduce => all_reduce::plan(&mut builder, &schedule),
        Operation::BulkScatter => bulk_scatter::plan(&mut builder),
        Operation::BulkGather | Operation::Gather => {
            gather::plan(&mut builder, START, Space::Buffer, &[], Pace::Relaxed);
        }
    }
    builder.finish(schedule)
}

/// Rows, and the step that puts them in place.
type Piece = (Range<usize>, usize);

/// The steps that put any of `rows` in place.
fn providers(pieces: &[Piece], rows: &Range<usize>) -> Vec<usize> {
    let overlapping = pieces.iter().filter(|it| !common(&it.0, rows).is_empty());
    overlapping.map(|it| it.1).collect()
}

/// `rows`, cut where the GEMMs are.
fn cut(rows: &Range<usize>, gemms: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut edges = vec![rows.start, rows.end];
    edges.extend(gemms.iter().map(|it| it.end).filter(|it| rows.contains(it)));
    edges.sort_unstable();
    edges.dedup();
    edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
}
