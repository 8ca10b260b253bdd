//! Queues the steps of the fused GEMM, as [`steps`](super::steps) does the others.

use te_overlap_device::{Error, Result, SignalOp, Stream};
use te_overlap_fused::{FusedLaunch, Pass};
use te_overlap_plan::{Region, Space};

use super::execution::Execution;

/// A late peer makes the fused GEMM give up a wait now and then. After so many calls in a row, it has
/// the watchdog warn.
const MAX_GIVE_UPS: u32 = 50;

fn starvation_warning() -> String {
    format!(
        "in {MAX_GIVE_UPS} calls in a row the fused GEMM has given up waiting for its peers, and so has \
         not overlapped. Unless a peer is always late, it cannot run beside the copies or another \
         kernel here, and TE_OVERLAP_GEMM=library is faster"
    )
}

impl Execution<'_> {
    /// The call's fused GEMM, which leaves any sum in `sum`.
    pub(super) fn fused_launch(&self, sum: Option<&Region>) -> Result<FusedLaunch> {
        let problem = self.plan.problem;
        let both = self.fused.zip(self.plan.schedule.fused_gemm());
        let (call, gemm) =
            both.ok_or_else(|| Error::Invalid("the call has no fused GEMM".into()))?;
        let all = |space| self.locate(&Region::new(problem.rank, space, 0..problem.rows));
        let mut launch = FusedLaunch {
            call,
            gemm: gemm.clone(),
            patience: self.settings.tile_timeout,
            starved: self.window.warning_word(starvation_warning),
            max_give_ups: MAX_GIVE_UPS,
            progress: self.words.progress(self.window),
            parts: 0,
            total: 0,
        };
        if problem.operation.sends_products() {
            // The request has D in the pool's first staging space, and the call may have another.
            launch.call.epilogue.result.address = all(Space::Staging)?.start;
        }
        if problem.fused_input() == Space::Copy {
            launch.call.x.address = all(Space::Copy)?.start;
        }
        if let Some(sum) = sum {
            launch.parts = all(Space::Buffer)?.start;
            launch.total = self.locate_sized(sum, problem.own_slot().len() * problem.row_bytes)?;
        }
        Ok(launch)
    }

    pub(super) fn queue_fused(&self, launch: &FusedLaunch, pass: Pass, on: Stream) -> Result<()> {
        // SAFETY: the request has checked the operands and the scales for the problem's sizes,
        // and the rest has been located. `check_bounds` has found the schedule to be within them. The
        // call has its turn, so no other uses the words.
        unsafe { launch.queue(pass, self.device(), on) }
    }

    /// Sets a ready flag, or awaits a tile group.
    pub(super) fn tell_kernel(&self, op: SignalOp, stream: Stream) -> Result<()> {
        // SAFETY: `check_bounds` has found the word to be one of the window's.
        unsafe { self.device().signal(&[op], stream) }
    }
}
