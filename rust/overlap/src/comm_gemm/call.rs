//! A distributed GEMM in global sizes, and the request that it makes of the engine.

use std::fmt;

use te_overlap_device::ensure;
use te_overlap_gemm::swapped_if;
use te_overlap_plan::{Slots, TailBasis};

use crate::engine::{GatherGemm, GemmSum, Label, Request, Work};
use crate::request::check_sizes;
use crate::{Operands, Result, Shape, Tensor};

/// How the matrices are spread. `m'`, `n'` and `k'` are this rank's [shares](super::Context::share).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// A is `m'` x `k`, B is `n'` x `k`, and D is `[n, m']`.
    AllGather,
    /// A is `m` x `k'`, B is `n` x `k'`, and D is `[n', m]`.
    ReduceScatter,
    /// A is `m` x `k'`, B is `n` x `k'`, and D is `[n, m]`.
    AllReduce,
}

/// A GEMM on global matrices. Bias, `accumulate` and GELU apply once, to the global product.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// How the matrices are spread.
    pub pattern: Pattern,
    /// The global sizes.
    pub shape: Shape,
    /// This rank's parts.
    pub operands: Operands<'a>,
    /// A hint for cuBLASMp: a `cublasMpMatmulAlgoType_t`.
    pub algorithm: i32,
    /// A hint for cuBLASMp: the SMs for communication, or 0.
    pub comm_sms: i32,
}

/// A rank and the size of its group.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rank: usize,
    pub ranks: usize,
}

impl Place {
    /// How the ranks share out a dimension of `size`.
    pub fn shares(self, size: usize) -> Slots {
        Slots::new(size, self.ranks)
    }

    /// How much of that this rank gets.
    pub fn share(self, size: usize) -> usize {
        self.shares(size).of(self.rank).len()
    }
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Shape { m, n, k } = self.shape;
        let name = match self.pattern {
            Pattern::AllGather => "all-gather + GEMM",
            Pattern::ReduceScatter => "GEMM + reduce-scatter",
            Pattern::AllReduce => "GEMM + all-reduce",
        };
        write!(f, "{name} with m={m}, n={n}, k={k}")
    }
}

impl<'a> Call<'a> {
    /// A call with no hints.
    pub fn new(pattern: Pattern, shape: Shape, operands: Operands<'a>) -> Self {
        Self {
            pattern,
            shape,
            operands,
            algorithm: 0,
            comm_sms: 0,
        }
    }

    /// Whether nothing would travel. All ranks then have an empty D, and the call does nothing.
    pub fn is_empty(&self) -> bool {
        self.shape.n == 0 || (self.shape.m == 0 && self.pattern != Pattern::AllGather)
    }

    /// Checks this rank's parts against the global sizes. Empty parts get their proper shapes.
    pub(super) fn local(&self, place: Place) -> Result<Operands<'a>> {
        check_sizes(self.shape)?;
        let (Shape { m, n, k }, given) = (self.shape, self.operands);
        let share = |size| place.share(size);
        let (a, b, d) = match self.pattern {
            Pattern::AllGather => ((share(m), k), (share(n), k), (n, share(m))),
            Pattern::ReduceScatter => ((m, share(k)), (n, share(k)), (share(n), m)),
            Pattern::AllReduce => ((m, share(k)), (n, share(k)), (n, m)),
        };
        let Place { rank, ranks } = place;
        let Operands { transa, transb, .. } = given;
        let part = |name: &str, tensor: Tensor<'a>, (rows, cols): (usize, usize)| {
            let is_rightly_empty = tensor.count() == 0 && rows * cols == 0;
            ensure!(
                (tensor.rows, tensor.cols) == (rows, cols) || is_rightly_empty,
                "{name} is {}, and must be [{rows}, {cols}] on rank {rank} of {ranks} in {self}, \
                 transa={transa}, transb={transb}",
                *tensor
            );
            tensor.reshape(rows, cols)
        };
        let mut local = given;
        local.a = part("A", given.a, swapped_if(!transa, a))?;
        local.b = part("B", given.b, swapped_if(transb, b))?;
        local.d = part("D", given.d, d)?;
        local.gelu = (given.gelu.map(|gelu| part("pre_gelu_out", gelu, d))).transpose()?;
        Ok(local)
    }

    /// The call in this rank's own sizes. What depends on a peer's part is refused here, on all ranks.
    pub(super) fn request(&self, place: Place) -> Result<Request<'a>> {
        let (operands, ranks) = (self.local(place)?, place.ranks);
        let has_empty_part = |size| place.shares(size).any_is_empty();
        let work = if self.pattern == Pattern::AllGather {
            // An empty part does not show whether the others are stored as their transposes.
            ensure!(
                !(operands.b.dtype.is_fp8() && operands.transb && has_empty_part(self.shape.n)),
                "{self}: an FP8 B with transb needs a part on each of the {ranks} ranks"
            );
            ensure!(
                !(operands.has_bias_gradient() && has_empty_part(self.shape.m)),
                "{self}: a bias gradient needs a part of A on each of the {ranks} ranks"
            );
            Work::GatherGemm(GatherGemm {
                operands,
                is_in_buffer: false,
                has_common_scale: false,
                swiglu: None,
                gathered: None,
            })
        } else {
            ensure!(
                !operands.d.dtype.is_fp8(),
                "D is {}; only the cuBLASMp back end gives a sum over ranks in FP8",
                *operands.d
            );
            ensure!(
                !operands.has_bias_gradient(),
                "only the cuBLASMp back end gives a bias gradient with a sum over ranks"
            );
            let full_share = place.shares(self.shape.k).block();
            Work::GemmSum(GemmSum {
                operands,
                output: None,
                is_all_reduce: self.pattern == Pattern::AllReduce,
                adds_bias: place.rank == 0,
                tail_basis: TailBasis::KBytes(full_share * operands.b.dtype.size()),
            })
        };
        Ok(work.labelled(Label::Sizes(self.shape)))
    }
}
