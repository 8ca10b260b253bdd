//! The kernels around the GEMMs. On a GPU they are Transformer Engine's, so that a layer keeps its bits.

mod host;

use std::ops::Range;

use te_overlap_device::{Address, Error, Result, Stream};
use te_overlap_gemm::RawTensor;

use crate::{Activation, Norm};
pub use host::HostKernels;

/// One kernel with its tensors.
///
/// A result `z` in FP8 is multiplied by its `scale`, and gets its `scale_inv`. If `z` has an `amax`,
/// that is raised to the largest magnitude before any scaling or rounding.
#[derive(Clone, Copy, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "it lives on the stack for one launch"
)]
#[allow(
    missing_docs,
    reason = "x is the input, z the result, and d marks a gradient"
)]
pub enum Kernel {
    Norm {
        norm: Norm,
        tensors: NormTensors,
        beta: RawTensor,
        z: RawTensor,
    },
    NormBackward {
        norm: Norm,
        tensors: NormTensors,
        dz: RawTensor,
        dx: RawTensor,
        dgamma: RawTensor,
        dbeta: RawTensor,
    },
    Activate {
        activation: Activation,
        x: RawTensor,
        z: RawTensor,
    },
    ActivateBackward {
        activation: Activation,
        x: RawTensor,
        dz: RawTensor,
        dx: RawTensor,
    },
    /// Sets `z`'s amax to that of `x`, and writes nothing else.
    Amax { x: RawTensor, z: RawTensor },
    /// Casts to FP8, and also to the transpose if `z` has one.
    Cast { x: RawTensor, z: RawTensor },
    /// The same with both forms, and sums the rows of `x`.
    CastAndSum {
        x: RawTensor,
        z: RawTensor,
        sums: RawTensor,
    },
    /// `z` has the rows and columns of `x` the other way round.
    Transpose { x: RawTensor, z: RawTensor },
}

/// What both passes of a norm use.
#[derive(Clone, Copy, Debug)]
pub struct NormTensors {
    /// The input.
    pub x: RawTensor,
    /// The factors.
    pub gamma: RawTensor,
    /// An `f32` for each row, which the forward pass writes. RMSNorm has none.
    pub mean: RawTensor,
    /// The same for the reciprocal of the standard deviation.
    pub rsigma: RawTensor,
}

/// Something that runs each [`Kernel`].
pub trait Kernels {
    /// Queues it.
    ///
    /// # Safety
    /// Its tensors and the `workspace` must be memory of the stream's device until it has run.
    unsafe fn launch(
        &self,
        kernel: &Kernel,
        workspace: Range<Address>,
        stream: Stream,
    ) -> Result<()>;
}

/// For layers with no prologue and no FP8, which launch none.
pub struct NoKernels;

impl Kernels for NoKernels {
    unsafe fn launch(&self, kernel: &Kernel, _: Range<Address>, _: Stream) -> Result<()> {
        Err(Error::Unavailable(format!(
            "there is no kernel for {kernel:?}"
        )))
    }
}
