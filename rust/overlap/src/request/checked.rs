//! A call that has passed its checks. Only the checks can make or change one.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;
use te_overlap_device::{Address, DType};
use te_overlap_plan::Problem;

use super::chunks::Chunks;
use crate::capacity::Buffers;
use crate::format::{BlockScales, Format, Scaling};
use crate::gemm::{Operands, Reading, Shape};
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

/// What decides, besides the sizes, which kernel a library's GEMM takes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct GemmKind {
    formats: [(DType, Scaling); 3],
    options: [bool; 6],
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
    buffers: Buffers<'a>,
    /// No call has more of either today, so none allocates.
    results: SmallVec<[Range<Address>; 6]>,
    /// How a GEMM reads the gathered bytes: whether across memory, and with which block scales.
    reading: (bool, Option<BlockScales>),
    label: Label<'a>,
}

/// What a caller adds to the facts that all ranks must agree on.
#[derive(Clone, Copy)]
pub(crate) enum Label<'a> {
    None,
    /// The global sizes of a GEMM.
    Sizes(Shape),
    /// Such as the shape that the rows had before they were flattened.
    Text(&'a str),
    /// The call is the ranks' meeting before they allocate for the call that this describes.
    Growth(&'a str),
}

impl<'a> CheckedCall<'a> {
    /// A call on `buffer` alone, for the checks to fill in.
    pub(super) fn new(problem: Problem, buffer: &RawTensor, buffers: Buffers<'a>) -> Self {
        Self {
            problem,
            operands: None,
            activation: None,
            dtype: buffer.dtype,
            sum_type: buffer.dtype,
            sum_row_bytes: buffer.row_bytes(),
            memory: CallMemory::default(),
            results: SmallVec::new(),
            buffers,
            reading: (false, None),
            label: Label::None,
        }
    }

    /// The same call, which now pairs only with calls that have this `label`.
    pub fn labelled(self, label: Label<'a>) -> Self {
        Self { label, ..self }
    }

    /// Declares how a GEMM reads the gathered bytes, and with which scale.
    pub(super) fn gather_as(&mut self, format: Format, reading: &Reading) {
        self.reading = (!reading.k_inner, format.block_scales());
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

    /// All that every rank's call must have in common, or they would misread each other's bytes.
    /// `Display` puts the same in words.
    pub fn terms(&self) -> SmallVec<[usize; 16]> {
        let (problem, (is_transposed, block_scales)) = (&self.problem, self.reading);
        let mut terms = SmallVec::from_slice(&[
            problem.operation as usize,
            problem.rows,
            problem.row_bytes,
            self.dtype as usize,
            problem.scaled.into(),
            problem.scale_bytes,
            is_transposed.into(),
            block_scales.map_or(0, |layout| 1 + layout as usize),
        ]);
        match self.label {
            Label::None => {}
            Label::Sizes(Shape { m, n, k }) => terms.extend([m, n, k]),
            Label::Text(text) | Label::Growth(text) => {
                terms.extend(text.as_bytes().chunks(3).map(|letters| {
                    (letters.iter()).fold(0, |term, &letter| term << 8 | usize::from(letter))
                }))
            }
        }
        terms
    }

    pub fn gemm_kind(&self) -> Option<GemmKind> {
        let all = &self.operands.as_ref()?.all;
        let (bias, gelu) = (all.bias.is_some(), all.gelu.is_some());
        Some(GemmKind {
            formats: [all.a, all.b, all.d].map(|tensor| (tensor.dtype, tensor.scaling)),
            options: [all.transa, all.transb, all.grad, all.accumulate, bias, gelu],
        })
    }

    pub fn buffers(&self) -> &Buffers<'a> {
        &self.buffers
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

impl fmt::Display for CheckedCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Label::Growth(call) = self.label {
            return write!(f, "{call}, which needs more memory");
        }
        let (problem, dtype, (is_transposed, block_scales)) =
            (&self.problem, self.dtype, self.reading);
        let (operation, cols) = (problem.operation, problem.row_bytes / dtype.size());
        write!(f, "{operation} of [{}, {cols}] {dtype}", problem.rows)?;
        if is_transposed {
            write!(f, ", transposed")?;
        }
        if let Some(layout) = block_scales {
            write!(f, ", in {layout}")?;
        }
        match (problem.scale_bytes, problem.scaled) {
            (0, false) => {}
            (0, true) => write!(f, ", with a scale")?,
            (bytes, _) => write!(f, ", with {bytes} bytes of scales")?,
        }
        self.label.fmt(f)
    }
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None | Self::Text("") => Ok(()),
            Self::Sizes(Shape { m, n, k }) => write!(f, " (m={m}, n={n}, k={k})"),
            Self::Text(text) | Self::Growth(text) => write!(f, " ({text})"),
        }
    }
}

/// Empty for the address 0, which means "none".
pub(super) fn scalar_extent(address: Address) -> Range<Address> {
    match address {
        0 => 0..0,
        _ => address..address + size_of::<f32>(),
    }
}
