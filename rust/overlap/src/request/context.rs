//! What a request is checked against, and the checks that several operations share.

use std::ops::Range;

use smallvec::SmallVec;
use te_overlap_device::{Address, DeviceId, Result, ensure};
use te_overlap_gemm::{Names, RawOperands, RawTensor, Shape, check_plain, overlap};
use te_overlap_plan::{Grain, LocalWork, Operation, Problem, Scales, Slots, Transport};

use super::call::{Call, CallMemory};
use super::{Label, Work};
use crate::capacity::{BufferShape, Buffers};

/// Stands for memory that the engine provides, while a GEMM is checked. No real address is this high.
pub(super) const UNPLACED: Address = 1 << 62;

/// The engine that a request is made of, and the request's names and label.
pub(crate) struct Context<'e, 'a> {
    pub rank: usize,
    pub ranks: usize,
    pub device: DeviceId,
    pub transport: Transport,
    /// The capture that the caller's stream is part of.
    pub capture: Option<u64>,
    /// The buffers that the caller can see.
    pub buffers: &'e Buffers,
    /// Their present shape.
    pub shape: BufferShape,
    /// Gives a call the buffers for what travels, and may allocate them. It is called once the
    /// request has passed.
    pub reserve: &'e dyn Fn(Operation, &BufferShape, PrivateBytes) -> Result<Buffers>,
    pub names: &'static Names,
    pub label: Label<'a>,
}

/// Private memory that a sum needs besides its staging space.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct PrivateBytes {
    /// Zeros that are never written.
    pub zeros: usize,
    /// Room for a sum on its way to being added to D.
    pub addend: usize,
}

/// The most rows or columns of a matrix. No product of two sizes and an element's size then overflows.
pub const MAX_SIZE: usize = 1 << 30;

pub(crate) fn check_sizes(Shape { m, n, k }: Shape) -> Result<()> {
    ensure!(
        m.max(n).max(k) <= MAX_SIZE,
        "the GEMM has m={m}, n={n} and k={k}, and no size may be over {MAX_SIZE}"
    );
    Ok(())
}

impl<'a> Context<'_, 'a> {
    /// `None` if nothing would travel, so that no rank has anything to do.
    pub fn check(&self, work: &Work) -> Result<Option<Call<'a>>> {
        match work {
            Work::GatherGemm(work) => self.gather_gemm(work),
            Work::GemmSum(work) => self.gemm_sum(work),
            Work::AllGather(beside) => self.bulk_gather(beside.as_ref()).map(Some),
            Work::ReduceScatter(beside, fp8) => self.bulk_scatter(beside.as_ref(), *fp8).map(Some),
        }
    }

    /// The rows that this rank owns among `rows`.
    pub(super) fn own_slot(&self, rows: usize) -> Range<usize> {
        Slots::new(rows, self.ranks).of(self.rank)
    }

    /// The shape of the caller's buffer, if every rank has a slot in it.
    pub(super) fn present_shape(&self) -> Result<BufferShape> {
        let (shape, ranks) = (self.shape, self.ranks);
        ensure!(
            shape.rows >= ranks,
            "the buffer is {shape}, which has no row for each of {ranks} ranks"
        );
        Ok(shape)
    }

    /// Checks a tensor's shape where that depends on the rank.
    pub(super) fn check_share(
        &self,
        name: &str,
        tensor: &RawTensor,
        (rows, cols): (usize, usize),
    ) -> Result<()> {
        let Self { rank, ranks, .. } = self;
        ensure!(
            (tensor.rows, tensor.cols) == (rows, cols),
            "{name} is {tensor}, and must be [{rows}, {cols}] on rank {rank} of {ranks}"
        );
        Ok(())
    }

    /// Checks where a sum goes.
    pub(super) fn check_sum_output(
        &self,
        name: &str,
        output: &RawTensor,
        shape: (usize, usize),
    ) -> Result<()> {
        self.check_share(name, output, shape)?;
        ensure!(
            !output.dtype.is_fp8(),
            "{name} is {output}; a sum must be bf16, fp16 or fp32"
        );
        check_plain(name, output, shape)
    }

    /// A call that moves `travels` and does nothing else, for its operation's check to fill in.
    pub(super) fn call(
        &self,
        operation: Operation,
        travels: BufferShape,
        buffers: Buffers,
        gemm: Option<&RawOperands>,
    ) -> Call<'a> {
        let (rank, ranks) = (self.rank, self.ranks);
        let Shape { m, k, .. } = gemm.map_or(Shape { m: 0, n: 0, k: 0 }, RawOperands::shape);
        let mut problem = Problem {
            transport: self.transport,
            row_bytes: travels.cols * travels.dtype.size(),
            operand_bytes: gemm.map_or(travels.dtype, |gemm| gemm.b.dtype).size(),
            grain: Grain::Whole,
            is_captured: self.capture.is_some(),
            local: LocalWork::default(),
            ..Problem::bf16(operation, rank, ranks, travels.rows, m, k)
        };
        let mut results = SmallVec::new();
        if operation.gathers() {
            results.push(buffers.matrix(&travels).addresses());
            results.push(buffers.scales(&travels).addresses());
            if travels.scale_bytes > 0 {
                problem.scales = Scales::Blocks(travels.scale_bytes);
            }
        }
        Call {
            problem,
            capture: self.capture,
            gemm: None,
            activation: None,
            swiglu: None,
            dtype: travels.dtype,
            sum_type: travels.dtype,
            buffers,
            memory: CallMemory::default(),
            results,
            reading: (false, None),
            label: self.label,
            is_checked: false,
        }
    }

    /// Refuses a tensor in the part of the caller's buffer that `travels` takes, where peers would
    /// race with it.
    pub(super) fn check_outside(
        &self,
        name: &str,
        tensor: &RawTensor,
        travels: &BufferShape,
    ) -> Result<()> {
        self.check_range_outside(name, &tensor.addresses(), travels)?;
        self.check_range_outside(name, &tensor.extent(tensor.columnwise), travels)
    }

    /// The same for all that a GEMM reads or writes.
    pub(super) fn check_gemm_outside(
        &self,
        gemm: &RawOperands,
        travels: &BufferShape,
    ) -> Result<()> {
        self.check_outside("A", &gemm.a, travels)?;
        self.check_outside("B", &gemm.b, travels)?;
        (gemm.extents().iter())
            .try_for_each(|(name, used)| self.check_range_outside(name, used, travels))
    }

    fn check_range_outside(
        &self,
        name: &str,
        used: &Range<Address>,
        travels: &BufferShape,
    ) -> Result<()> {
        let buffers = self.buffers;
        let buffer = buffers.matrix(travels).addresses();
        // An engine that grows shows its caller no buffer, and `travels` need not fit its first.
        let buffer = buffer.start..buffer.end.min(buffer.start + buffers.capacity.bytes);
        ensure!(
            !overlap(used, &buffer) && !overlap(used, &buffers.room_for_scales()),
            "{name} lies in the communication buffer"
        );
        Ok(())
    }
}

pub(super) fn check_element_size(name: &str, of: &RawTensor, buffer: &BufferShape) -> Result<()> {
    ensure!(
        of.dtype.size() == buffer.dtype.size(),
        "{name} is {of} and the buffer is {buffer}; their elements differ in size"
    );
    Ok(())
}
