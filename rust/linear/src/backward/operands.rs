//! Where the operands of a backward pass's GEMMs lie.

use te_overlap_device::{DType, Result};
use te_overlap_fused::Swiglu;
use te_overlap_gemm::{Form, RawOperands, RawTensor};

use crate::call::{Product, Shaped, scaled, transposed};
use crate::layout::{BackwardScratch, Recast};
use crate::operand::Operand;
use crate::{Call, Queue, Sibling};

/// A layer with the buffer in which its backward pass gathers.
pub(super) struct Layer<'a> {
    pub call: &'a Call<'a>,
    pub gather: Shaped<'a>,
}

impl<'a> Layer<'a> {
    pub fn new(call: &'a Call<'a>) -> Result<Self> {
        let linear = call.linear;
        let dtype = if linear.is_column() {
            linear.input_type()
        } else {
            linear.gradient_type()
        };
        Ok(Self {
            call,
            gather: call.shaped(call.gather, dtype)?,
        })
    }

    /// The rows of all ranks: a column-parallel layer's input, or a row-parallel layer's gradient. In
    /// FP8 each slot of an input holds its transpose.
    pub fn gathered(&self) -> RawTensor {
        if self.call.linear.has_all_tokens {
            return self.call.like_x(self.call.tensors.x);
        }
        let (mut all, saved) = (self.gather.view.matrix(), self.call.saved());
        if self.call.tensors.gathered_copy != 0 {
            all.rowwise.data = self.call.tensors.gathered_copy;
        }
        let scales = if self.call.linear.is_column() {
            saved.input_scales
        } else {
            saved.gradient_scales
        };
        scaled(all, scales.scale_inv)
    }

    /// Where this rank's part of the forward GEMM's input is, as the wgrad needs it. 0 if it is not there.
    pub fn kept_input(&self) -> usize {
        let (linear, tensors) = (self.call.linear, self.call.tensors);
        match self.call.saved().input {
            _ if linear.recasts_input() && tensors.recast == 0 => 0,
            _ if linear.recasts_input() => Recast::at(linear, tensors.recast).transpose,
            0 => tensors.x,
            saved => saved,
        }
    }
}

/// One backward pass.
pub(super) struct Pass<'a> {
    pub queue: &'a Queue<'a>,
    pub scratch: BackwardScratch,
    pub own: Layer<'a>,
    /// A column-parallel layer's buffer for its dgrad.
    pub sum: Option<Shaped<'a>>,
    pub later: Option<Layer<'a>>,
    /// The layer whose input is gathered early.
    pub earlier: Option<Layer<'a>>,
    /// What a row-parallel layer's dgrad goes through.
    pub swiglu: Option<Swiglu>,
}

impl<'a> Pass<'a> {
    pub fn new(queue: &'a Queue<'a>, call: &'a Call<'a>) -> Result<Self> {
        Ok(Self {
            queue,
            scratch: BackwardScratch::at(call.linear, queue.scratch),
            own: Layer::new(call)?,
            sum: None,
            later: None,
            earlier: None,
            swiglu: None,
        })
    }

    fn sums_in_buffer(&self) -> bool {
        self.own.call.linear.gathers_input_again() || self.own.call.linear.siblings > 0
    }

    pub fn sum(&self) -> &Shaped<'a> {
        self.sum
            .as_ref()
            .expect("only a column-parallel layer sums")
    }

    /// How the output's gradient becomes the GEMMs' operand, at `to`.
    pub fn gradient_at(&self, to: RawTensor) -> Operand<'a> {
        let call = self.own.call;
        Operand::new(
            call.y(),
            call.linear.fp8.map(|fp8| fp8.gradient),
            to,
            call.saved().gradient_scales,
        )
    }

    /// The same for a column-parallel layer, whose gradient has all tokens already.
    pub fn column_gradient(&self) -> Operand<'a> {
        let (call, scratch, mut to) = (self.own.call, &self.scratch, self.own.call.y());
        if let Some(cast) = call.cast_gradient(call.tensors.y) {
            return Operand {
                to: cast.only(Form::Rowwise, cast.rowwise),
                transpose: cast.columnwise.data,
                ..self.gradient_at(to)
            };
        }
        if call.linear.fp8.is_some() {
            (to.rowwise.data, to.dtype) = (scratch.gradient, call.linear.gradient_type());
        }
        let partial_sums = scratch.transpose..scratch.transpose + scratch.transpose_bytes;
        let sums = (call.tensors.dbias != 0)
            .then(|| (call.vector(call.tensors.dbias, to.cols), partial_sums));
        Operand {
            transpose: scratch.gradient_transpose,
            sums,
            known_amax: call.tensors.swiglu_word,
            ..self.gradient_at(to)
        }
    }

    /// This rank's rows of the gradient of the forward GEMM's input.
    pub fn dgrad_result(&self) -> RawTensor {
        let (linear, tensors) = (self.own.call.linear, self.own.call.tensors);
        let data = match self.scratch.dgrad {
            _ if !linear.has_all_tokens && self.sums_in_buffer() => {
                return self.sum().view.own_slot();
            }
            _ if self.sums_in_buffer() => return self.dgrad_in_buffer(),
            _ if self.swiglu.is_some() => self.scratch.end,
            0 => tensors.dx,
            private => private,
        };
        RawTensor::new(data, linear.rows()[0], linear.inputs, linear.dtype)
    }

    /// This rank's part of a column-parallel layer's dgrad, or after an all-reduce the whole.
    fn dgrad_in_buffer(&self) -> RawTensor {
        let (mut all, tokens) = (self.sum().view.matrix(), self.own.call.linear.tokens);
        all.rows = tokens;
        all
    }

    pub fn sibling_dgrad(&self, sibling: &Sibling) -> RawOperands {
        let [weight, gradient] = self.own.call.sibling_matrices(sibling);
        let mut operands = RawOperands::new(weight, gradient, self.dgrad_in_buffer());
        (operands.transa, operands.accumulate) = (false, true);
        operands
    }

    pub fn sibling_wgrad(&self, sibling: &Sibling) -> RawOperands {
        let [mut dweight, gradient] = self.own.call.sibling_matrices(sibling);
        dweight.rowwise.data = sibling.dweight;
        let mut operands = RawOperands::new(self.own.gathered(), gradient, dweight);
        (operands.transa, operands.transb, operands.grad) = (false, true, true);
        operands
    }

    pub fn dgrad(&self) -> RawOperands {
        let (gradient, product) = match &self.sum {
            Some(_) => (self.column_gradient().to, self.dgrad_in_buffer()),
            None => (self.own.gathered(), self.dgrad_result()),
        };
        let mut operands =
            RawOperands::new(self.own.call.weight(Product::Dgrad), gradient, product);
        operands.transa = false;
        operands
    }

    /// Hopper's FP8 GEMMs want the tokens along memory, so both operands are transposes there.
    pub fn wgrad(&self, layer: &Layer) -> RawOperands {
        let (call, linear, tensors) = (layer.call, layer.call.linear, layer.call.tensors);
        let operand = |matrix: RawTensor, transpose| match matrix.dtype.is_fp8() {
            true => transposed(matrix, transpose, matrix.rowwise.scale_inv),
            false => matrix,
        };
        let gathered = operand(layer.gathered(), self.scratch.transpose);
        let (input, gradient) = if linear.is_column() {
            let gradient = self.column_gradient();
            (gathered, operand(gradient.to, gradient.transpose))
        } else {
            let input = RawTensor::new(
                layer.kept_input(),
                linear.tokens,
                linear.inputs,
                linear.input_type(),
            );
            (
                operand(
                    scaled(input, call.saved().input_scales.scale_inv),
                    layer.kept_input(),
                ),
                gathered,
            )
        };
        let dtype = if tensors.dweight_is_fp32 != 0 {
            DType::F32
        } else {
            linear.dtype
        };
        let dweight = RawTensor::new(tensors.dweight, linear.outputs, linear.inputs, dtype);
        let mut operands = RawOperands::new(input, gradient, dweight);
        (operands.transa, operands.transb, operands.grad) = (false, true, true);
        operands.accumulate = tensors.accumulates != 0;
        if tensors.dbias != 0 && linear.fp8.is_none() {
            operands.bias = Some(RawTensor::new(tensors.dbias, 1, linear.outputs, dtype));
        }
        operands
    }
}
