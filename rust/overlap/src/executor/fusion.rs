//! Decides whether a call may have the fused GEMM, and loads its kernels.

use std::sync::Arc;

use te_overlap_device::{FusedVariant, Result};
use te_overlap_plan::{Fusable, Plan, Problem};
use te_overlap_userbuffers::{GemmChoice, Window};

use super::fused_steps::{MOST_GIVE_UPS, PATIENCE};
use super::plans::Plans;
use crate::gemm::Gemm;
use crate::request::{CheckedCall, FusedOperands};

/// A call's plan, and its operands if that has the fused GEMM.
pub(crate) struct Planned {
    pub plan: Arc<Plan>,
    pub fused: Option<FusedOperands>,
}

/// One object's use of the fused GEMM.
pub(crate) struct Fusion {
    choice: GemmChoice,
    loaded: Vec<FusedVariant>,
    has_warned: bool,
}

impl Fusion {
    pub fn new(choice: GemmChoice) -> Self {
        Self {
            choice,
            loaded: Vec::new(),
            has_warned: false,
        }
    }

    /// The plan for `call`, whose problem is `problem` once the ranks' agreements are filled in.
    pub fn plan(
        &mut self,
        plans: &mut Plans,
        call: &CheckedCall,
        problem: Problem,
        gemm: Option<&dyn Gemm>,
        window: &Window,
    ) -> Result<Planned> {
        self.warn_if_starved(window);
        let is_orderable =
            !problem.needs_start_event() || window.group().device().info().start_events;
        let accumulation = gemm.filter(|_| self.choice != GemmChoice::Library && is_orderable);
        let accumulation = accumulation.and_then(Gemm::fused_accumulation);
        if let Some(operands) = accumulation.and_then(|kind| call.fused_operands(kind)) {
            let fusable = Some(Fusable {
                form: operands.form(),
                forced: self.choice == GemmChoice::Fused,
            });
            let plan = plans.get(&Problem { fusable, ..problem }, window)?;
            let width = plan.schedule.fused_gemm().map(|gemm| gemm.width);
            let fused = width.map(|_| operands);
            match width.map(|width| operands.variant(width)) {
                Some(variant) if !self.load(variant, &problem, window) => {}
                _ => return Ok(Planned { plan, fused }),
            }
        }
        let plan = plans.get(&problem, window)?;
        Ok(Planned { plan, fused: None })
    }

    /// It goes on all the same: a plan must not depend on a timing.
    fn warn_if_starved(&mut self, window: &Window) {
        if !self.has_warned && window.is_starved() {
            self.has_warned = true;
            log::warn!(
                "{}: in {MOST_GIVE_UPS} calls in a row the fused GEMM has waited over {PATIENCE:?} for its \
                 peers, and so has not overlapped. Unless a peer is always that late, copies cannot run \
                 beside it here, and TE_OVERLAP_GEMM=library is faster",
                window.name()
            );
        }
    }

    /// Tells whether the variant can be launched.
    ///
    /// There are too many variants to load all at set-up. Loading can wait for all queued work, as
    /// cuBLAS's does when it first meets a shape. So it comes before the call has queued anything, when
    /// peers that make their calls in the same order need nothing more to finish the earlier ones.
    fn load(&mut self, variant: FusedVariant, problem: &Problem, window: &Window) -> bool {
        if self.loaded.contains(&variant) {
            return true;
        }
        let (device, object) = (&**window.group().device(), window.name());
        if problem.is_captured {
            log::info!("{object}: a call that is captured before it has run takes library GEMMs");
            return false;
        }
        if let Err(cause) = variant.load(device) {
            log::warn!(
                "{object}: the fused GEMM cannot be loaded, so a library's is used: {cause}"
            );
            self.choice = GemmChoice::Library;
            return false;
        }
        log::info!("{object}: the fused GEMM runs as {variant}");
        self.loaded.push(variant);
        true
    }
}
