//! The forward pass.

use te_overlap::engine::{GatherGemm, GemmSum, Work};
use te_overlap_device::{Result, ensure};
use te_overlap_fused::Swiglu;
use te_overlap_gemm::{Gemm, RawOperands, RawTensor};

use crate::call::{Product, Shaped, scaled};
use crate::layout::ForwardScratch;
use crate::operand::Operand;
use crate::{Call, Cast, Linear, Queue};

impl Queue<'_> {
    /// Writes the output and the saved block.
    ///
    /// # Safety
    /// See [`Queue`].
    pub unsafe fn forward(&self, call: &Call) -> Result<()> {
        call.check_siblings()?;
        ensure!(
            !(call.linear.has_all_tokens && call.linear.is_column()),
            "this layer's forward pass has no collective"
        );
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match call.linear.is_column() {
                true => self.column_forward(call),
                false => self.row_forward(call),
            }
        }
    }

    /// How the layer's input becomes the GEMM's, at `to`.
    pub(crate) fn input(&self, call: &Call, to: RawTensor) -> Operand<'static> {
        let (linear, x) = (call.linear, call.like_x(call.tensors.x));
        Operand {
            prologue: linear.prologue,
            transpose: linear.fp8.map_or(0, |_| call.saved().input),
            uncast: ForwardScratch::at(linear, self.scratch).uncast,
            ..Operand::new(
                x,
                linear.fp8.map(|fp8| fp8.input),
                to,
                call.saved().input_scales,
            )
        }
    }

    unsafe fn column_forward(&self, call: &Call) -> Result<()> {
        let (linear, tensors, saved) = (call.linear, call.tensors, call.saved());
        let gather = call.shaped(call.gather, linear.input_type())?;
        let slot = gather.view.own_slot();
        let input = Operand {
            gatherer: Some(gather.buffer.engine()),
            ..self.input(call, slot)
        };
        let all = scaled(gather.view.matrix(), saved.input_scales.scale_inv);
        let mut operands = RawOperands::new(call.weight(Product::Forward), all, call.y());
        operands.bias = (tensors.bias != 0).then(|| call.vector(tensors.bias, linear.outputs));
        // SAFETY: all are the call's tensors, the saved block has room for the slot, and the slot is
        // this rank's between calls.
        unsafe {
            let swiglu = call.swiglu_forward()?;
            self.clear_amax(tensors.swiglu_word)?;
            self.make(call, &input)?;
            self.gather_and_multiply(
                &gather,
                input.cast,
                operands,
                swiglu,
                &self.gemm(linear, Product::Forward),
            )?;
            for sibling in call.siblings {
                let [weight, y] = call.sibling_matrices(sibling);
                let mut operands = RawOperands::new(weight, all, y);
                operands.bias = (sibling.bias != 0).then(|| call.vector(sibling.bias, y.cols));
                let sms = gather.buffer.engine().gemm_sms();
                (self.gemm(linear, Product::Forward)).run(
                    &self.trust_all(operands),
                    sms,
                    self.stream,
                )?;
            }
            if saved.input == 0 || input.transpose != 0 {
                return Ok(());
            }
            let kept = RawTensor::new(saved.input, slot.rows, slot.cols, slot.dtype);
            self.copy(kept, slot.rowwise.data)
        }
    }

    unsafe fn row_forward(&self, call: &Call) -> Result<()> {
        let (linear, saved) = (call.linear, call.saved());
        let sum = call.shaped(call.sum, linear.dtype)?;
        let temporary = ForwardScratch::at(linear, self.scratch).input;
        let place = [temporary, saved.input]
            .into_iter()
            .find(|&place| place != 0);
        let to = RawTensor::new(
            place.unwrap_or(call.tensors.x),
            linear.tokens,
            linear.inputs,
            linear.input_type(),
        );
        let input = Operand {
            known_amax: call.tensors.swiglu_word,
            ..self.input(call, to)
        };
        let mut operands =
            RawOperands::new(call.weight(Product::Forward), input.to, sum.view.matrix());
        let bias = call.tensors.bias;
        operands.bias = (bias != 0).then(|| call.vector(bias, linear.outputs));
        // SAFETY: all are the call's tensors.
        unsafe {
            if place.is_some() {
                self.make(call, &input)?;
            }
            self.multiply_and_sum(
                linear,
                &sum,
                operands,
                call.y(),
                &self.gemm(linear, Product::Forward),
            )
        }
    }

    /// Gathers B, whose own slot has been made by `cast`, while the GEMM runs.
    ///
    /// # Safety
    /// The operands must be parts of a call's memory.
    pub(crate) unsafe fn gather_and_multiply(
        &self,
        gather: &Shaped,
        cast: Option<Cast>,
        operands: RawOperands,
        swiglu: Option<Swiglu>,
        gemm: &dyn Gemm,
    ) -> Result<()> {
        let work = Work::GatherGemm(GatherGemm {
            // SAFETY: the caller's promise is passed on.
            operands: unsafe { self.trust_all(operands) },
            is_in_buffer: true,
            has_common_scale: cast.is_some_and(Cast::is_current),
            gathered: None,
            swiglu,
        });
        gather.view.run(work, gemm, self.stream)
    }

    /// Leaves this rank's tokens of the sum of all ranks' products in `output`. D only gives their type.
    ///
    /// # Safety
    /// The operands and `output` must be parts of a call's memory.
    pub(crate) unsafe fn multiply_and_sum(
        &self,
        linear: &Linear,
        sum: &Shaped,
        mut operands: RawOperands,
        output: RawTensor,
        gemm: &dyn Gemm,
    ) -> Result<()> {
        // A sum into D may have any number of rows.
        let is_all_reduce = linear.has_all_tokens;
        if is_all_reduce {
            operands.d = output;
        }
        // SAFETY: the caller's promise is passed on.
        let (operands, output) = unsafe { (self.trust_all(operands), self.trust(output)) };
        let work = Work::GemmSum(GemmSum {
            operands,
            output: (!is_all_reduce).then_some(output),
            is_all_reduce,
            adds_bias: operands.bias.is_some() && sum.buffer.engine().group().rank() == 0,
            tail_basis: sum.buffer.tail_basis(),
        });
        sum.view.run(work, gemm, self.stream)
    }
}
