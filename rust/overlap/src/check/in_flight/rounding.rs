//! How far apart two right results may be.
//!
//! Two GEMMs add their products in different orders, so their results differ by a share of the sum of
//! the products' *magnitudes*, however small the results themselves are. The check gets that sum from a
//! second GEMM, on the operands without their signs. Each later operation carries the bound along.

use te_overlap_device::{DType, Rounding};
use te_overlap_gemm::{Accumulation, RawOperands};

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((127 + exponent).cast_unsigned() << 23)
}

/// GELU's slope is at most 1.13.
const GELU_SLOPE: f32 = 1.25;
/// What a GPU's approximate tanh may add to GELU.
const GELU_ERROR: f32 = power_of_two(-8);

/// For a value that is rounded to `dtype`, and is otherwise as uncertain as before.
pub(super) fn to(dtype: DType) -> Rounding {
    // The spacing of its numbers at 1, and what stands for 0. In fp16 that is a few subnormals. In the
    // wide types it allows for a product of FP8 scales that is flushed to zero.
    let (spacing, smallest, largest) = match dtype {
        DType::F16 => (-10, -20, 65504.0),
        DType::Bf16 => (-7, -90, power_of_two(127)),
        DType::E4M3 => (-3, -9, 448.0),
        DType::E5M2 => (-2, -16, 57344.0),
        _ => (-23, -90, power_of_two(127)),
    };
    Rounding {
        growth: 1.0,
        relative: 1.5 * power_of_two(spacing),
        absolute: 0.0,
        smallest: power_of_two(smallest),
        largest,
    }
}

/// For a GEMM's result, given the sum of its products' magnitudes.
#[allow(clippy::cast_precision_loss, reason = "it is a rough bound")]
pub(super) fn of_gemm(gemm: &RawOperands, accumulation: Option<Accumulation>) -> Rounding {
    let (mut rounding, k) = (to(gemm.d.dtype), gemm.shape().k as f32);
    // Tensor cores cut off the bits past fp32's in each step of 16 products.
    rounding.growth = power_of_two(-25) * (k + 256.0);
    // Any other GEMM may be TE's. That takes TF32 for fp32, and where it splits the contracted width it
    // may round each part to the result's type. cuBLASLt rounds a product before it adds that to D.
    // FP8's tensor cores keep only 14 bits.
    let is_plain = matches!(gemm.d.dtype, DType::Bf16 | DType::F16)
        && gemm.b.dtype == gemm.d.dtype
        && gemm.bias.is_none()
        && gemm.gelu.is_none()
        && !gemm.accumulate;
    if !is_plain {
        rounding.growth += power_of_two(-8);
        rounding.relative = rounding.relative.max(power_of_two(-5));
    }
    // Those 14 bits are then the total's, so products of one sign lose more the more there are.
    if gemm.b.dtype.is_fp8() && accumulation != Some(Accumulation::Split) {
        rounding.relative += power_of_two(-16) * k;
    }
    match gemm.gelu {
        Some(_) => through_gelu(rounding),
        None => rounding,
    }
}

/// For a result of `rounding` that GELU, or its derivative, has been applied to on the way.
pub(super) fn through_gelu(rounding: Rounding) -> Rounding {
    Rounding {
        growth: GELU_SLOPE * rounding.growth,
        absolute: GELU_ERROR,
        ..rounding
    }
}

/// For SwiGLU's backward, given what it makes of the incoming bound. It rounds to 16 bits of type
/// `first`, and then perhaps to FP8.
pub(super) fn of_swiglu_backward(first: DType, result: DType) -> Rounding {
    Rounding {
        growth: 2.0,
        absolute: to(first).smallest,
        ..to(result)
    }
}
