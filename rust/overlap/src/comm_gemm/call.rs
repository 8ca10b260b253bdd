//! A distributed GEMM, and the checks that all back ends share.

use std::fmt;

use te_overlap_device::{DeviceId, ensure};
use te_overlap_plan::{Operation, Slots};

use crate::gemm::{check_input, check_plain};
use crate::{Operands, RawTensor, Result, Shape, Tensor};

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
    /// Where an all-gather leaves all of B, on the project's own back ends.
    pub(super) gathered: Option<Tensor<'a>>,
    /// There if this rank knows only its own part of the weight, and `shape` takes the others' to be
    /// alike. The ranks must then agree on this text instead of on `shape`.
    pub(super) note: Option<&'a str>,
}

/// A rank and the size of its group.
#[derive(Clone, Copy, PartialEq, Eq)]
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

impl Pattern {
    pub(super) fn operation(self) -> Operation {
        match self {
            Self::AllGather => Operation::GatherGemm,
            Self::ReduceScatter => Operation::GemmScatter,
            Self::AllReduce => Operation::GemmAllReduce,
        }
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
            gathered: None,
            note: None,
        }
    }

    /// Whether nothing would travel. All ranks then have an empty D, and the call does nothing.
    #[doc(hidden)]
    pub fn is_empty(&self) -> bool {
        self.shape.n == 0 || (self.shape.m == 0 && self.pattern != Pattern::AllGather)
    }

    /// After this, no product of two sizes and an element's overflows.
    pub(super) fn check_sizes(&self) -> Result<()> {
        const LARGEST: usize = 1 << 30;
        let Shape { m, n, k } = self.shape;
        ensure!(
            m.max(n).max(k) <= LARGEST,
            "{self}: no size may be over {LARGEST}"
        );
        let gathers_no_width = k == 0 && self.pattern == Pattern::AllGather;
        ensure!(
            !gathers_no_width || n == 0,
            "{self}: the rows to gather are empty"
        );
        Ok(())
    }

    /// Checks this rank's parts against the global sizes. Empty parts get their proper shapes.
    pub(super) fn local(&self, place: Place, device: DeviceId) -> Result<Operands<'a>> {
        self.operands.check_device(device)?;
        let (Shape { m, n, k }, given) = (self.shape, self.operands);
        let share = |size| place.share(size);
        let (a, b, d) = match self.pattern {
            Pattern::AllGather => ((share(m), k), (share(n), k), (n, share(m))),
            Pattern::ReduceScatter => ((m, share(k)), (n, share(k)), (share(n), m)),
            Pattern::AllReduce => ((m, share(k)), (n, share(k)), (n, m)),
        };
        let part = |name: &str, tensor: Tensor<'a>, (rows, cols): (usize, usize)| {
            ensure!(
                (tensor.rows, tensor.cols) == (rows, cols)
                    || (tensor.count(), rows * cols) == (0, 0),
                "{name} is {}, and must be [{rows}, {cols}] on rank {} of {} in {self}, transa={}, \
                 transb={}",
                *tensor,
                place.rank,
                place.ranks,
                given.transa,
                given.transb
            );
            tensor.format().check_cuttable(name)?;
            Ok(tensor.with(RawTensor {
                rows,
                cols,
                ..*tensor
            }))
        };
        let turned = |(rows, cols), turn| if turn { (cols, rows) } else { (rows, cols) };
        let local = Operands {
            a: part("A", given.a, turned(a, !given.transa))?,
            b: part("B", given.b, turned(b, given.transb))?,
            d: part("D", given.d, d)?,
            gelu: given
                .gelu
                .map(|it| part("pre_gelu_out", it, d))
                .transpose()?,
            ..given
        };
        check_input("A", &local.a, local.transa)?;
        check_input("B", &local.b, !local.transb)?;
        check_plain("D", &local.d, d)?;
        if let Some(gelu) = &local.gelu {
            check_plain("pre_gelu_out", gelu, d)?;
        }
        if let Some(bias) = local.bias.filter(|_| !local.grad) {
            let length = d.1;
            ensure!(
                bias.count() == length,
                "bias is {}, and must have {length} elements",
                *bias
            );
            check_plain("bias", &bias, (bias.rows, bias.cols))?;
        }
        Ok(local)
    }
}
