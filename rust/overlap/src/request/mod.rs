//! The request that every interface makes of the [engine](crate::engine), and its check.
//!
//! A request has this rank's own tensors and sizes. The check runs once. Only when it has passed does
//! it take the call's memory, and turn the request into a [`Call`]: the planner's problem, and the addresses for its plan.

mod bulk;
mod call;
mod context;
mod fusable;
mod gather;
mod pieces;
mod sum;

use std::fmt;

use te_overlap_fused::Swiglu;
use te_overlap_gemm::{Names, Operands, Shape, Tensor};
use te_overlap_plan::TailBasis;

pub(crate) use call::{Call, GemmKind};
pub use context::MAX_SIZE;
pub(crate) use context::{Context, PrivateBytes, check_sizes};
pub(crate) use pieces::{Piece, Pieces};

/// One rank's part in one call.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// What to do.
    pub work: Work<'a>,
    /// What errors call the tensors.
    pub names: &'static Names,
    /// What else the ranks must agree on.
    pub label: Label<'a>,
}

/// A collective, and the GEMM that goes with it.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    /// All-gather, then GEMM.
    GatherGemm(GatherGemm<'a>),
    /// GEMM, then reduce-scatter or all-reduce.
    GemmSum(GemmSum<'a>),
    /// All-gather the buffer, beside a GEMM that does not depend on it.
    AllGather(Option<Operands<'a>>),
    /// Reduce-scatter the buffer, beside a GEMM that does not depend on it.
    ReduceScatter(Option<Operands<'a>>, Option<Fp8Sum<'a>>),
}

/// An all-gather that feeds a GEMM.
#[derive(Clone, Copy)]
pub struct GatherGemm<'a> {
    /// D has the rows of all ranks.
    pub operands: Operands<'a>,
    /// Whether this rank's rows are in its slot of the buffer, and B only describes them. Otherwise
    /// B holds them.
    pub is_in_buffer: bool,
    /// Whether the ranks have worked out B's one FP8 scale together, so that it need not be compared.
    pub has_common_scale: bool,
    /// Gets the rows of all ranks, and their scales too if it has one for each row.
    pub gathered: Option<Tensor<'a>>,
    /// Follows the GEMM, and has D as its product.
    pub swiglu: Option<Swiglu>,
}

/// A GEMM whose products are summed over the ranks.
#[derive(Clone, Copy)]
pub struct GemmSum<'a> {
    /// This rank's product.
    pub operands: Operands<'a>,
    /// Gets the sum, while D only gives the product's type and scale. Without it D gets the sum, and
    /// `accumulate` and GELU apply to the sum.
    pub output: Option<Tensor<'a>>,
    /// Whether each rank gets the whole sum, and not only its slot.
    pub is_all_reduce: bool,
    /// Whether this rank's product gets the bias. The bias is checked either way.
    pub adds_bias: bool,
    /// What the ranks know of each other's GEMMs. With [`TailBasis::OwnGemm`], the first rank to make
    /// such a call decides for all.
    pub tail_basis: TailBasis,
}

/// The operands of a bulk reduce-scatter in FP8, which cannot leave its sum in the buffer.
#[derive(Clone, Copy)]
pub struct Fp8Sum<'a> {
    /// The buffer, with its FP8 type and this rank's scale.
    pub parts: Tensor<'a>,
    /// Gets this rank's rows of the sum.
    pub output: Tensor<'a>,
}

/// Facts that the ranks must agree on, and that their tensors do not show.
#[derive(Clone, Copy)]
pub enum Label<'a> {
    /// The global sizes of a GEMM.
    Sizes(Shape),
    /// Any text, such as the shape that the rows had before they were flattened.
    Text(&'a str),
    /// The call is the ranks' meeting before they allocate for the call that the text describes.
    Growth(&'a str),
}

impl<'a> Work<'a> {
    /// A request in TE's names.
    pub(crate) fn labelled(self, label: Label<'a>) -> Request<'a> {
        let (work, names) = (self, &Names::TE);
        Request { work, names, label }
    }
}

impl Label<'_> {
    pub(crate) const NONE: Self = Self::Text("");
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Text("") => Ok(()),
            Self::Sizes(Shape { m, n, k }) => write!(f, " (m={m}, n={n}, k={k})"),
            Self::Text(text) | Self::Growth(text) => write!(f, " ({text})"),
        }
    }
}
