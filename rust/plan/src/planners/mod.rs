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
use crate::{Action, Hardware, Lane, Operation, Phase, Plan, Problem, Schedule, Space, Timeline};

/// A signal counts as hidden if it is expected to end this long before the GEMM does.
const SLACK_US: f64 = 10.0;

/// Signals take one step each, which costs the least CPU time, unless that would hold the call up.
pub(crate) fn plan(problem: &Problem, schedule: Schedule, hardware: &Hardware) -> Plan {
    let mut hidden = match problem.operation {
        Operation::GatherGemm => vec![Phase::Close],
        Operation::GemmScatter => vec![Phase::Open, Phase::Close],
        _ => Vec::new(),
    };
    let lean = build(problem, schedule, hardware, &hidden);
    let (spans, hoped) = (Timeline::of(&lean, hardware).spans, hidden.len());
    let ends = |wanted: &dyn Fn(&Action) -> bool| -> Vec<f64> {
        let steps = lean.steps.iter().zip(&spans);
        let steps = steps.filter(|it| wanted(&it.0.action));
        steps.map(|it| it.1.end).collect()
    };
    let gemms = ends(&|it| matches!(it, Action::Gemm { .. }));
    hidden.retain(|&sought| {
        let cover = match sought {
            Phase::Open => gemms[0],
            _ => gemms[gemms.len() - 1],
        };
        let signals = ends(&|it| matches!(it, Action::Signal { phase, .. } if *phase == sought));
        signals.iter().all(|it| it + SLACK_US <= cover)
    });
    match hidden.len() == hoped {
        true => lean,
        false => build(problem, lean.schedule, hardware, &hidden),
    }
}

fn build(problem: &Problem, schedule: Schedule, hardware: &Hardware, hidden: &[Phase]) -> Plan {
    let mut builder = Builder::new(problem, hardware, hidden);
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
