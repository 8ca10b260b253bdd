//! Batched and pitched copies. A batch leaves the copy engine no gap between its copies.
//!
//! # Safety
//! Each function keeps the rules of [`Device`](crate::Device), and needs the context current. A
//! batch's stream must not be the default one, nor be in a capture.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use super::driver::{self as sys, BatchFunctions, CUDA_MEMCPY2D, CUmemorytype, CUstream};
use super::driver::{driver, libcuda};
use crate::device::{PitchedTransfer, Transfer};
use crate::error::Result;

/// Copies given to the driver at once.
const AT_ONCE: usize = 8;

/// The sources are read in stream order, and the copies keep off the SMs.
const ATTRIBUTES: sys::CUmemcpyAttributes = sys::CUmemcpyAttributes {
    srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
    flags: sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32,
    // SAFETY: the rest are hints for managed memory, in which zero means "none".
    ..unsafe { std::mem::zeroed() }
};

fn batch_op(transfer: &PitchedTransfer) -> sys::CUDA_MEMCPY3D_BATCH_OP {
    let operand = |address: usize, pitch| {
        let type_ = sys::CUmemcpy3DOperandType::CU_MEMCPY_OPERAND_TYPE_POINTER;
        // SAFETY: it holds integers and a hint. The layers' height and the hint may both stay 0.
        let op = unsafe { std::mem::zeroed() };
        let mut operand = sys::CUmemcpy3DOperand { type_, op };
        (operand.op.ptr.ptr, operand.op.ptr.rowLength) = (address as u64, pitch);
        operand
    };
    sys::CUDA_MEMCPY3D_BATCH_OP {
        src: operand(transfer.from, transfer.from_pitch),
        dst: operand(transfer.to, transfer.to_pitch),
        extent: sys::CUextent3D {
            width: transfer.width,
            height: transfer.rows,
            depth: 1,
        },
        srcAccessOrder: ATTRIBUTES.srcAccessOrder,
        flags: ATTRIBUTES.flags,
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
        let mut ops = [batch_op(&batch[0]); AT_ONCE];
        (1..batch.len()).for_each(|index| ops[index] = batch_op(&batch[index]));
        let (ops, failed) = (ops.as_mut_ptr(), &mut 0);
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
