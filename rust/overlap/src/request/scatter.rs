//! Requests for a GEMM that feeds a sum over ranks.

use te_overlap_device::{Error, Result, ensure};
use te_overlap_plan::Operation;

use super::checked::CheckedCall;
use super::chunks::Chunks;
use super::context::{CallContext, scales_of_b};
use crate::gemm::Operands;
use crate::tensor::Tensor;

impl<'a> CallContext<'a> {
    pub fn gemm_scatter(&self, operands: &Operands<'a>, output: Tensor) -> Result<CheckedCall<'a>> {
        self.gemm_sum(Operation::GemmScatter, operands, output)
    }

    /// `operation` is a reduce-scatter or an all-reduce. The buffer has the product's shape and type.
    pub(super) fn gemm_sum(
        &self,
        operation: Operation,
        operands: &Operands<'a>,
        output: Tensor,
    ) -> Result<CheckedCall<'a>> {
        // D gives its scales to a view of the staging space, which would hide where they are.
        operands.check_device(self.device)?;
        let (buffer, mut d) = (*self.buffer, *operands.d);
        let no_staging =
            || Error::Invalid("the object was built for all-gather, not for reduce-scatter".into());
        d.rowwise.data = self.buffers.staging.ok_or_else(no_staging)?;
        ensure!(
            !operands.accumulate,
            "accumulate does not work with reduce-scatter"
        );
        ensure!(
            operands.gelu.is_none(),
            "GELU (pre_gelu_out) does not work with reduce-scatter"
        );
        for (name, input) in [("A", &operands.a), ("B", &operands.b)] {
            input.format().check_cuttable(name)?;
            self.check_outside(name, input)?;
        }
        let shape = operands.shape()?;
        ensure!(shape.k > 0, "A is {}, which is empty", *operands.a);
        let all = Operands {
            d: self.buffer.with(d),
            ..*operands
        };
        all.check_for(self.device)?;
        self.check_extras_outside(&all, scales_of_b(&all))?;
        let chunks = Chunks::new(all, self.room_for_scales());

        let mut call = self.call(operation, shape, operands.b.dtype);
        if operation == Operation::GemmAllReduce {
            ensure!(
                output.dtype == d.dtype,
                "an all-reduce of {} cannot give {}",
                d.dtype,
                output.dtype
            );
            self.check_sum_output(&output, buffer.rows)?;
        } else {
            self.check_sum_output(&output, call.problem.own_slot().len())?;
        }
        call.problem.grain = chunks.grain(call.problem.slots().block());
        if d.dtype.is_fp8() && d.scale != 0 {
            call.scale_parts(d.scale);
        }
        (call.dtype, call.operands) = (d.dtype, Some(chunks));
        // D's amax and a bias gradient come from this rank's product alone, so they are no results.
        call.sum_into(&output);
        Ok(call)
    }
}
