//! A call that has passed its checks. Only the checks can make or change one.

use std::ops::Range;

use smallvec::SmallVec;
use te_overlap_device::{Address, DType};
use te_overlap_plan::Problem;

use super::chunks::Chunks;
use crate::format::Format;
use crate::gemm::{Operands, Reading};
use crate::tensor::RawTensor;

/// The addresses of the plan's spaces that are not the object's own. A space that no step touches,
/// or only GEMMs through their operands, is empty.
#[derive(Default)]
pub(crate) struct CallMemory {
    pub input: Range<Address>,
    pub output: Range<Address>,
    pub copy: Range<Address>,
    pub addend: Range<Address>,
    pub scale: Range<Address>,
}

/// A problem, and the memory and operands for its plan.
pub(crate) struct CheckedCall<'a> {
    pub(super) problem: Problem,
    pub(super) operands: Option<Chunks<'a>>,
    pub(super) activation: Option<&'a Operands<'a>>,
    pub(super) dtype: DType,
    pub(super) sum_type: DType,
    pub(super) sum_row_bytes: usize,
    pub(super) memory: CallMemory,
    /// No call has more of either today, so none allocates.
    results: SmallVec<[Range<Address>; 6]>,
    terms: SmallVec<[usize; 8]>,
}

impl<'a> CheckedCall<'a> {
    /// A call on `buffer` alone, for the checks to fill in.
    pub(super) fn new(problem: Problem, buffer: &RawTensor) -> Self {
        Self {
            problem,
            operands: None,
            activation: None,
            dtype: buffer.dtype,
            sum_type: buffer.dtype,
            sum_row_bytes: buffer.row_bytes(),
            memory: CallMemory::default(),
            results: SmallVec::new(),
            terms: SmallVec::new(),
        }
    }

    /// Declares facts in which ranks must not differ, or they would misread each other's bytes.
    pub(super) fn agree_on(&mut self, terms: &[usize]) {
        self.terms.extend_from_slice(terms);
    }

    /// Declares how a GEMM reads the gathered bytes, and with which scale.
    pub(super) fn gather_as(&mut self, format: Format, reading: &Reading) {
        let scales = format
            .block_scales()
            .map_or(0, |layout| 1 + layout as usize);
        self.agree_on(&[reading.k_inner.into(), scales]);
        if format.dtype.is_fp8() && format.has_one_scale() {
            self.scale_parts(reading.usage.scale_inv);
        }
    }

    /// Declares a tensor that depends on a peer.
    pub(super) fn add_result(&mut self, tensor: &RawTensor) {
        self.results.push(tensor.extent(tensor.rowwise));
    }

    /// Declares an `f32` that depends on a peer.
    pub(super) fn add_scalar_result(&mut self, address: Address) {
        self.results.push(scalar_extent(address));
    }

    /// Makes `output` the place for the sum over ranks, and so a result.
    pub(super) fn sum_into(&mut self, output: &RawTensor) {
        (self.sum_type, self.sum_row_bytes) = (output.dtype, output.row_bytes());
        self.memory.output = output.extent(output.rowwise);
        self.add_result(output);
    }

    /// Gives what this rank sends the `f32` at `scale`.
    pub(super) fn scale_parts(&mut self, scale: Address) {
        (self.problem.scaled, self.memory.scale) = (true, scalar_extent(scale));
    }

    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// All that every rank's call must have in common, besides the operation.
    pub fn terms(&self) -> SmallVec<[usize; 16]> {
        let problem = &self.problem;
        let what_travels = [
            problem.rows,
            problem.row_bytes,
            self.dtype as usize,
            problem.scaled.into(),
            problem.scale_bytes,
        ];
        what_travels.iter().chain(&self.terms).copied().collect()
    }

    /// Those of the plan's GEMMs.
    pub fn operands(&self) -> Option<&Chunks<'a>> {
        self.operands.as_ref()
    }

    /// The GEMM that applies GELU to the sum.
    pub fn activation(&self) -> Option<&Operands<'a>> {
        self.activation
    }

    /// The type of what travels.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The type of the sum over ranks.
    pub fn sum_type(&self) -> DType {
        self.sum_type
    }

    pub fn sum_row_bytes(&self) -> usize {
        self.sum_row_bytes
    }

    pub fn memory(&self) -> &CallMemory {
        &self.memory
    }

    /// All that depends on a peer, and so must not look valid after a failure.
    pub fn results(&self) -> &[Range<Address>] {
        &self.results
    }
}

/// Empty for the address 0, which means "none".
pub(super) fn scalar_extent(address: Address) -> Range<Address> {
    match address {
        0 => 0..0,
        _ => address..address + size_of::<f32>(),
    }
}
