//! The numbers that cuBLASLt and cuBLASMp both use for types.

use std::ffi::c_int;

use te_overlap_device::DType;

/// `CUBLAS_COMPUTE_32F`.
pub const COMPUTE_32F: c_int = 68;

/// `cudaDataType_t`.
pub fn cuda_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 2,
        DType::Bf16 => 14,
        DType::E4M3 => 28,
        DType::E5M2 => 29,
        _ => 8,
    }
}
