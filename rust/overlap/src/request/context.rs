//! The object that a call is checked against, and the checks that several operations share.

use std::ops::Range;

use te_overlap_device::{Address, DType, DeviceId, Result, ensure};
use te_overlap_plan::{Grain, Operation, Problem, Transport};

use super::checked::{CheckedCall, scalar_extent};
use crate::capacity::{BufferShape, Buffers};
use crate::gemm::{Operands, Shape, check_plain};
use crate::tensor::{RawTensor, Tensor};

/// The object that a request is made of.
#[derive(Clone, Copy)]
pub(crate) struct CallContext<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub device: DeviceId,
    pub transport: Transport,
    pub buffers: Buffers<'a>,
    /// The tensor that travels, at the buffer's address. The buffer has room for `ranks` full slots.
    pub buffer: Tensor<'a>,
    /// The block scales that an all-gather gathers, as a row of bytes for each rank.
    pub scales: Tensor<'a>,
}

pub(super) fn overlap(a: &Range<Address>, b: &Range<Address>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// What a GEMM touches besides its matrices, by name.
pub(super) fn extras(
    operands: &Operands,
    b_scales: Range<Address>,
) -> [(&'static str, Range<Address>); 6] {
    let ([a, _], d) = (operands.readings(), &operands.d);
    let bias = operands.bias.map(|bias| bias.extent(bias.rowwise));
    [
        ("bias", bias.unwrap_or_default()),
        ("A's scale_inv", operands.a.scales_extent(a.usage)),
        ("B's scale_inv", b_scales),
        ("D's scale_inv", d.scales_extent(d.rowwise)),
        ("D's scale", scalar_extent(d.scale)),
        ("D's amax", scalar_extent(d.amax)),
    ]
}

/// The scales of B that its GEMM reads.
pub(super) fn scales_of_b(operands: &Operands) -> Range<Address> {
    let [_, b] = operands.readings();
    operands.b.scales_extent(b.usage)
}

impl<'a> CallContext<'a> {
    /// Insists that every rank has a full slot.
    pub fn with_full_slots(self) -> Result<Self> {
        let (buffer, ranks) = (*self.buffer, self.ranks);
        ensure!(
            buffer.rows >= ranks,
            "the buffer is {buffer}, which has no row for each of {ranks} ranks"
        );
        Ok(self)
    }

    /// Gives the buffer the shape of the GEMM's product, which is what a reduce-scatter sends.
    pub fn holding_product(self, operands: &Operands) -> Result<Self> {
        let (Shape { m, n, .. }, dtype) = (operands.shape()?, operands.d.dtype);
        let shape = BufferShape::new(n, m, dtype);
        (self.buffers.capacity).check("the product of A and B", &shape)?;
        let product = RawTensor::new(self.buffer.rowwise.data, n, m, dtype);
        Ok(Self {
            buffer: self.buffer.with(product),
            ..self
        })
    }

    /// A call on the buffer alone, for the checks to fill in. `operand` is the type of the GEMM's B.
    pub(super) fn call(
        &self,
        operation: Operation,
        gemm: Shape,
        operand: DType,
    ) -> CheckedCall<'a> {
        let (rank, ranks, rows) = (self.rank, self.ranks, self.buffer.rows);
        let problem = Problem {
            transport: self.transport,
            row_bytes: self.buffer.row_bytes(),
            operand_bytes: operand.size(),
            grain: Grain::Whole,
            in_place: false,
            scale_bytes: if operation.gathers() {
                self.scales.cols
            } else {
                0
            },
            ..Problem::bf16(operation, rank, ranks, rows, gemm.m, gemm.k)
        };
        let mut call = CheckedCall::new(problem, &self.buffer, self.buffers);
        if operation.gathers() {
            call.add_result(&self.buffer);
            call.add_result(&self.scales);
        }
        call
    }

    /// All the memory for block scales, whether or not this call gathers any.
    pub(super) fn room_for_scales(&self) -> Range<Address> {
        let start = self.scales.rowwise.data;
        start..start + self.buffers.capacity.scales().len()
    }

    /// Refuses a bias or a scale that lies in the buffer or among its scales. `b_scales` are those
    /// that the GEMM takes from the caller.
    pub(super) fn check_extras_outside(
        &self,
        operands: &Operands,
        b_scales: Range<Address>,
    ) -> Result<()> {
        let (buffer, room) = (self.buffer_extent(), self.room_for_scales());
        for (name, extent) in extras(operands, b_scales) {
            ensure!(
                !overlap(&extent, &buffer) && !overlap(&extent, &room),
                "{name} lies in the communication buffer"
            );
        }
        Ok(())
    }

    pub(super) fn buffer_extent(&self) -> Range<Address> {
        self.buffer.extent(self.buffer.rowwise)
    }

    /// Refuses a tensor in the buffer, where peers would race with it.
    pub(super) fn check_outside(&self, name: &str, tensor: &RawTensor) -> Result<()> {
        let buffer = self.buffer_extent();
        let usages = [tensor.rowwise, tensor.columnwise];
        ensure!(
            !usages
                .iter()
                .any(|&usage| overlap(&tensor.extent(usage), &buffer)),
            "{name} lies in the communication buffer"
        );
        Ok(())
    }

    pub(super) fn check_element_size(&self, name: &str, tensor: &RawTensor) -> Result<()> {
        let buffer = *self.buffer;
        ensure!(
            tensor.dtype.size() == buffer.dtype.size(),
            "{name} is {tensor} and the buffer is {buffer}; their elements differ in size"
        );
        Ok(())
    }

    /// Checks where a sum of `rows` goes.
    pub(super) fn check_sum_output(&self, output: &Tensor, rows: usize) -> Result<()> {
        output.check_device("rs_output", self.device)?;
        check_plain("rs_output", output, (rows, self.buffer.cols))?;
        ensure!(
            !output.dtype.is_fp8(),
            "rs_output is {}; a sum is fp32, fp16 or bf16",
            **output
        );
        self.check_outside("rs_output", output)
    }
}
