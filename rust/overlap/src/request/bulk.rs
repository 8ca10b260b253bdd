//! Requests for a collective on the buffer alone.

use te_overlap_plan::Operation;
use te_overlap_userbuffers::ensure;

use super::{Chunks, Job, Setting};
use crate::{DType, Operands, Result, Shape, Tensor};

impl<'a> Setting<'a> {
    pub fn gather(&self) -> Job<'a> {
        let mut job = self.job(
            Operation::Gather,
            Shape { m: 0, n: 0, k: 0 },
            self.buffer.dtype,
        );
        job.results[0] = self.buffer_extent();
        job
    }

    pub fn bulk_gather(&self, operands: &Operands<'a>) -> Result<Job<'a>> {
        let mut job = self.beside(Operation::BulkGather, operands)?;
        job.results[0] = self.buffer_extent();
        Ok(job)
    }

    /// `parts` is the buffer, with the type and scale of its contents.
    pub fn bulk_scatter(
        &self,
        operands: &Operands<'a>,
        parts: Tensor,
        output: Option<Tensor>,
    ) -> Result<Job<'a>> {
        let mut job = self.beside(Operation::BulkScatter, operands)?;
        let slot = job.problem.slot(self.rank);
        ensure!(
            parts.extent(parts.rowwise) == self.buffer_extent(),
            "the parts of a sum must be the buffer"
        );
        self.check_element_size("the parts of the sum", &parts)?;
        let sum = match output {
            Some(output) => {
                ensure!(
                    parts.dtype.is_fp8(),
                    "the buffer is {}, and its FP8 type is not known",
                    *parts
                );
                ensure!(
                    parts.rowwise.scale_inv != 0,
                    "the FP8 buffer has no scale_inv; give it one with set_ubuf_scale_inv"
                );
                self.check_sum_output(&output, slot.len())?;
                job.output = *output;
                *output
            }
            None => {
                ensure!(
                    parts.dtype.size() > DType::Byte.size(),
                    "the buffer is {}, and a sum in FP8 needs rs_output",
                    *parts
                );
                *self.buffer.slice(slot)?
            }
        };
        (job.problem.in_place, job.problem.scaled) = (output.is_none(), output.is_some());
        (job.dtype, job.scale) = (parts.dtype, parts.rowwise.scale_inv);
        job.results[0] = sum.extent(sum.rowwise);
        Ok(job)
    }

    fn beside(&self, operation: Operation, operands: &Operands<'a>) -> Result<Job<'a>> {
        let shape = operands.check(self.kind)?;
        self.check_outside("D", &operands.d)?;
        // The plan takes the GEMM to have the buffer's rows, so its width is scaled to match.
        let m = (shape.m * shape.n).div_ceil(self.buffer.rows);
        let job = self.job(operation, Shape { m, ..shape }, operands.b.dtype);
        Ok(Job {
            gemm: Some(Chunks(*operands)),
            ..job
        })
    }
}
