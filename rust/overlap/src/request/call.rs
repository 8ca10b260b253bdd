//! A request that has passed its check.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;
use te_overlap_device::{Address, DType};
use te_overlap_fused::Swiglu;
use te_overlap_gemm::{Accumulation, BlockScales, RawOperands, RawTensor, Scaling, Shape};
use te_overlap_plan::{Problem, Scales};

use super::{Label, Pieces};
use crate::capacity::Buffers;

/// The addresses of the plan's spaces that are not the engine's own. A space that no step touches,
/// or only GEMMs through their operands, is empty.
#[derive(Default)]
pub(crate) struct CallMemory {
    pub input: Range<Address>,
    pub output: Range<Address>,
    pub copy: Range<Address>,
    pub addend: Range<Address>,
    pub scale: Range<Address>,
    pub scales_copy: Range<Address>,
}

/// What decides, besides the sizes, which kernel a library's GEMM takes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct GemmKind {
    formats: [(DType, Scaling); 3],
    options: [bool; 6],
    accumulation: Option<Accumulation>,
}

/// A problem, and the memory and operands for its plan.
pub(crate) struct Call<'a> {
    pub problem: Problem,
    /// The capture that the caller's stream is part of.
    pub capture: Option<u64>,
    /// The operands of the plan's GEMMs.
    pub gemm: Option<Pieces>,
    /// The GEMM that applies GELU to the sum.
    pub activation: Option<RawOperands>,
    /// What follows the GEMM of an all-gather.
    pub swiglu: Option<Swiglu>,
    /// The type of what travels.
    pub dtype: DType,
    /// The type of the sum over ranks.
    pub sum_type: DType,
    pub buffers: Buffers,
    pub memory: CallMemory,
    /// All that depends on a peer, and so must not look valid after a failure.
    pub results: SmallVec<[Range<Address>; 6]>,
    /// How a GEMM reads the gathered bytes: whether as their transpose, and with which block scales.
    pub(super) reading: (bool, Option<BlockScales>),
    pub label: Label<'a>,
    /// Whether the check in flight makes it again.
    pub is_checked: bool,
}

impl Call<'_> {
    /// Makes `output` the place for the sum over ranks, and so a result.
    pub(super) fn sum_into(&mut self, output: &RawTensor) {
        (self.sum_type, self.memory.output) = (output.dtype, output.addresses());
        self.results.push(output.addresses());
    }

    /// Whether it is the ranks' meeting before they allocate for another call.
    pub fn is_for_growth(&self) -> bool {
        matches!(self.label, Label::Growth(_))
    }

    /// Bytes in a row of the sum over ranks.
    pub fn sum_row_bytes(&self) -> usize {
        self.problem.row_bytes / self.dtype.size() * self.sum_type.size()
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
            match problem.scales {
                Scales::None => 0,
                Scales::PerRank | Scales::Equal => 1,
                Scales::Blocks(bytes) => 1 + bytes,
            },
            usize::from(is_transposed) + 2 * usize::from(self.is_checked),
            block_scales.map_or(0, |layout| 1 + layout as usize),
        ]);
        match self.label {
            Label::Sizes(Shape { m, n, k }) => terms.extend([m, n, k]),
            Label::Text(text) | Label::Growth(text) => {
                terms.extend(text.as_bytes().chunks(3).map(|letters| {
                    (letters.iter()).fold(0, |term, &letter| term << 8 | usize::from(letter))
                }))
            }
        }
        terms
    }

    pub fn gemm_kind(&self, accumulation: Option<Accumulation>) -> Option<GemmKind> {
        let all = &self.gemm.as_ref()?.all;
        let (bias, gelu) = (all.bias.is_some(), all.gelu.is_some());
        Some(GemmKind {
            formats: [all.a, all.b, all.d].map(|tensor| (tensor.dtype, tensor.scaling)),
            options: [all.transa, all.transb, all.grad, all.accumulate, bias, gelu],
            accumulation,
        })
    }
}

impl fmt::Display for Call<'_> {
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
        match problem.scales {
            Scales::None => {}
            Scales::PerRank | Scales::Equal => write!(f, ", with a scale")?,
            Scales::Blocks(bytes) => write!(f, ", with {bytes} bytes of scales")?,
        }
        if self.is_checked {
            write!(f, ", checked")?;
        }
        self.label.fmt(f)
    }
}
