//! When the cost model expects each step to run, if all ranks keep the same pace.

use std::ops::Range;

use super::fused::{PROGRESS_US, TileCost};
use super::hardware::Hardware;
use crate::plan::{Action, Lane, Plan, RowCopy, StepId};
use crate::problem::{Operation, Problem};
use crate::ring_chunks::RingChunks;
use crate::spaces::{Region, Space};

/// A prediction, in microseconds from the start of the call.
#[derive(Clone, Debug)]
pub struct Timeline {
    /// When each of the plan's steps runs.
    pub spans: Vec<Range<f64>>,
    /// The whole call.
    pub total_us: f64,
    /// The GEMM in one piece.
    pub gemm_us: f64,
    /// All transfers, back to back.
    pub link_us: f64,
}

impl Timeline {
    /// Predicts `plan` on `hardware`.
    pub fn of(plan: &Plan, hardware: &Hardware) -> Self {
        let problem = &plan.problem;
        let mut spans: Vec<Range<f64>> = Vec::with_capacity(plan.steps.len());
        let mut free = [0.0_f64; Lane::ALL.len()];
        let mut sums_beside_gemms_us = 0.0;
        let mut kernel = FusedRun::default();
        for step in &plan.steps {
            let waits = (step.after.iter()).map(|&id| spans[id].end + hardware.overheads.hop_us);
            let ready = waits.fold(free[step.lane as usize], f64::max);
            let start = kernel.hold(&step.action, ready, &mut spans, plan, hardware);
            let duration = duration(&step.action, problem, hardware);
            // A sum beside a GEMM takes its SMs, and so lengthens it.
            if step.lane == Lane::Sum {
                sums_beside_gemms_us += duration.min((free[Lane::Main as usize] - start).max(0.0));
            }
            free[step.lane as usize] = start + duration;
            spans.push(start..start + duration);
        }
        let gemm_us = whole_gemm_us(problem, hardware);
        let moved = (problem.ranks - 1) * problem.slots().block() * problem.row_bytes;
        let link_us = match problem.operation {
            Operation::GemmScatter | Operation::BulkScatter => hardware.link_us(moved),
            Operation::GatherGemm | Operation::BulkGather => gather_us(moved, problem, hardware),
            Operation::GemmAllReduce => {
                hardware.link_us(moved) + gather_us(moved, problem, hardware)
            }
        };
        Self {
            spans,
            total_us: match plan.schedule.fused_gemm() {
                Some(_) => free[Lane::Main as usize],
                None => free[Lane::Main as usize].max(gemm_us + sums_beside_gemms_us),
            },
            gemm_us,
            link_us,
        }
    }

    /// Perfect overlap: the longer of the GEMM and the link.
    pub fn floor_us(&self) -> f64 {
        self.gemm_us.max(self.link_us)
    }
}

/// What is known of the fused GEMM, whose end depends on later steps.
#[derive(Default)]
struct FusedRun {
    step: StepId,
    launched_us: f64,
    /// When each tile group has been counted, from the launch on.
    counted_us: Vec<f64>,
    /// When each ready flag is set, which can be before the launch.
    flag_set_us: Vec<f64>,
}

impl FusedRun {
    /// When an action starts whose other dependencies are met at `ready_us`. Once the retry launch is
    /// reached all ready flags are known, and the kernel gets its span.
    fn hold(
        &mut self,
        action: &Action,
        ready_us: f64,
        spans: &mut [Range<f64>],
        plan: &Plan,
        hardware: &Hardware,
    ) -> f64 {
        let Some(gemm) = plan.schedule.fused_gemm() else {
            return ready_us;
        };
        let cost = || TileCost::new(&plan.problem, hardware, gemm.tiling, gemm.clusters);
        self.flag_set_us.resize(gemm.ready_flags(), 0.0);
        if let Action::Fused { .. } = action {
            (self.step, self.launched_us) = (spans.len(), ready_us);
            if plan.problem.operation.sends_products() {
                cost().end_us(gemm, &[], |at_us| self.counted_us.push(at_us));
            }
        } else if let Action::SetReadyFlag { input_chunk } = action {
            self.flag_set_us[*input_chunk] = ready_us + PROGRESS_US;
        } else if let Action::AwaitTiles { tile_group, .. } = action {
            return ready_us.max(self.launched_us + self.counted_us[*tile_group]);
        } else if let Action::RetryLaunch(_) = action {
            (self.flag_set_us.iter_mut()).for_each(|at_us| *at_us -= self.launched_us);
            let end_us = self.launched_us + cost().end_us(gemm, &self.flag_set_us, |_| ());
            spans[self.step].end = end_us;
            return ready_us.max(end_us);
        }
        ready_us
    }
}

/// The call's GEMM in one piece, or the GEMM beside a bulk collective, or 0 if that is unknown.
pub(crate) fn whole_gemm_us(problem: &Problem, hardware: &Hardware) -> f64 {
    let rows = match problem.operation.is_bulk() {
        true => problem.local.side_gemm_rows,
        false => problem.rows,
    };
    match rows {
        0 => 0.0,
        _ => hardware.gemm_us(rows, problem.m, problem.k, problem.operand_bytes),
    }
}

/// Moving `bytes` of an all-gather, without the cost of starting.
fn gather_us(bytes: usize, problem: &Problem, hardware: &Hardware) -> f64 {
    RingChunks::of(problem, hardware).map_or(hardware.link_us(bytes), |ring| ring.link_us(bytes))
}

fn duration(action: &Action, problem: &Problem, hardware: &Hardware) -> f64 {
    let overheads = &hardware.overheads;
    let bytes = |region: &Region| match region.space.holds_scales() {
        true if problem.gathers_scales() => region.rows.len() * problem.scale_row_bytes(),
        true => 0,
        false => {
            region.rows.len() * (region.columns.as_ref()).map_or(problem.row_bytes, Range::len)
        }
    };
    let one_transfer = |from: &Region| {
        let gathers = from.space == Space::Buffer && problem.operation != Operation::BulkScatter;
        match gathers {
            true => overheads.copy_us + gather_us(bytes(from), problem, hardware),
            false => overheads.copy_us + hardware.link_us(bytes(from)),
        }
    };
    match action {
        Action::Start | Action::Yield | Action::Finish => 0.0,
        Action::Signal {
            distances, lowered, ..
        } => overheads.signal_us(distances.len()) + overheads.lower_us * lowered.len() as f64,
        Action::Copy { copies } => match copies.as_slice() {
            [RowCopy { from, to }] if from.rank == to.rank => hardware.sum_us(bytes(from), 1),
            [RowCopy { from, .. }] => one_transfer(from),
            batch => {
                let is_pitched = batch.iter().any(|copy| copy.from.columns.is_some());
                let further_us = overheads.further_copy_us(is_pitched);
                let each = |copy: &RowCopy| further_us + hardware.link_us(bytes(&copy.from));
                overheads.copy_us - further_us + batch.iter().map(each).sum::<f64>()
            }
        },
        Action::Exchange { send, .. } => one_transfer(send),
        // One slot leaves, but all the others come in.
        Action::Multicast { rows } => {
            overheads.copy_us + hardware.link_us((problem.rows - rows.len()) * problem.row_bytes)
        }
        Action::Gemm { input, .. } => hardware.gemm_us(
            input.rows.len(),
            problem.m,
            problem.k,
            problem.operand_bytes,
        ),
        // Its span is known once all its input chunks are.
        Action::Fused { .. } => 0.0,
        Action::SetReadyFlag { .. } | Action::AwaitTiles { .. } => PROGRESS_US,
        Action::RetryLaunch(gemm) => gemm.tiling.kernel.costs.retry_launch_us,
        Action::SideGemm => whole_gemm_us(problem, hardware),
        Action::Sum { own, .. } => hardware.sum_us(bytes(own), problem.ranks),
        Action::CompareScales => overheads.kernel_us,
        Action::Add { output, .. } => hardware.sum_us(bytes(output), 2),
        Action::Activate { output } => hardware.sum_us(bytes(output), 1),
    }
}
