//! Tensors and their formats, the description of a GEMM, its check, and two implementations of it.
//!
//! A [`Tensor`] borrows its memory, and a [`RawTensor`] is only addresses. [`Operands`] and
//! [`RawOperands`] describe a GEMM with its epilogue in either form. [`CublasLt`] runs it on CUDA,
//! and [`CpuGemm`] on the host device. Nothing here knows of ranks.
//!
//! This crate serves `te-overlap`, which re-exports what programs may rely on.

mod array;
mod check;
mod cpu;
pub mod cublas;
mod cublaslt;
mod format;
mod operands;
mod tensor;

use te_overlap_device::{Result, Stream};

pub use array::Array;
pub use check::{Names, check_bias, check_input, check_plain};
pub use cpu::{CpuGemm, gelu};
pub use cublaslt::{CUBLASLT_FILES, CublasLt, CublasLtRunner, WORKSPACE_BYTES};
pub use format::{BYTES_PER_SCALE_BYTE, BlockScales, Form, Scaling, swapped_if};
pub use operands::{Operands, OperandsOf, RawOperands, Reading, Shape};
pub use tensor::{RawTensor, Tensor, Usage, overlap, scalar_extent};

/// Something that multiplies matrices: TE's GEMM, [`CublasLt`] or [`CpuGemm`].
pub trait Gemm {
    /// Queues the GEMM on at most `sms` SMs, or on all if that is 0.
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()>;

    /// As [`run`](Self::run), for the pieces of an overlapped call, which has been checked as a whole.
    ///
    /// # Safety
    /// The operands must pass [`Operands::check`] on the device that D is on.
    unsafe fn run_checked(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        self.run(operands, sms, stream)
    }

    /// `Some` if it does nothing but multiply, so that te-overlap's fused GEMM may take its place.
    fn fused_accumulation(&self) -> Option<Accumulation> {
        None
    }

    /// False for a stand-in that copies its product from elsewhere, whatever A and B hold.
    #[doc(hidden)]
    fn multiplies(&self) -> bool {
        true
    }
}

/// How a GEMM adds up FP8 products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accumulation {
    /// In the tensor cores alone, which keep fewer bits than fp32.
    Fast,
    /// Every 128 products are added to a total in fp32.
    Split,
}
