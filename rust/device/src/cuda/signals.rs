//! Stream memory operations, which signal without taking an SM.

use super::driver::{CUstream, CUstreamWaitValue_flags, driver};
use super::driver::{CUstreamBatchMemOpParams as Params, CUstreamBatchMemOpType as Kind};
use crate::device::SignalOp;
use crate::error::Result;

/// The driver takes fewer than 256 at once.
const BATCH: usize = 64;

/// # Safety
/// As [`Device::signal`](crate::Device::signal), with the context current.
pub(super) unsafe fn queue(ops: &[SignalOp], stream: CUstream) -> Result<()> {
    let mut batch = [Params { pad: [0; 6] }; BATCH];
    for ops in ops.chunks(BATCH) {
        let mut count = 0;
        for (params, op) in batch.iter_mut().zip(ops) {
            *params = encode(*op);
            count += 1;
        }
        // SAFETY: `count` entries are filled in, and the caller vouches for the addresses.
        unsafe { driver!(cuStreamBatchMemOp_v2(stream, count, batch.as_mut_ptr(), 0))? };
    }
    Ok(())
}

fn encode(op: SignalOp) -> Params {
    let mut params = Params { pad: [0; 6] };
    match op {
        // With no flags a write comes after a barrier, which makes the stream's earlier writes
        // visible to the whole system.
        SignalOp::Store(address, value) => {
            params.writeValue.operation = Kind::CU_STREAM_MEM_OP_WRITE_VALUE_32;
            params.writeValue.address = address as u64;
            params.writeValue.__bindgen_anon_1.value = value;
        }
        SignalOp::StoreWide(address, value) => {
            params.writeValue.operation = Kind::CU_STREAM_MEM_OP_WRITE_VALUE_64;
            params.writeValue.address = address as u64;
            params.writeValue.__bindgen_anon_1.value64 = value;
        }
        SignalOp::AwaitPair(address, value) => {
            params.waitValue.operation = Kind::CU_STREAM_MEM_OP_WAIT_VALUE_64;
            params.waitValue.address = address as u64;
            params.waitValue.__bindgen_anon_1.value64 = u64::from(value) << 32 | u64::from(value);
            params.waitValue.flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        }
        SignalOp::Await(address, value) => {
            params.waitValue.operation = Kind::CU_STREAM_MEM_OP_WAIT_VALUE_32;
            params.waitValue.address = address as u64;
            params.waitValue.__bindgen_anon_1.value = value;
            params.waitValue.flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        }
    }
    params
}
