//! What a pass works on, and what it runs on.

use std::ops::Range;

use te_overlap::BufferShape;
use te_overlap::engine::{Engine, MAX_SIZE, View};
use te_overlap_device::{Address, DType, Device, Result, Stream, ensure};
use te_overlap_gemm::{
    Accumulation, Operands, RawOperands, RawTensor, Tensor, Usage, WORKSPACE_BYTES,
};
use te_overlap_plan::TailBasis;

use crate::gemm::BoundGemm;
use crate::layout::Saved;
use crate::{Gemms, Kernel, Kernels, Linear};

/// Declares a struct of words, and lists their names for callers in other languages.
#[macro_export]
macro_rules! words {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $field:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        pub struct $name { $($(#[$doc])* pub $field: usize,)* }

        impl $name {
            /// The fields' names, in order.
            pub const FIELDS: &[&str] = &[$(stringify!($field)),*];
        }
    };
}

words! {
    /// The addresses of one pass. All tensors are dense and row-major, and 0 means "none".
    Tensors {
        /// The input. A backward pass needs it for a prologue, for a wgrad in 16 bits, and to cast it again.
        x,
        /// `[outputs, inputs]`. A backward pass in FP8 gets its transpose.
        weight,
        /// In FP8.
        weight_scale_inv,
        /// Added to the output. In a row-parallel layer, rank 0 adds it to its part of the sum.
        bias,
        /// Of the norm.
        gamma,
        /// Of LayerNorm.
        beta,
        /// Under delayed scaling: the input's scale, or in a backward pass the gradient's.
        scale,
        /// Is raised to the same tensor's amax.
        amax,
        /// The output, or in a backward pass its gradient.
        y,
        /// Gets the input's gradient.
        dx,
        /// Gets the weight's gradient.
        dweight,
        /// 1 if `dweight` is fp32, and 0 if it has the layer's type.
        dweight_is_fp32,
        /// 1 if the gradient is added to `dweight`.
        accumulates,
        /// Gets the bias's gradient: in FP8 in the layer's type, and otherwise in that of `dweight`. It
        /// needs a trained column-parallel layer without current scaling.
        dbias,
        /// Gets gamma's gradient.
        dgamma,
        /// Gets beta's gradient.
        dbeta,
        /// A copy of the gathered gradient, for a wgrad that was held back and whose buffer has been reused.
        gathered_copy,
        /// See [`Sizes`](crate::Sizes).
        saved,
        /// Room for the input, if the backward pass casts that again. It must last until the wgrad.
        recast,
        /// In a column-parallel layer's forward pass, gets `silu(gate) * up`, where those are the output's
        /// halves. Their width must be a multiple of 8.
        swiglu,
        /// In FP8, an `f32` that the pass with a SwiGLU writes, and the other layer's next pass reads: the
        /// result's amax, or under delayed scaling the `scale_inv` of a gradient that has been cast.
        swiglu_word,
    }
}

words! {
    /// A further weight on a column-parallel layer's input. It shares the layer's collectives, and its
    /// dgrad is added to the layer's. The addresses are as in [`Tensors`].
    Sibling {
        /// The rows of this rank's weight.
        outputs,
        /// `[outputs, inputs]`.
        weight,
        /// Added to the output.
        bias,
        /// The output, or in a backward pass its gradient.
        y,
        /// Gets the weight's gradient in the layer's type, unless it is 0. It needs a trained layer.
        dweight,
    }
}

/// Memory that peers map: an object's fixed buffer, or a part of an engine that grows.
pub trait Buffer {
    /// Its engine.
    fn engine(&self) -> &Engine;
    /// It in `shape`, or an error if that does not fit.
    fn view(&self, shape: BufferShape) -> Result<View<'_>> {
        self.engine().view(shape)
    }
    /// What the ranks know of each other's GEMMs that feed its sums.
    fn tail_basis(&self) -> TailBasis {
        TailBasis::OwnGemm
    }
}

/// A layer with its memory.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// It must have passed its [check](Linear::check).
    pub linear: &'a Linear,
    /// The tensors.
    pub tensors: &'a Tensors,
    /// As many as the layer says. Only the layer's own weight overlaps the forward pass's gather, so
    /// that should be the widest.
    pub siblings: &'a [Sibling],
    /// For a column-parallel layer's gathers, or a row-parallel layer's: TE's `_fprop` buffer in the
    /// forward pass, and its `_dgrad` buffer in the backward pass.
    pub gather: Option<&'a dyn Buffer>,
    /// For its sums: TE's `_fprop` buffer in the forward pass, and its `_wgrad` buffer in the backward pass.
    /// Without sequence parallelism it must be `gather` too, on an engine that grows.
    pub sum: Option<&'a dyn Buffer>,
}

/// What passes run on.
///
/// # Safety
/// Its methods need each of a call's tensors to have the size that the layer gives it, and to be
/// memory of `device` that lasts until the work has run. The same holds for `scratch`,
/// which no other stream may use meanwhile.
pub struct Queue<'a> {
    /// The buffers' device.
    pub device: &'a dyn Device,
    /// For norms, activations and FP8. A plain layer in 16 bits uses none of them.
    pub kernels: &'a dyn Kernels,
    /// For the GEMMs.
    pub gemms: &'a Gemms,
    /// See [`Sizes`](crate::Sizes).
    pub scratch: Address,
    /// The stream.
    pub stream: Stream<'a>,
}

/// The place of each GEMM in [`Fp8::split_accumulation`](crate::Fp8::split_accumulation).
#[derive(Clone, Copy)]
pub(crate) enum Product {
    Forward,
    Dgrad,
    Wgrad,
}

/// A buffer in the shape of a layer's tokens.
pub(crate) struct Shaped<'a> {
    pub buffer: &'a dyn Buffer,
    pub view: View<'a>,
}

impl<'a> Call<'a> {
    pub(crate) fn saved(&self) -> Saved {
        Saved::at(self.linear, self.tensors.saved)
    }

    /// `buffer` with a row of `dtype` for each token, or an error if it is missing or too small.
    pub(crate) fn shaped(
        &self,
        buffer: Option<&'a dyn Buffer>,
        dtype: DType,
    ) -> Result<Shaped<'a>> {
        let ranks = self.linear.ranks;
        let buffer = buffer.filter(|buffer| buffer.engine().group().ranks() == ranks);
        ensure!(buffer.is_some(), "the pass needs a buffer on {ranks} ranks");
        let buffer = buffer.expect("it has just been checked");
        let view = buffer.view(self.linear.buffer_shape(dtype))?;
        Ok(Shaped { buffer, view })
    }

    /// An error unless the siblings are those of the layer.
    pub(crate) fn check_siblings(&self) -> Result<()> {
        let (linear, given) = (self.linear, self.siblings.len());
        ensure!(
            given == linear.siblings,
            "the layer has {} siblings, and the call {given}",
            linear.siblings
        );
        for Sibling {
            outputs, dweight, ..
        } in self.siblings
        {
            ensure!(
                (1..=MAX_SIZE / 2).contains(outputs),
                "a sibling's weight cannot have {outputs} rows"
            );
            ensure!(
                *dweight == 0 || linear.is_trained,
                "only a trained layer has trained siblings"
            );
        }
        Ok(())
    }

    /// A sibling's weight, and its output or the gradient of that.
    pub(crate) fn sibling_matrices(&self, sibling: &Sibling) -> [RawTensor; 2] {
        let linear = self.linear;
        [
            RawTensor::new(sibling.weight, sibling.outputs, linear.inputs, linear.dtype),
            RawTensor::new(sibling.y, linear.tokens, sibling.outputs, linear.dtype),
        ]
    }

    /// The input, or a tensor like it.
    pub(crate) fn like_x(&self, data: Address) -> RawTensor {
        let linear = self.linear;
        RawTensor::new(data, linear.rows()[0], linear.input_width(), linear.dtype)
    }

    /// The output, or its gradient.
    pub(crate) fn y(&self) -> RawTensor {
        let linear = self.linear;
        RawTensor::new(
            self.tensors.y,
            linear.rows()[1],
            linear.outputs,
            linear.dtype,
        )
    }

    /// The weight as the GEMM of `product` reads it.
    pub(crate) fn weight(&self, product: Product) -> RawTensor {
        let (
            linear,
            Tensors {
                weight,
                weight_scale_inv,
                ..
            },
        ) = (self.linear, *self.tensors);
        let dtype = linear.fp8.map_or(linear.dtype, |fp8| fp8.weight);
        let matrix = RawTensor::new(weight, linear.outputs, linear.inputs, dtype);
        match product {
            Product::Dgrad if dtype.is_fp8() => transposed(matrix, weight, weight_scale_inv),
            _ => scaled(matrix, weight_scale_inv),
        }
    }

    /// A bias, a norm's parameter, or the gradient of either.
    pub(crate) fn vector(&self, data: Address, length: usize) -> RawTensor {
        RawTensor::new(data, 1, length, self.linear.dtype)
    }
}

/// Gives an FP8 tensor its `scale_inv`.
pub(crate) fn scaled(mut tensor: RawTensor, scale_inv: Address) -> RawTensor {
    if tensor.dtype.is_fp8() {
        (tensor.rowwise.scale_inv, tensor.rowwise.scales) = (scale_inv, 1);
    }
    tensor
}

/// An FP8 tensor like `matrix`, of which only the transpose is there.
pub(crate) fn transposed(mut matrix: RawTensor, data: Address, scale_inv: Address) -> RawTensor {
    (matrix.rowwise, matrix.columnwise) = (
        Usage::default(),
        Usage {
            data,
            scale_inv,
            scales: 1,
        },
    );
    matrix
}

impl Queue<'_> {
    /// The same on another stream, which the caller orders with this one.
    pub(crate) fn on<'b>(&'b self, stream: Stream<'b>) -> Queue<'b> {
        Queue { stream, ..*self }
    }

    fn workspace(&self) -> Range<Address> {
        self.scratch..self.scratch + WORKSPACE_BYTES
    }

    pub(crate) fn gemm(&self, linear: &Linear, product: Product) -> BoundGemm<'_> {
        let is_split = linear
            .fp8
            .is_none_or(|fp8| fp8.split_accumulation[product as usize]);
        let accumulation = if is_split {
            Accumulation::Split
        } else {
            Accumulation::Fast
        };
        self.gemms.bind(self.device, accumulation, self.workspace())
    }

    /// # Safety
    /// The tensor must be a part of a call's memory.
    pub(crate) unsafe fn trust<'t>(&self, tensor: RawTensor) -> Tensor<'t> {
        // SAFETY: the caller of the pass vouches for all of that.
        unsafe { Tensor::on_device(self.device.info().id, tensor) }
    }

    /// # Safety
    /// As [`trust`](Self::trust).
    pub(crate) unsafe fn trust_all<'t>(&self, operands: RawOperands) -> Operands<'t> {
        // SAFETY: the caller's promise is passed on.
        operands.map(|tensor| unsafe { self.trust(tensor) })
    }

    /// # Safety
    /// As [`trust`](Self::trust), for each of the kernel's tensors.
    pub(crate) unsafe fn launch(&self, kernel: Kernel) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.kernels.launch(&kernel, self.workspace(), self.stream) }
    }

    /// # Safety
    /// As [`trust`](Self::trust). `from` must have the size of `to`.
    pub(crate) unsafe fn copy(&self, to: RawTensor, from: Address) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { (self.device).copy(to.rowwise.data, from, to.addresses().len(), self.stream) }
    }
}
