//! What a group's owner decides for it.

use std::time::Duration;

use te_overlap_device::Sharing;
use te_overlap_plan::{AllGather, Hardware};

/// Far below any real rate. Near 0 the cost model's times are infinite, and no plan is best.
pub const MIN_RATE: f64 = 0.01;

/// What moves the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Shared buffers where the ranks can map each other's memory, and otherwise NCCL.
    Auto,
    /// Shared buffers, or an error.
    Userbuffers,
    /// NCCL's sends and receives.
    Nccl,
    /// cuBLASMp under the `comm_gemm` interface, and `Auto` elsewhere.
    CublasMp,
}

/// How ranks first try to map each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SharingChoice {
    /// Descriptors, then fabric handles, then legacy IPC.
    Auto,
    /// This way first, then the others.
    Prefer(Sharing),
    /// Not at all.
    Off,
}

/// What happens on CUDA when a peer fails. The host device acts as `Nan` in place of `Abort`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// Print the report and abort the process.
    Abort,
    /// Release the waits, fill the outputs with NaN, and fail every later call on the group.
    Nan,
    /// As `Nan`, and a destructor soon gives up a wait for a peer. For jobs that restart in the
    /// same process.
    Restart,
}

/// When a group tries its path with real calls before it trusts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FirstContact {
    /// If its ranks are not all on one GPU.
    Auto,
    /// Whenever it has more than one rank.
    Always,
    /// Never.
    Off,
}

/// How a group connects its ranks, and what it does when a peer fails.
#[derive(Clone)]
pub struct Config {
    /// What moves the data.
    pub backend: Backend,
    /// How ranks first try to map each other's memory.
    pub sharing: SharingChoice,
    /// Whether set-up tries multicast.
    pub multicast: bool,
    /// What happens when a peer fails.
    pub on_failure: OnFailure,
    /// When a path needs the first-contact check.
    pub first_contact: FirstContact,
    /// How long a peer may be late; `None` for ever.
    pub timeout: Option<Duration>,
    /// Makes ranks on one host share no signal page, for tests.
    pub separate_hosts: bool,
    /// This rank's GPU, with no links. Set-up gives all ranks that of rank 0, with the group's links.
    pub hardware: Hardware,
    /// The link's speed; `None` goes by the topology.
    pub link_gbps: Option<f64>,
    /// Whether an all-gather goes round the neighbour ring.
    pub all_gather: AllGather,
    /// The names and values of the settings that must be the same on all ranks.
    pub terms: Vec<(&'static str, String)>,
}
