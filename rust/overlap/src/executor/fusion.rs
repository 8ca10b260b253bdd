//! Decides whether a call may have the fused GEMM, and compiles its kernels.

use std::sync::Arc;

use te_overlap_device::Result;
use te_overlap_fused::{FusedCall, FusedVariant, Generation};
use te_overlap_plan::{Plan, Problem};
use te_overlap_userbuffers::Window;

use super::plans::Plans;
use crate::request::Call;
use crate::{Gemm, GemmChoice};

/// A call's plan, and its operands if that has the fused GEMM.
pub(crate) struct Planned {
    pub plan: Arc<Plan>,
    pub fused: Option<FusedCall>,
}

/// One object's use of the fused GEMM.
pub(crate) struct Fusion {
    choice: GemmChoice,
    compiled: Vec<FusedVariant>,
}

impl Fusion {
    pub fn new(choice: GemmChoice) -> Self {
        Self {
            choice,
            compiled: Vec::new(),
        }
    }

    /// The plan for `call`, whose problem is `problem` once the ranks' agreements are filled in.
    pub fn plan(
        &mut self,
        plans: &mut Plans,
        call: &Call,
        problem: Problem,
        gemm: Option<&dyn Gemm>,
        window: &Window,
    ) -> Result<Planned> {
        let accumulation = gemm.and_then(Gemm::fused_accumulation);
        let kind = call.gemm_kind(accumulation);
        let info = window.group().device().info();
        let is_orderable = !problem.needs_start_event() || info.start_events;
        let fused = accumulation
            .filter(|_| self.choice != GemmChoice::Library && is_orderable)
            .and_then(|accumulation| call.fused_call(Generation::of(info)?, accumulation));
        let fusable = fused.and_then(|fused| fused.fusable(self.choice == GemmChoice::Fused));
        let plan = plans.get(&Problem { fusable, ..problem }, kind, window)?;
        let Some((fused, gemm)) = fused.zip(plan.schedule.fused_gemm()) else {
            return Ok(Planned { plan, fused: None });
        };
        if self.compile(fused.variant(gemm.tiling.width), &problem, window) {
            let fused = Some(fused);
            return Ok(Planned { plan, fused });
        }
        let plan = plans.get(&problem, kind, window)?;
        Ok(Planned { plan, fused: None })
    }

    /// Tells whether the variant can be launched. There are too many to compile all at set-up.
    fn compile(&mut self, variant: FusedVariant, problem: &Problem, window: &Window) -> bool {
        if self.compiled.contains(&variant) {
            return true;
        }
        let (device, object) = (&**window.group().device(), window.name());
        if problem.is_captured {
            log::info!("{object}: a call that is captured before it has run takes library GEMMs");
            return false;
        }
        if let Err(cause) = variant.compile(device) {
            log::warn!(
                "{object}: the fused GEMM cannot be compiled, so a library's is used: {cause}"
            );
            self.choice = GemmChoice::Library;
            return false;
        }
        log::info!("{object}: the fused GEMM runs as {variant}");
        self.compiled.push(variant);
        true
    }
}
