//! The two launches of one call.

use std::sync::Arc;
use std::time::Duration;

use te_overlap_device::{Address, Argument, Device, Event, Grid, HostTwin, Kernel, Launcher};
use te_overlap_device::{Result, Stream, Variant};
use te_overlap_plan::FusedGemm;

use super::arguments::{Arguments, narrow};
use super::{FusedCall, FusedVariant, ProgressWords, twin};

/// Which of a call's two launches. Between them they store each tile exactly once.
#[derive(Clone, Copy)]
pub enum Pass<'a> {
    /// Makes all tiles, but for those whose wait gives up. It records any event when all its clusters
    /// have started, as [`Kernel::start_event`] says, and then expects the streams to wait for that.
    First(Option<&'a Event>),
    /// Must follow every ready flag and every wait for tiles. It makes the tiles that the first launch
    /// left out, and clears the progress words.
    Retry,
}

/// A GEMM with its schedule.
#[derive(Clone)]
pub struct FusedLaunch {
    /// The operands, which the kernel has been found to [take](FusedCall::fusable).
    pub call: FusedCall,
    /// From a plan for that GEMM whose bounds have been checked.
    pub gemm: Arc<FusedGemm>,
    /// The object's.
    pub progress: ProgressWords,
    /// How long a wait may last before it gives up.
    pub patience: Duration,
    /// 32 bits that are set once `max_give_ups` calls in a row have given up.
    pub starved: Address,
    /// At least 1.
    pub max_give_ups: u32,
    /// If the schedule sums, a matrix like the result, with each peer's part in that peer's slot.
    pub parts: Address,
    /// If the schedule sums, one slot of such a matrix, for the sum.
    pub total: Address,
}

impl FusedLaunch {
    pub(crate) fn is_whole(&self) -> bool {
        self.gemm.tiling.peers.ranks == 1
    }

    pub(crate) fn variant(&self) -> FusedVariant {
        match self.is_whole() {
            true => self.call.whole_variant(self.gemm.tiling.width),
            false => self.call.variant(self.gemm.tiling.width),
        }
    }

    /// Queues one of the two launches.
    ///
    /// # Safety
    /// All matrices and words must keep the rules of [`Device`], and have the schedule's sizes.
    pub unsafe fn queue(&self, pass: Pass, device: &dyn Device, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { device.launch(&OneLaunch(self, pass), stream) }
    }
}

struct OneLaunch<'a>(&'a FusedLaunch, Pass<'a>);

impl Kernel for OneLaunch<'_> {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let (gemm, generation, variant) = (&self.0.gemm, self.0.call.generation, self.0.variant());
        let arguments = Arguments::of(self.0, self.1, gpu)?;
        let grid = Grid {
            blocks: narrow(gemm.tiling.kernel.cluster_size * gemm.clusters)?,
            threads: (generation.threads)(&variant),
            shared_bytes: generation.program.max_shared_bytes,
        };
        // SAFETY: the struct is the kernel's one parameter, and the caller vouches for the ranges.
        let launch =
            |source: Variant| unsafe { gpu.launch(source, 0, grid, &[Argument::of(&arguments)]) };
        variant.with_source(launch)
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let (launch, is_retry) = (self.0.clone(), matches!(self.1, Pass::Retry));
        // SAFETY: the caller keeps the ranges valid until the work has run.
        Box::new(move || unsafe { twin::run(&launch, is_retry) })
    }

    fn start_event(&self) -> Option<&Event> {
        match self.1 {
            Pass::First(event) => event,
            Pass::Retry => None,
        }
    }
}
