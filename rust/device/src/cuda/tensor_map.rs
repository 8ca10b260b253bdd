//! Descriptors for the tensor memory accelerator (TMA).

use super::driver::driver;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::{TensorMap, TiledTensor};

// Values of the driver's `CUtensorMap*` enums.
const UINT8: u32 = 0;
const FLOAT16: u32 = 6;
const FLOAT32: u32 = 7;
const BFLOAT16: u32 = 9;
const INTERLEAVE_NONE: u32 = 0;
const SWIZZLE_64B: u32 = 2;
const SWIZZLE_128B: u32 = 3;
const L2_PROMOTION_256B: u32 = 3;
const FILL_WITH_ZEROS: u32 = 0;

/// Call it with the context current.
pub(super) fn encode(tensor: &TiledTensor) -> Result<TensorMap> {
    let ([planes, rows, columns], [tile_rows, tile_columns]) = (tensor.shape, tensor.tile);
    let [row_bytes, tile_bytes] = [columns, tile_columns].map(|it| it * tensor.dtype.size());
    let element = match tensor.dtype {
        DType::Byte | DType::E4M3 | DType::E5M2 => UINT8,
        DType::F16 => FLOAT16,
        DType::Bf16 => BFLOAT16,
        DType::F32 => FLOAT32,
    };
    let swizzle = match tile_bytes {
        64 => SWIZZLE_64B,
        128 => SWIZZLE_128B,
        _ => return Err(Error::Invalid(format!("{tensor:?} has no swizzle"))),
    };
    // The driver has the innermost dimension first, and refuses a tile that is too large.
    let (sizes, strides) = ([columns, rows, planes], [row_bytes, rows * row_bytes]);
    let tile = [tile_columns, tile_rows, 1].map(|size| u32::try_from(size).unwrap_or(u32::MAX));
    let mut map = TensorMap([0; 16]);
    // SAFETY: the map has the size and alignment of a `CUtensorMap`, and the arrays are of rank 3.
    // The driver does not touch the tensor.
    unsafe {
        driver!(cuTensorMapEncodeTiled(
            (&raw mut map).cast(),
            element,
            3,
            tensor.address,
            sizes.as_ptr(),
            strides.as_ptr(),
            tile.as_ptr(),
            [1; 3].as_ptr(),
            INTERLEAVE_NONE,
            swizzle,
            L2_PROMOTION_256B,
            FILL_WITH_ZEROS,
        ))?;
    }
    Ok(map)
}
