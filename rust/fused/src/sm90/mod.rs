//! The kernel for Hopper, and what the planner is told of it. `gemm.cu` is the place to start reading.

mod whole;

use te_overlap_device::{DType, Program, source};
use te_overlap_plan::{FusedKernel, KernelCosts};

use crate::common::{Form, FusedCall, FusedVariant, Generation, MAX_FLAGS, MAX_RANKS, TYPES};
use crate::swiglu::{self, SUBTILE_SIDE};

const TILE_ROWS: usize = 128;
const K_BLOCK_BYTES: usize = 128;
const CLUSTER_SIZE: usize = 2;
const MATH_WARPGROUPS: usize = 2;

/// Compute capability 9.0.
pub static SM90: Generation = Generation {
    capability: 90,
    program: &PROGRAM,
    threads: |variant| match variant.swiglu {
        Some(_) if variant.width < 256 => 512,
        _ => 384,
    },
    storing_warps: MATH_WARPGROUPS,
    takes,
    kernel: |form| match form {
        Form::KMajor => &K_MAJOR,
        Form::MnMajor | Form::BothMnMajor => &IN_SIXTY_FOURS,
        Form::SplitAccumulation => &SPLIT_ACCUMULATION,
    },
    swiglu_kernel: |form| match form {
        Form::SplitAccumulation => &SPLIT_IN_SIXTY_FOURS,
        _ => &IN_SIXTY_FOURS,
    },
    boxes,
    whole_widths: whole::widths,
    whole_tiles: whole::tiles,
};

static PROGRAM: Program = Program {
    source: source!("gemm.cu"),
    headers: &[
        source!("../common/arguments.cuh"),
        source!("../common/flags.cuh"),
        source!("../common/scheduler.cuh"),
        source!("../epilogue/interface.cuh"),
        TYPES,
        swiglu::HEADER,
        source!("barrier.cuh"),
        source!("layout.cuh"),
        source!("loader.cuh"),
        source!("product.cuh"),
        source!("store.cuh"),
        source!("storer.cuh"),
        source!("sum.cuh"),
        source!("swiglu_storer.cuh"),
        source!("tile_queue.cuh"),
        source!("tma.cuh"),
        source!("wgmma.cuh"),
    ],
    entries: &[c"te_overlap_fused_gemm"],
    is_arch_specific: true,
    max_shared_bytes: 226 << 10,
};

/// It stores a result of the product's shape, in 16 bits or fp32. The inputs are FP8 as TN, or have one
/// 16-bit type, which a 16-bit result shares.
fn takes(call: &FusedCall) -> bool {
    use DType::{Bf16, F16, F32};
    let (result, shape) = (call.epilogue.result, call.shape());
    let types_fit = match [call.x.dtype, call.w.dtype, result.dtype] {
        [Bf16, Bf16, Bf16 | F32] | [F16, F16, F16 | F32] => call.form != Form::SplitAccumulation,
        [x, w, Bf16 | F16 | F32] => {
            x.is_fp8() && w.is_fp8() && call.form.is_mn_major() == [false; 2]
        }
        _ => false,
    };
    types_fit && (result.rows, result.columns) == (shape.n, shape.m)
}

/// As `loader.cuh` and `storer.cuh` move them. Each SM of a cluster loads half of W for both.
fn boxes(variant: &FusedVariant) -> [[usize; 2]; 3] {
    let (width, block_k) = (variant.width, K_BLOCK_BYTES / variant.types[0].size());
    let [is_x_mn_major, is_w_mn_major] = variant.form.is_mn_major();
    let x_rows = if is_x_mn_major { block_k } else { TILE_ROWS };
    let w_rows = match variant.swiglu {
        Some(swiglu) if swiglu.is_forward => SUBTILE_SIDE,
        _ if is_w_mn_major => block_k / 2,
        _ => width / 2,
    };
    let has_wide_boxes = width.is_multiple_of(128) && variant.types[2] != DType::F32;
    let d_columns = if has_wide_boxes { 64 } else { 32 };
    [
        [x_rows, block_k],
        [w_rows, block_k],
        [TILE_ROWS / MATH_WARPGROUPS, d_columns],
    ]
}

// The times below were measured on an H100 SXM.

/// Narrow tiles lose more than a library's do: 10% more at 128 columns, and nothing at 256.
const fn width(columns: usize) -> (usize, f64) {
    let narrowness = 2.0 - columns as f64 / 128.0;
    (columns, 1.0 + 0.1 * narrowness * narrowness * narrowness)
}

static K_MAJOR: FusedKernel = kernel(
    &[width(256), width(224), width(192), width(160), width(128)],
    0.933,
);
/// An MN-major W is loaded in boxes of 64 columns, and a SwiGLU takes gate and up in 32 columns each.
static IN_SIXTY_FOURS: FusedKernel = kernel(&[width(256), width(192), width(128)], 0.933);
/// Two sets of accumulators must fit the registers.
static SPLIT_ACCUMULATION: FusedKernel = kernel(&[width(192), width(160), width(128)], 0.99);
static SPLIT_IN_SIXTY_FOURS: FusedKernel = kernel(&[width(192), width(128)], 0.99);

const fn kernel(widths: &'static [(usize, f64)], mma_share: f64) -> FusedKernel {
    FusedKernel {
        tile_rows: TILE_ROWS,
        k_block_bytes: K_BLOCK_BYTES,
        cluster_size: CLUSTER_SIZE,
        widths,
        max_ranks: MAX_RANKS,
        max_flags: MAX_FLAGS,
        costs: KernelCosts {
            mma_share,
            start_us: 4.0,
            end_us: 2.0,
            retry_launch_us: 2.5,
            store_us: 5.0,
            urgent_store_us: 2.0,
            best_swizzle: 8,
            out_of_step: 1.003,
            cached_bytes: 24 << 20,
            traffic_share: 0.1,
            sum_share: 0.8,
            overlapped_sum_share: 0.4,
            sum_part_us: 1.2,
            sum_columns_per_k_block: 8,
        },
    }
}
