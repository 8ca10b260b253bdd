//! One planner for each operation. In their timelines r is the rank and P the number of ranks.

mod all_reduce;
mod bulk_scatter;
mod epilogue;
mod equal_scales;
mod fetches;
mod fused_gather;
mod fused_scatter;
mod gather;
mod gather_gemm;
mod gemm_scatter;
mod neighbour_ring;
mod ready_rows;
mod sum;

use crate::builder::{Builder, START};
use crate::cost::{Hardware, Timeline};
use crate::handshake::Pace;
use crate::plan::{Action, Lane, Phase, Plan};
use crate::problem::{Operation, Problem};
use crate::schedule::Schedule;
use crate::spaces::Space;

/// A signal counts as hidden if it is expected to end this long before the GEMM does.
const SLACK_US: f64 = 10.0;

impl Plan {
    /// The plan for a schedule that was made for the same problem.
    pub fn new(problem: &Problem, schedule: Schedule, hardware: &Hardware) -> Self {
        if let Some(hidden) = schedule.fused.as_ref().map(|fused| fused.hidden) {
            return build(problem, schedule, hardware, hidden);
        }
        // One signal step for each phase costs the least CPU time. So plan as if a GEMM hid every
        // phase that it might, and plan again if the timeline says that it does not.
        let hoped: &[Phase] = match problem.operation {
            Operation::GatherGemm => &[Phase::Close],
            Operation::GemmScatter => &[Phase::Open, Phase::Close],
            Operation::GemmAllReduce | Operation::BulkGather | Operation::BulkScatter => &[],
        };
        let hopeful = build(problem, schedule, hardware, hoped);
        let timeline = Timeline::of(&hopeful, hardware);
        let mut hidden = hoped.to_vec();
        hidden.retain(|&phase| is_hidden(phase, &hopeful, &timeline));
        match hidden == hoped {
            true => hopeful,
            false => build(problem, hopeful.schedule, hardware, &hidden),
        }
    }
}

/// Whether `Open` ends during the first GEMM, or another phase before the last GEMM does.
fn is_hidden(phase: Phase, plan: &Plan, timeline: &Timeline) -> bool {
    let (mut gemm_ends, mut signal_ends) = (Vec::new(), Vec::new());
    for (step, span) in plan.steps.iter().zip(&timeline.spans) {
        if let Action::Gemm { .. } = step.action {
            gemm_ends.push(span.end);
        } else if step.action.signals(phase) {
            signal_ends.push(span.end);
        }
    }
    let deadline = match phase {
        Phase::Open => gemm_ends[0],
        Phase::Head | Phase::Close => gemm_ends[gemm_ends.len() - 1],
    };
    signal_ends.iter().all(|end| end + SLACK_US <= deadline)
}

fn build(problem: &Problem, schedule: Schedule, hardware: &Hardware, hidden: &[Phase]) -> Plan {
    let mut builder = Builder::new(problem, hardware, hidden);
    if problem.operation.is_bulk() {
        builder.push(Lane::Main, &[], Action::SideGemm);
    }
    match problem.operation {
        Operation::GatherGemm => gather_gemm::plan(&mut builder, &schedule),
        Operation::GemmScatter => {
            let summed = gemm_scatter::plan(&mut builder, &schedule);
            epilogue::plan(&mut builder, summed);
        }
        Operation::GemmAllReduce => {
            let gathered = all_reduce::plan(&mut builder, &schedule);
            epilogue::plan(&mut builder, gathered);
        }
        Operation::BulkScatter => bulk_scatter::plan(&mut builder),
        Operation::BulkGather => {
            gather::plan(&mut builder, START, Space::Buffer, &[], Pace::Relaxed);
        }
    }
    let plan = builder.finish(schedule);
    match problem.operation.is_bulk() {
        true => plan.with_yield(),
        false => plan,
    }
}
