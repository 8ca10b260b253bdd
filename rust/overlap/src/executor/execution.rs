//! All that one call works with.

use te_overlap_device::{Device, Error, Result, Stream};
use te_overlap_fused::FusedCall;
use te_overlap_gemm::Gemm;
use te_overlap_plan::Plan;
use te_overlap_userbuffers::Window;

use super::lanes::Lanes;
use crate::engine::Words;
use crate::process::Account;
use crate::request::Call;
use crate::settings::Settings;

/// The caller's own kernels, which run beside a bulk collective in place of one GEMM.
///
/// With one hardware queue, a signal holds up all that is queued behind it, and so does a kernel that
/// waits for the one before. So one kernel goes ahead of the opening signal, and the others behind the transfers.
pub trait SideWork {
    /// Queues the first kernel.
    fn queue_first(&self, stream: Stream) -> Result<()>;
    /// Queues the others. Work that follows the streams in `transfers` follows the collective's transfers.
    fn queue_rest(&self, stream: Stream, transfers: &[Stream]) -> Result<()>;
}

/// A checked call, its plan, and the parts of the engine that it runs on.
pub(crate) struct Execution<'a> {
    pub call: &'a Call<'a>,
    /// From [`Plans`](super::Plans), for the call's problem.
    pub plan: &'a Plan,
    pub gemm: Option<&'a dyn Gemm>,
    /// What takes the place of `gemm`, if the plan has the fused GEMM.
    pub fused: Option<FusedCall>,
    pub side_work: Option<&'a dyn SideWork>,
    /// The SMs that a GEMM may use, or 0 for all.
    pub sms: usize,
    pub lanes: &'a Lanes,
    pub window: &'a Window,
    pub words: Words,
    pub settings: &'a Settings,
    pub account: &'a Account,
}

impl Execution<'_> {
    pub fn device(&self) -> &dyn Device {
        &**self.window.group().device()
    }

    /// Whether the call is one that the user has made, and no meeting of the ranks to grow or to share amaxes.
    pub(super) fn is_users(&self) -> bool {
        let (buffers, window) = (&self.call.buffers, self.window);
        let table = self.words.scales(window, buffers.rank);
        !self.call.is_for_growth() && buffers.addresses[buffers.rank] != table
    }

    /// Fails the group on all ranks, and returns the error for the caller.
    pub fn fail(&self, cause: &Error) -> Error {
        let (object, call) = (self.window.name(), self.call);
        self.window.fail(format!("{object}, {call}: {cause}"))
    }
}
