//! The SwiGLU between an MLP's two layers, which their all-gather GEMMs apply in both passes.
//!
//! ```text
//! forward     fc1: all-gather --GEMM--> y --SwiGLU--> fc2's x
//! backward    fc2: all-gather --dgrad, SwiGLU's backward--> the gradient of fc1's y
//! ```
//!
//! In FP8 it also does what it can of the other layer's cast, and leaves a word for it in
//! [`swiglu_word`](crate::Tensors::swiglu_word).

use te_overlap_device::{Address, Result, ensure};
use te_overlap_fused::Swiglu;
use te_overlap_gemm::{RawTensor, Usage};

use crate::Call;
use crate::call::scaled;

impl Call<'_> {
    /// That of a column-parallel layer's forward pass, if it has one.
    ///
    /// # Safety
    /// See [`Queue`](crate::Queue).
    pub(crate) unsafe fn swiglu_forward(&self) -> Result<Option<Swiglu>> {
        let y = self.y();
        let mut result = RawTensor::new(self.tensors.swiglu, y.rows, y.cols / 2, y.dtype);
        result.amax = self.tensors.swiglu_word;
        // SAFETY: the caller's promise is passed on.
        let swiglu = || unsafe { Swiglu::forward(y, result) };
        (self.tensors.swiglu != 0).then(swiglu).transpose()
    }

    /// That of a row-parallel layer's backward pass, whose input came from `fc1`.
    ///
    /// # Safety
    /// See [`Queue`](crate::Queue). `dgrad` must have room for a tensor like the input.
    pub(crate) unsafe fn swiglu_backward(&self, fc1: &Call, dgrad: Address) -> Result<Swiglu> {
        let (own, other) = (self.linear, fc1.linear);
        ensure!(
            other.is_column() && !own.is_column() && own.prologue.is_none(),
            "a SwiGLU leads from a column-parallel layer to a row-parallel one with no prologue"
        );
        let mut in_16_bits = fc1.y();
        (in_16_bits.rowwise.data, in_16_bits.amax) = (self.tensors.dx, fc1.tensors.swiglu_word);
        let result = fc1.cast_gradient(self.tensors.dx).unwrap_or(in_16_bits);
        // SAFETY: the caller's promise is passed on.
        unsafe { Swiglu::backward(fc1.y(), self.like_x(dgrad), result) }
    }

    /// A column-parallel layer's gradient at `data`, if it is handed over in FP8. That needs a scale
    /// that is known beforehand. With its transpose it fills the memory of a gradient in 16 bits.
    pub(crate) fn cast_gradient(&self, data: Address) -> Option<RawTensor> {
        let (linear, tensors) = (self.linear, self.tensors);
        let cast = linear.fp8?.gradient;
        if cast.is_current() || !linear.is_column() || tensors.swiglu_word == 0 {
            return None;
        }
        let matrix = RawTensor::new(data, linear.tokens, linear.outputs, cast.dtype);
        let mut gradient = scaled(matrix, tensors.swiglu_word);
        (gradient.scale, gradient.amax) = (tensors.scale, tensors.amax);
        if linear.is_trained {
            gradient.columnwise = Usage {
                data: data + matrix.count(),
                ..gradient.rowwise
            };
        }
        Some(gradient)
    }
}
