//! A product in the terms of `matmul.h`, the header's own rules for it, and its request.

use std::ffi::{c_int, c_uint};

use te_overlap::comm_gemm::Pattern;
use te_overlap::engine::{GatherGemm, GemmSum, Label, Request, Work};
use te_overlap::{DType, Error, Operands, RawTensor, Result, Scaling};
use te_overlap_device::ensure;
use te_overlap_gemm::{Accumulation, Names, Usage, overlap};
use te_overlap_plan::TailBasis;

use crate::matrix::Role;
use crate::{CMatrix, required};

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

/// This rank's `a`, `b`, `d`, `gathered` and `bias`. An all-gather leaves all ranks' `a` in `gathered`.
pub type Matrices<'a> = [Option<&'a CMatrix>; 5];

/// What to do with the matrices.
#[derive(Clone, Copy)]
pub struct Product {
    pub pattern: Pattern,
    pub has_row_scales: bool,
    pub accumulation: Accumulation,
    /// Whether this rank's part of a sum gets the bias.
    pub adds_bias: bool,
}

impl Product {
    /// From an `NVTEOverlapCollective` and `NVTEOverlapFlags`.
    pub fn numbered(collective: c_int, flags: c_uint) -> Result<Self> {
        const ROW_SCALES: c_uint = 1;
        const FAST_ACCUMULATION: c_uint = 2;
        let pattern = match collective {
            1 => Pattern::AllGather,
            2 => Pattern::ReduceScatter,
            3 => Pattern::AllReduce,
            _ => {
                return Err(Error::Invalid(format!(
                    "there is no collective number {collective}"
                )));
            }
        };
        let unknown = flags & !(ROW_SCALES | FAST_ACCUMULATION);
        ensure!(unknown == 0, "flags has the unknown bits {unknown:#x}");
        Ok(Self {
            has_row_scales: flags & ROW_SCALES != 0,
            accumulation: match flags & FAST_ACCUMULATION {
                0 => Accumulation::Split,
                _ => Accumulation::Fast,
            },
            ..Self::plain(pattern)
        })
    }

    pub fn plain(pattern: Pattern) -> Self {
        Self {
            pattern,
            has_row_scales: false,
            accumulation: Accumulation::Split,
            adds_bias: true,
        }
    }
}

/// `d = a x b`. The `note` is what else the ranks must agree on, for a caller whose rows stand for more
/// dimensions. The engine checks the shapes, and all else that any GEMM needs.
///
/// # Safety
/// The matrices' memory must be valid until the work has run.
pub unsafe fn request<'a>(
    product: Product,
    [a, b, d, gathered, bias]: Matrices,
    note: &'a str,
) -> Result<Request<'a>> {
    // SAFETY: the caller vouches for the memory.
    let read = |role: Role, matrix: Option<&CMatrix>| unsafe {
        required(role.name(), matrix)?.read(role, product.has_row_scales)
    };
    let b_is_column_major = b.is_some_and(CMatrix::is_column_major);
    let (a, b, d) = (read(Role::A, a)?, read(Role::B, b)?, read(Role::D, d)?);
    let gathered = gathered
        .map(|_| read(Role::Gathered, gathered))
        .transpose()?;
    let bias = bias.map(|_| read(Role::Bias, bias)).transpose()?;
    check_types([*a, *b, *d], gathered.as_deref(), b_is_column_major)?;
    check_options(product, [*a, *d], gathered.is_some(), bias.as_deref())?;
    check_memory([*a, *b, *d], [gathered, bias].map(|it| it.map(|it| *it)))?;

    let weight = match b_is_column_major {
        true => b.reshape(b.cols, b.rows)?,
        false => b,
    };
    let mut operands = Operands::new(weight, a, d);
    (operands.transa, operands.bias) = (b_is_column_major, bias);
    let work = match product.pattern {
        Pattern::AllGather => Work::GatherGemm(GatherGemm {
            operands,
            is_in_buffer: false,
            has_common_scale: false,
            swiglu: None,
            gathered,
        }),
        pattern => Work::GemmSum(GemmSum {
            operands,
            output: None,
            is_all_reduce: pattern == Pattern::AllReduce,
            adds_bias: product.adds_bias,
            tail_basis: TailBasis::AssumeLinkBound,
        }),
    };
    let (names, label) = (&NAMES, Label::Text(note));
    Ok(Request { work, names, label })
}

/// The rules are cuBLASLt's, which would give its verdict only after work has been queued.
fn check_types(
    [a, b, d]: [RawTensor; 3],
    gathered: Option<&RawTensor>,
    b_is_column_major: bool,
) -> Result<()> {
    if let Some(gathered) = gathered {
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
    ensure!(b_is_column_major, "b is FP8, and so must be column-major");
    ensure!(
        (b.rows | b.cols).is_multiple_of(FP8_MULTIPLE),
        "b is {b}, and in FP8 both sizes must be multiples of {FP8_MULTIPLE}"
    );
    Ok(())
}

fn check_options(
    product: Product,
    [a, d]: [RawTensor; 2],
    has_gathered: bool,
    bias: Option<&RawTensor>,
) -> Result<()> {
    ensure!(
        !has_gathered || product.pattern == Pattern::AllGather,
        "gathered must be null in a sum"
    );
    let has_flags = product.has_row_scales || product.accumulation == Accumulation::Fast;
    ensure!(
        a.dtype.is_fp8() || !has_flags,
        "a is {a}, and row scales and fast accumulation need FP8"
    );
    if let Some(bias) = bias {
        ensure!(
            (bias.rows, bias.cols, bias.dtype) == (1, d.cols, d.dtype),
            "bias is {bias}, and must be [1, {}] {} like a row of d",
            d.cols,
            d.dtype
        );
        ensure!(
            !a.dtype.is_fp8() || d.dtype != DType::F32,
            "d is {d}, and with FP8 inputs only one of 16 bits can have a bias"
        );
    }
    Ok(())
}

fn check_memory([a, b, d]: [RawTensor; 3], [gathered, bias]: [Option<RawTensor>; 2]) -> Result<()> {
    let given = [
        (Role::A, Some(a)),
        (Role::B, Some(b)),
        (Role::D, Some(d)),
        (Role::Gathered, gathered),
        (Role::Bias, bias),
    ];
    let all = || (given.iter()).filter_map(|(role, matrix)| Some((*role, matrix.as_ref()?)));
    for (role, matrix) in all() {
        let Usage {
            scale_inv: scale,
            scales,
            ..
        } = matrix.rowwise;
        if matrix.scaling == Scaling::PerRow {
            ensure!(
                scales == 0 || (scale != 0 && scale.is_multiple_of(FP8_MULTIPLE)),
                "{role} is {matrix}, and needs its scales at a multiple of {FP8_MULTIPLE}"
            );
        } else if matrix.dtype.is_fp8() && role != Role::Gathered {
            // A rank with no rows needs no memory, but its scale is still compared with its peers'.
            ensure!(
                scale != 0 && scale.is_multiple_of(size_of::<f32>()),
                "{role} is {matrix}, and needs the address of its scale"
            );
        } else {
            ensure!(scale == 0, "{role} has a scale, and is no FP8 input");
        }
        let needs_alignment = a.dtype.is_fp8() && matrix.count() > 0;
        ensure!(
            !needs_alignment || matrix.rowwise.data.is_multiple_of(FP8_MULTIPLE),
            "the address of {role} must be a multiple of {FP8_MULTIPLE}"
        );
    }
    // Pieces of the product are written while others are still to be read.
    let memory = |matrix: &RawTensor| [matrix.addresses(), matrix.scales_extent(matrix.rowwise)];
    for (output, matrix) in all().filter(|(role, _)| role.is_output()) {
        let written = memory(matrix);
        ensure!(
            !overlap(&written[0], &written[1]),
            "{output} overlaps its scales in memory"
        );
        for (role, other) in all().filter(|(role, _)| *role != output) {
            let is_written = |used| written.iter().any(|written| overlap(used, written));
            ensure!(
                !memory(other).iter().any(is_written),
                "{output} overlaps {role} in memory"
            );
        }
    }
    Ok(())
}
