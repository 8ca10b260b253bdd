//! Requests for an all-gather that feeds a GEMM.

use te_overlap_device::{Error, Result, ensure};
use te_overlap_plan::{Grain, Operation};

use super::checked::CheckedCall;
use super::chunks::Chunks;
use super::context::{CallContext, scales_of_b};
use crate::format::Format;
use crate::gemm::{Operands, Reading};
use crate::tensor::{RawTensor, Tensor, Usage};

impl<'a> CallContext<'a> {
    pub fn gather_gemm(
        &self,
        operands: &Operands<'a>,
        copy: Option<Tensor>,
    ) -> Result<CheckedCall<'a>> {
        // B gives its scales to a view of the buffer, which would hide where they are.
        operands.check_device(self.device)?;
        let (b, buffer) = (operands.b, *self.buffer);
        operands.a.format().check_cuttable("A")?;
        b.format().check_cuttable("B")?;
        let given = operands.shape()?;
        let mut call = self.call(Operation::GatherGemm, given, b.dtype);
        let slot_rows = call.problem.own_slot().len();
        ensure!(
            given.k == buffer.cols && [buffer.rows, slot_rows].contains(&given.n),
            "B is {} with transb={}, and must match the buffer, which is {buffer}, or one slot of it",
            *b,
            operands.transb
        );
        self.check_element_size("B", &b)?;
        ensure!(given.m > 0, "A is {}, which is empty", *operands.a);

        let reading = Reading::of(&b, !operands.transb);
        let gathers_scales = call.problem.gathers_scales();
        let usage = match gathers_scales {
            true => self.with_gathered_scales(&b, reading.usage)?,
            false => Usage {
                data: buffer.rowwise.data,
                ..reading.usage
            },
        };
        let (rows, cols) = if operands.transb {
            (buffer.cols, buffer.rows)
        } else {
            (buffer.rows, buffer.cols)
        };
        let b = self.buffer.with(RawTensor {
            rows,
            cols,
            ..b.only(reading.form(), usage)
        });
        let all = Operands { b, ..*operands };
        ensure!(
            all.d.rows == buffer.rows,
            "D is {}, and must have the rows of the buffer, which is {buffer} at present",
            *all.d
        );
        all.check_for(self.device)?;
        self.check_outside("A", &operands.a)?;
        self.check_outside("D", &operands.d)?;
        let callers_scales = (!gathers_scales).then(|| scales_of_b(&all));
        self.check_extras_outside(&all, callers_scales.unwrap_or_default())?;

        let (format, block) = (b.format(), call.problem.slots().block());
        let chunks = match gathers_scales {
            true => Chunks::in_place(all),
            false => Chunks::new(all, self.room_for_scales()),
        };
        let is_one_matrix = reading.k_inner && !(gathers_scales && format.interleaves_scales());
        call.problem.grain = if is_one_matrix {
            chunks.grain(block)
        } else if self.ranks == 1 {
            Grain::Whole
        } else {
            ensure!(
                !(operands.grad && operands.bias.is_some()),
                "a bias gradient needs B's rows to lie along memory, and no gathered 1D scales"
            );
            self.check_slots_are_cuts(format)?;
            Grain::Slots
        };
        call.gather_as(format, &reading);
        self.keep_copy(&mut call, copy)?;
        if let Some(gelu) = operands.gelu {
            self.check_outside("pre_gelu_out", &gelu)?;
        }
        declare_results(&mut call, operands);
        (call.dtype, call.operands) = (b.dtype, Some(chunks));
        Ok(call)
    }

    /// Has the gathered rows go to `copy` too, if there is one.
    pub(super) fn keep_copy(&self, call: &mut CheckedCall, copy: Option<Tensor>) -> Result<()> {
        let (Some(copy), buffer) = (copy, *self.buffer) else {
            return Ok(());
        };
        copy.check_device("B_copy", self.device)?;
        ensure!(
            copy.count() == buffer.count(),
            "B_copy is {}, and the buffer is {buffer}",
            *copy
        );
        ensure!(copy.rowwise.data != 0, "B_copy has no row-wise data");
        self.check_element_size("B_copy", &copy)?;
        self.check_outside("B_copy", &copy)?;
        (call.problem.keep_copy, call.memory.copy) = (true, copy.extent(copy.rowwise));
        call.add_result(&copy);
        Ok(())
    }

    /// The buffer and the scales that are gathered with it, in place of B's `given` usage.
    fn with_gathered_scales(&self, b: &RawTensor, given: Usage) -> Result<Usage> {
        let (format, scales, bytes) = (b.format(), *self.scales, self.scales.cols);
        let layout = format.block_scales().ok_or_else(|| {
            Error::Invalid(format!(
                "the buffer's shape has {bytes} bytes of block scales for each rank, and B has none"
            ))
        })?;
        self.check_slots_are_cuts(format)?;
        let needed = layout.bytes(self.buffer.rows / self.ranks, self.buffer.cols);
        ensure!(
            bytes == needed,
            "the buffer's shape has {bytes} bytes of scales for each rank, and a slot of {} in \
             {layout} has {needed}",
            *self.buffer
        );
        // Scales that lie elsewhere may have been rearranged, and the gathered ones have not.
        let start = scales.rowwise.data;
        ensure!(
            [start, start + self.rank * bytes].contains(&given.scale_inv),
            "the buffer's shape has scales, so B's scale_inv must be those that are gathered, or \
             this rank's among them"
        );
        Ok(Usage {
            data: self.buffer.rowwise.data,
            scale_inv: start,
            scales: scales.count() / layout.size(),
        })
    }

    fn check_slots_are_cuts(&self, format: Format) -> Result<()> {
        let Some(layout) = format.block_scales().filter(|_| self.ranks > 1) else {
            return Ok(());
        };
        let (multiple, buffer) = (format.cut_multiple(), *self.buffer);
        let slot_rows = buffer.rows.div_ceil(self.ranks);
        ensure!(
            slot_rows.is_multiple_of(multiple),
            "{layout} is cut only on multiples of {multiple}, and a slot of {buffer} has {slot_rows} rows"
        );
        Ok(())
    }
}

/// The GEMM reads the peers' rows, so all that it writes depends on them.
fn declare_results(call: &mut CheckedCall, operands: &Operands) {
    call.add_result(&operands.d);
    let epilogue_output = match operands.grad {
        true => operands.bias,
        false => operands.gelu,
    };
    if let Some(tensor) = epilogue_output {
        call.add_result(&tensor);
    }
    if operands.d.dtype.is_fp8() {
        call.add_scalar_result(operands.d.amax);
    }
}
