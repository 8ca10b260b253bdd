//! The kernels. Each has a `.cu` file, and beside it a Rust file with its launch and its host twin.

mod compare_scales;
mod copy_columns;
mod fold_max;
pub(crate) mod fused;
mod host_only;
mod increment;
mod poison;
mod sum;

use crate::device::Device;
use crate::error::Result;
use crate::kernel::Program;
use crate::memory::Address;
use crate::stream::Stream;
pub use compare_scales::CompareScales;
pub use copy_columns::CopyColumns;
pub use fold_max::FoldMax;
pub use fused::{FusedLaunch, FusedPass, FusedVariant, ProgressWords};
pub use host_only::HostOnly;
pub use increment::Increment;
pub use poison::Poison;
pub use sum::Sum;

/// What a CUDA device loads when it is opened.
pub(crate) static BUILT_IN: &[&Program] = &[
    &compare_scales::PROGRAM,
    &copy_columns::PROGRAM,
    &fold_max::PROGRAM,
    &increment::PROGRAM,
    &poison::PROGRAM,
    &sum::PROGRAM,
];

/// Shorthands for [`Device::launch`].
///
/// # Safety
/// As [`Device`].
#[allow(clippy::missing_safety_doc, reason = "the block states it once")]
impl dyn Device + '_ {
    /// Queues a [`Sum`].
    pub unsafe fn sum(&self, sum: &Sum, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(sum, stream) }
    }

    /// Queues: if the 32 bits at `alarm` are not 0, set every bit of the range, which is NaN in
    /// every floating-point type.
    pub unsafe fn poison(
        &self,
        alarm: Address,
        at: Address,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(&Poison { alarm, at, bytes }, stream) }
    }

    /// Queues: raise the `f32` at `into` to the one at `from`, and zero that.
    pub unsafe fn fold_max(&self, into: Address, from: Address, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(&FoldMax { into, from }, stream) }
    }
}
