//! Requests from `comm_gemm`, whose matrices are spread over the ranks and never in the buffer.

use std::ops::Range;

use te_overlap_device::{Address, Result};
use te_overlap_plan::Operation;

use super::checked::CheckedCall;
use super::context::CallContext;
use crate::gemm::{Operands, Reading, Shape, check_input};
use crate::tensor::Tensor;

/// A GEMM whose contracted width is spread over the ranks, and the sum of its products.
pub(crate) struct SpreadSum<'a> {
    /// A reduce-scatter or an all-reduce.
    pub operation: Operation,
    /// This rank's product.
    pub product: &'a Operands<'a>,
    /// The bytes in a full share of the contracted width, or 0 if no rank knows its peers'.
    pub k_bytes: usize,
    pub output: Tensor<'a>,
    /// Room for the sum, if that is to be added to the output.
    pub addend: Option<Range<Address>>,
    /// A GEMM that then applies GELU to the output.
    pub activation: Option<&'a Operands<'a>>,
}

impl<'a> CallContext<'a> {
    /// An all-gather that starts from this rank's rows and block scales in B, rather than in its slot.
    /// All rows also go to `copy`.
    pub fn spread_gather(
        &self,
        operands: &Operands<'a>,
        copy: Option<Tensor>,
    ) -> Result<CheckedCall<'a>> {
        let (b, k_last) = (&operands.b, !operands.transb);
        check_input("B", b, k_last)?;
        let reading = Reading::of(b, k_last);
        let mut call = if operands.d.count() > 0 {
            let mut usage = reading.usage;
            if self.scales.cols > 0 {
                usage.scale_inv = self.scales.rowwise.data;
            }
            let b = b.with(b.only(reading.form(), usage));
            self.gather_gemm(&Operands { b, ..*operands }, copy)?
        } else {
            // With no columns of D there is nothing to multiply, but the peers need the rows.
            let nothing = Shape { m: 0, n: 0, k: 0 };
            let mut call = self.call(Operation::GatherGemm, nothing, self.buffer.dtype);
            call.gather_as(b.format(), &reading);
            self.keep_copy(&mut call, copy)?;
            call
        };
        call.problem.local.fill_slot = true;
        call.memory.input = b.extent(reading.usage);
        call.memory.scale = b.scales_extent(reading.usage);
        Ok(call)
    }

    pub fn spread_sum(&self, sum: SpreadSum<'a>) -> Result<CheckedCall<'a>> {
        let mut call = self.gemm_sum(sum.operation, sum.product, sum.output)?;
        call.problem.agreed_k_bytes = Some(sum.k_bytes);

        if let Some(addend) = sum.addend {
            (call.problem.local.accumulate, call.memory.addend) = (true, addend);
        }
        if let Some(activation) = sum.activation {
            activation.check_for(self.device)?;
            (call.problem.local.activate, call.activation) = (true, Some(activation));
            if let Some(pre_gelu) = activation.gelu.filter(|_| !activation.grad) {
                call.add_result(&pre_gelu);
            }
        }
        Ok(call)
    }
}
