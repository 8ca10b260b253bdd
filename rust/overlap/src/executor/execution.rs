//! All that one call works with.

use te_overlap_device::{Device, Error};
use te_overlap_fused::FusedCall;
use te_overlap_gemm::Gemm;
use te_overlap_plan::Plan;
use te_overlap_userbuffers::Window;

use super::lanes::Lanes;
use crate::engine::Words;
use crate::request::Call;
use crate::settings::Settings;

/// A checked call, its plan, and the parts of the engine that it runs on.
pub(crate) struct Execution<'a> {
    pub call: &'a Call<'a>,
    /// From [`Plans`](super::Plans), for the call's problem.
    pub plan: &'a Plan,
    pub gemm: Option<&'a dyn Gemm>,
    /// What takes the place of `gemm`, if the plan has the fused GEMM.
    pub fused: Option<FusedCall>,
    /// The SMs that a GEMM may use, or 0 for all.
    pub sms: usize,
    pub lanes: &'a Lanes,
    pub window: &'a Window,
    pub words: Words,
    pub settings: &'a Settings,
}

impl Execution<'_> {
    pub(super) fn device(&self) -> &dyn Device {
        &**self.window.group().device()
    }

    /// Fails the group on all ranks, and returns the error for the caller.
    pub fn fail(&self, cause: &Error) -> Error {
        let (object, call) = (self.window.name(), self.call);
        self.window.fail(format!("{object}, {call}: {cause}"))
    }
}
