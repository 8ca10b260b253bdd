//! A product in the terms of `matmul.h`, the header's own rules for it, and its request.

use te_overlap::comm_gemm::Pattern;
use te_overlap::engine::{GatherGemm, GemmSum, Label, Request, Work};
use te_overlap::{DType, Operands, RawTensor, Result};
use te_overlap_device::ensure;
use te_overlap_gemm::{Names, overlap};
use te_overlap_plan::TailBasis;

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
/// The bias is one row, which this rank adds to each row of its product.
pub type Matrices<'a> = [Option<&'a CMatrix>; 5];

/// `d = a x b`. The `note` is what else the ranks must agree on, for a caller whose rows stand for more
/// dimensions. The engine checks the shapes, and all else that any GEMM needs.
///
/// # Safety
/// The matrices' memory must be valid until the work has run.
pub unsafe fn request<'a>(
    pattern: Pattern,
    [a, b, d, gathered, bias]: Matrices,
    note: &'a str,
) -> Result<Request<'a>> {
    // SAFETY: the caller vouches for the memory.
    let read = |name, matrix: Option<&CMatrix>| unsafe { required(name, matrix)?.read(name) };
    let b_is_column_major = b.is_some_and(CMatrix::is_column_major);
    let (a, b, d) = (read("a", a)?, read("b", b)?, read("d", d)?);
    let gathered = gathered.map(|_| read("gathered", gathered)).transpose()?;
    let bias = bias.map(|_| read("bias", bias)).transpose()?;
    check_types([*a, *b, *d], gathered.as_deref(), b_is_column_major)?;
    check_memory([*a, *b, *d], gathered.as_deref())?;

    let weight = match b_is_column_major {
        true => b.reshape(b.cols, b.rows)?,
        false => b,
    };
    let mut operands = Operands::new(weight, a, d);
    (operands.transa, operands.bias) = (b_is_column_major, bias);
    let work = match pattern {
        Pattern::AllGather => Work::GatherGemm(GatherGemm {
            operands,
            is_in_buffer: false,
            has_common_scale: false,
            gathered,
        }),
        pattern => Work::GemmSum(GemmSum {
            operands,
            output: None,
            is_all_reduce: pattern == Pattern::AllReduce,
            adds_bias: true,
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

fn check_memory([a, b, d]: [RawTensor; 3], gathered: Option<&RawTensor>) -> Result<()> {
    const INPUTS: usize = 2;
    let gathered = gathered.map(|gathered| ("gathered", *gathered));
    let all = || [("a", a), ("b", b), ("d", d)].into_iter().chain(gathered);
    for (index, (name, matrix)) in all().enumerate() {
        // A rank with no rows needs no memory, but its scale is still compared with its peers'.
        let needs_scale = index < INPUTS && matrix.dtype.is_fp8();
        match (needs_scale, matrix.rowwise.scale_inv) {
            (true, scale) => ensure!(
                scale != 0 && scale.is_multiple_of(size_of::<f32>()),
                "{name} is {matrix}, and needs the address of its scale"
            ),
            (false, scale) => ensure!(scale == 0, "{name} has a scale, and is no FP8 input"),
        }
        let needs_alignment = a.dtype.is_fp8() && matrix.count() > 0;
        ensure!(
            !needs_alignment || matrix.rowwise.data.is_multiple_of(FP8_MULTIPLE),
            "the address of {name} must be a multiple of {FP8_MULTIPLE}"
        );
    }
    // Pieces of the product are written while others are still to be read.
    for (output, written) in all().skip(INPUTS) {
        for (name, matrix) in all().filter(|(name, _)| *name != output) {
            let used = [matrix.addresses(), matrix.scales_extent(matrix.rowwise)];
            let overlaps = used.iter().any(|used| overlap(used, &written.addresses()));
            ensure!(!overlaps, "{output} overlaps {name} in memory");
        }
    }
    Ok(())
}
