//! A product in the terms of `matmul.h`, the header's own rules for it, and its request.

use te_overlap::comm_gemm::Pattern;
use te_overlap::engine::{GatherGemm, GemmSum, Label, Request, Work};
use te_overlap::{DType, Operands, Result, Tensor};
use te_overlap_device::ensure;
use te_overlap_gemm::{Names, overlap};
use te_overlap_plan::TailBasis;

/// What cuBLASLt's FP8 kernels need of widths and addresses.
const FP8_MULTIPLE: usize = 16;

/// The header has `d = a x b`, where TE has `D = B x A`.
const NAMES: Names = Names {
    a: "b",
    b: "a",
    d: "d",
    gathered: "gathered",
    scale_inv: "scale",
};

/// `d = a x b`, on this rank's own matrices. They have the rows and columns of the product.
pub struct Matmul<'a> {
    pub pattern: Pattern,
    pub a: Tensor<'a>,
    pub b: Tensor<'a>,
    /// All other matrices are row-major.
    pub b_is_column_major: bool,
    pub d: Tensor<'a>,
    /// Where an all-gather leaves all ranks' `a`.
    pub gathered: Option<Tensor<'a>>,
    /// One row, which this rank adds to each row of its product.
    pub bias: Option<Tensor<'a>>,
    /// What else the ranks must agree on, for a caller whose rows stand for more dimensions.
    pub note: &'a str,
}

impl<'a> Matmul<'a> {
    /// The engine checks the shapes, and all else that any GEMM needs.
    pub fn request(&self) -> Result<Request<'a>> {
        self.check_types()?;
        self.check_memory()?;
        let weight = match self.b_is_column_major {
            true => self.b.reshape(self.b.cols, self.b.rows)?,
            false => self.b,
        };
        let mut operands = Operands::new(weight, self.a, self.d);
        (operands.transa, operands.bias) = (self.b_is_column_major, self.bias);
        let work = match self.pattern {
            Pattern::AllGather => Work::GatherGemm(GatherGemm {
                operands,
                is_in_buffer: false,
                gathered: self.gathered,
            }),
            pattern => Work::GemmSum(GemmSum {
                operands,
                output: None,
                is_all_reduce: pattern == Pattern::AllReduce,
                adds_bias: true,
                tail_basis: TailBasis::AssumeLinkBound,
            }),
        };
        let (names, label) = (&NAMES, Label::Text(self.note));
        Ok(Request { work, names, label })
    }

    /// The rules are cuBLASLt's, which would give its verdict only after work has been queued.
    fn check_types(&self) -> Result<()> {
        let (a, b, d) = (*self.a, *self.b, *self.d);
        if let Some(gathered) = self.gathered.as_deref() {
            ensure!(
                gathered.dtype == a.dtype,
                "gathered is {gathered}, and must be {} like a",
                a.dtype
            );
        }
        if !(a.dtype.is_fp8() && b.dtype.is_fp8()) {
            // Also on a rank whose b is empty, so that all ranks refuse alike.
            ensure!(
                a.dtype == b.dtype,
                "a is {a} and b is {b}; they must have one type, or both be FP8"
            );
            ensure!(
                [a.dtype, DType::F32].contains(&d.dtype),
                "d is {d}, and must be fp32 or have the type of a, which is {}",
                a.dtype
            );
            return Ok(());
        }
        ensure!(
            !d.dtype.is_fp8(),
            "d is {d}, and must be bf16, fp16 or fp32"
        );
        ensure!(
            [a.dtype, b.dtype] != [DType::E5M2; 2],
            "a and b are both {}, and at most one may be",
            a.dtype
        );
        ensure!(
            self.b_is_column_major,
            "b is FP8, and so must be column-major"
        );
        ensure!(
            (b.rows | b.cols).is_multiple_of(FP8_MULTIPLE),
            "b is {b}, and in FP8 both sizes must be multiples of {FP8_MULTIPLE}"
        );
        Ok(())
    }

    fn check_memory(&self) -> Result<()> {
        let inputs = [("a", *self.a), ("b", *self.b)];
        let outputs = [("d", *self.d)]
            .into_iter()
            .chain(self.gathered.map(|gathered| ("gathered", *gathered)));
        let all = || inputs.into_iter().chain(outputs.clone());
        for (index, (name, matrix)) in all().enumerate() {
            // A rank with no rows needs no memory, but its scale is still compared with its peers'.
            let is_input = index < inputs.len();
            match (is_input && matrix.dtype.is_fp8(), matrix.rowwise.scale_inv) {
                (true, scale) => ensure!(
                    scale != 0 && scale.is_multiple_of(size_of::<f32>()),
                    "{name} is {matrix}, and needs the address of its scale"
                ),
                (false, scale) => ensure!(scale == 0, "{name} has a scale, and is no FP8 input"),
            }
            let needs_alignment = self.a.dtype.is_fp8() && matrix.count() > 0;
            ensure!(
                !needs_alignment || matrix.rowwise.data.is_multiple_of(FP8_MULTIPLE),
                "the address of {name} must be a multiple of {FP8_MULTIPLE}"
            );
        }
        // Pieces of the product are written while others are still to be read.
        for (output, written) in outputs
            .clone()
            .map(|(name, matrix)| (name, matrix.addresses()))
        {
            for (name, matrix) in all().filter(|(name, _)| *name != output) {
                let used = [matrix.addresses(), matrix.scales_extent(matrix.rowwise)];
                let overlaps = used.iter().any(|used| overlap(used, &written));
                ensure!(!overlaps, "{output} overlaps {name} in memory");
            }
        }
        Ok(())
    }
}
