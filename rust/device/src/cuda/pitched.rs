//! Copies of some bytes from each of many rows.

use super::driver::{CUDA_MEMCPY2D, CUmemorytype, CUstream, driver, libcuda};
use crate::device::PitchedTransfer;
use crate::error::{Error, Result};
use crate::memory::Address;

/// Copies given to the driver at once.
const AT_ONCE: usize = 8;

/// A `CUmemcpy3DOperand` that is a pointer. cudarc has it only with its features for newer drivers.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Operand {
    kind: u32,
    address: Address,
    pitch: usize,
    /// The layers' height and a hint for managed memory, which may both be 0.
    unused: [usize; 2],
}

/// A `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct BatchOp {
    from: Operand,
    to: Operand,
    extent: [usize; 3],
    source_access_order: u32,
    flags: u32,
}

impl BatchOp {
    fn of(transfer: &PitchedTransfer) -> Self {
        const CU_MEMCPY_OPERAND_TYPE_POINTER: u32 = 1;
        let operand = |address, pitch| Operand {
            kind: CU_MEMCPY_OPERAND_TYPE_POINTER,
            address,
            pitch,
            unused: [0; 2],
        };
        Self {
            from: operand(transfer.from, transfer.from_pitch),
            to: operand(transfer.to, transfer.to_pitch),
            extent: [transfer.width, transfer.rows, 1],
            source_access_order: super::batch::ATTRIBUTES.source_access_order,
            flags: super::batch::ATTRIBUTES.flags,
        }
    }
}

/// # Safety
/// As [`batch::queue`](super::batch::queue).
pub(super) unsafe fn queue_batch(transfers: &[PitchedTransfer], stream: CUstream) -> Result<()> {
    let too_old = || Error::Unavailable("a batch of copies needs CUDA 12.8".into());
    let libcuda = libcuda()?;
    let api = libcuda.cuda_12_8.as_ref().ok_or_else(too_old)?;
    for batch in transfers.chunks(AT_ONCE) {
        let mut ops = [BatchOp::default(); AT_ONCE];
        (ops.iter_mut().zip(batch)).for_each(|(op, transfer)| *op = BatchOp::of(transfer));
        let (ops, failed) = (ops.as_mut_ptr().cast(), &mut 0);
        // SAFETY: that many entries are filled in, and the caller vouches for the ranges.
        let status = unsafe { (api.cuMemcpy3DBatchAsync)(batch.len(), ops, failed, 0, stream) };
        libcuda.check("cuMemcpy3DBatchAsync", status)?;
    }
    Ok(())
}

/// # Safety
/// As [`Device::copy`](crate::Device::copy), with the context current.
pub(super) unsafe fn queue_one(transfer: &PitchedTransfer, stream: CUstream) -> Result<()> {
    let copy = CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: std::ptr::null(),
        srcDevice: transfer.from as u64,
        srcArray: std::ptr::null_mut(),
        srcPitch: transfer.from_pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: std::ptr::null_mut(),
        dstDevice: transfer.to as u64,
        dstArray: std::ptr::null_mut(),
        dstPitch: transfer.to_pitch,
        WidthInBytes: transfer.width,
        Height: transfer.rows,
    };
    // SAFETY: the caller vouches for the ranges.
    unsafe { driver!(cuMemcpy2DAsync_v2(&copy, stream)) }
}
