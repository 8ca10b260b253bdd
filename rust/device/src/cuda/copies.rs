//! Batched and pitched copies. A batch leaves the copy engine no gap between its copies.
//!
//! # Safety
//! Each function keeps the rules of [`Device`](crate::Device), and needs the context current. A
//! batch's stream must not be the default one, nor be in a capture.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use super::driver::{BatchFunctions, CUDA_MEMCPY2D, CUmemcpyAttributes, CUmemorytype, CUstream};
use super::driver::{driver, libcuda};
use crate::device::{PitchedTransfer, Transfer};
use crate::error::Result;
use crate::memory::Address;

/// Copies given to the driver at once.
const AT_ONCE: usize = 8;

const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: u32 = 1;
const CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;

/// The sources are read in stream order, and the copies keep off the SMs.
const ATTRIBUTES: CUmemcpyAttributes = CUmemcpyAttributes {
    source_access_order: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
    location_hints: [0; 4],
    flags: CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE,
};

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
            source_access_order: ATTRIBUTES.source_access_order,
            flags: ATTRIBUTES.flags,
        }
    }
}

pub(super) unsafe fn queue_batch(
    api: &BatchFunctions,
    transfers: &[Transfer],
    stream: CUstream,
) -> Result<()> {
    for batch in transfers.chunks(AT_ONCE) {
        let [mut to, mut from, mut bytes] = [[0; AT_ONCE]; 3];
        for (index, copy) in batch.iter().enumerate() {
            (to[index], from[index], bytes[index]) = (copy.to, copy.from, copy.bytes);
        }
        let (to, from, bytes) = (to.as_ptr(), from.as_ptr(), bytes.as_ptr());
        let (copy, count, failed) = (api.cuMemcpyBatchAsync, batch.len(), &mut 0);
        // SAFETY: that many entries are filled in, one set of attributes holds from copy 0 on, and
        // the caller vouches for the ranges.
        let status = unsafe { copy(to, from, bytes, count, &ATTRIBUTES, &0, 1, failed, stream) };
        libcuda()?.check("cuMemcpyBatchAsync", status)?;
    }
    Ok(())
}

pub(super) unsafe fn queue_pitched_batch(
    api: &BatchFunctions,
    transfers: &[PitchedTransfer],
    stream: CUstream,
) -> Result<()> {
    for batch in transfers.chunks(AT_ONCE) {
        let mut ops = [BatchOp::default(); AT_ONCE];
        (ops.iter_mut().zip(batch)).for_each(|(op, transfer)| *op = BatchOp::of(transfer));
        let (ops, failed) = (ops.as_mut_ptr().cast(), &mut 0);
        // SAFETY: that many entries are filled in, and the caller vouches for the ranges.
        let status = unsafe { (api.cuMemcpy3DBatchAsync)(batch.len(), ops, failed, 0, stream) };
        libcuda()?.check("cuMemcpy3DBatchAsync", status)?;
    }
    Ok(())
}

pub(super) unsafe fn queue_pitched(transfer: &PitchedTransfer, stream: CUstream) -> Result<()> {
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
