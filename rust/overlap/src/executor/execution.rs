//! All that one call works with.

use te_overlap_device::{Device, Error};
use te_overlap_plan::Plan;
use te_overlap_userbuffers::{StagingLoan, Window};

use super::lanes::Lanes;
use crate::gemm::Gemm;
use crate::request::{CheckedCall, FusedOperands};

/// A checked call, its plan, and the object that it runs on.
pub(crate) struct Execution<'a> {
    pub call: &'a CheckedCall<'a>,
    /// From [`Plans`](super::Plans), for the call's problem.
    pub plan: &'a Plan,
    pub gemm: Option<&'a dyn Gemm>,
    /// What takes its place, if the plan has the fused GEMM.
    pub fused: Option<FusedOperands>,
    /// The SMs that a GEMM may use, or 0 for all.
    pub sms: usize,
    /// The capture that the caller's stream is part of.
    pub capture: Option<u64>,
    pub lanes: &'a Lanes,
    pub window: &'a Window,
    /// The group's staging space, which takes the place of the call's.
    pub loan: Option<&'a StagingLoan<'a>>,
    /// Whether it must follow the object's previous call, whatever stream that was on.
    pub is_serial: bool,
}

impl Execution<'_> {
    pub(super) fn device(&self) -> &dyn Device {
        &**self.window.group().device()
    }

    /// Fails the group on all ranks, and returns the error for the caller.
    pub(super) fn fail(&self, cause: &Error) -> Error {
        let (object, call) = (self.window.name(), self.call);
        self.window.fail(format!("{object}, {call}: {cause}"))
    }
}
