//! Checks a collective on the buffer alone.

use std::ops::Range;

use te_overlap_device::{Address, Result, ensure};
use te_overlap_gemm::{Operands, overlap, scalar_extent};
use te_overlap_plan::{Operation, Scales};

use super::context::{Context, check_element_size};
use super::{Call, Fp8Sum, Pieces};

impl<'a> Context<'_, 'a> {
    pub(super) fn bulk_gather(&self, beside: Option<&Operands>) -> Result<Call<'a>> {
        let call = self.bulk(Operation::BulkGather, beside)?;
        let (buffers, shape) = (self.buffers, self.shape);
        for (all, own_rows) in [
            (buffers.matrix(&shape), call.problem.own_slot()),
            (buffers.scales(&shape), self.rank..self.rank + 1),
        ] {
            let (own, all) = (all.some_rows(&own_rows).addresses(), all.addresses());
            call.check_gemm_avoids(&(all.start..own.start))?;
            call.check_gemm_avoids(&(own.end..all.end))?;
        }
        Ok(call)
    }

    pub(super) fn bulk_scatter(
        &self,
        beside: Option<&Operands>,
        fp8: Option<Fp8Sum>,
    ) -> Result<Call<'a>> {
        let mut call = self.bulk(Operation::BulkScatter, beside)?;
        let (buffers, shape) = (self.buffers, self.shape);
        let (buffer, slot) = (buffers.matrix(&shape), call.problem.own_slot());
        let sum = match fp8 {
            Some(Fp8Sum { parts, output }) => {
                let parts = parts.raw_on(self.device, "the buffer")?;
                ensure!(
                    parts.addresses() == buffer.addresses(),
                    "the parts of a sum must be the buffer"
                );
                check_element_size("the parts of the sum", &parts, &shape)?;
                ensure!(
                    parts.dtype.is_fp8(),
                    "the buffer is {parts}, and its FP8 type is not known"
                );
                ensure!(
                    parts.rowwise.scale_inv != 0,
                    "the FP8 buffer has no scale_inv; give it one with set_ubuf_scale_inv"
                );
                let output = output.raw_on(self.device, "rs_output")?;
                self.check_sum_output("rs_output", &output, (slot.len(), shape.cols))?;
                self.check_outside("rs_output", &output, &shape)?;
                (call.dtype, call.problem.scales) = (parts.dtype, Scales::PerRank);
                call.memory.scale = scalar_extent(parts.rowwise.scale_inv);
                output
            }
            None => {
                ensure!(
                    shape.dtype.size() > 1,
                    "the buffer is {shape}, and a sum in FP8 needs rs_output"
                );
                call.problem.local.in_place = true;
                buffer.some_rows(&slot)
            }
        };
        call.check_gemm_avoids(&sum.addresses())?;
        call.sum_into(&sum);
        Ok(call)
    }

    fn bulk(&self, operation: Operation, beside: Option<&Operands>) -> Result<Call<'a>> {
        let travels = self.present_shape()?;
        let beside = beside.map(|gemm| gemm.raw_on(self.device, self.names));
        let beside = beside.transpose()?;
        if let Some(beside) = &beside {
            beside.check(self.names)?;
            self.check_outside("D", &beside.d, &travels)?;
            if let Some((name, written)) = beside.epilogue_output() {
                self.check_outside(name, &written, &travels)?;
            }
        }
        let mut call = self.call(operation, travels, self.buffers.clone(), beside.as_ref());
        call.problem.local.side_gemm_rows = beside.map_or(0, |gemm| gemm.shape().n);
        call.gemm = beside.map(|gemm| Pieces::new(gemm, gemm.d.rows, 0..0));
        Ok(call)
    }
}

impl Call<'_> {
    /// Refuses a GEMM that uses what the collective beside it writes.
    fn check_gemm_avoids(&self, written: &Range<Address>) -> Result<()> {
        for (name, used) in self.gemm.iter().flat_map(|gemm| gemm.all.extents()) {
            ensure!(
                !overlap(&used, written),
                "{name} lies where the collective writes while the GEMM runs"
            );
        }
        Ok(())
    }
}
