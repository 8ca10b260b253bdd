//! Several copies in one call, which leaves the copy engine no gap between them.

use super::driver::{
    CUmemcpyAttributes, CUstream, Cuda12_8Functions, Cuda13Functions, Libcuda, libcuda,
};
use crate::device::Transfer;
use crate::error::{Error, Result};

/// Copies given to the driver at once.
const AT_ONCE: usize = 8;

const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: u32 = 1;
const CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;

/// The sources are read in stream order, and the copies keep off the SMs.
pub(super) const ATTRIBUTES: CUmemcpyAttributes = CUmemcpyAttributes {
    source_access_order: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
    location_hints: [0; 4],
    flags: CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE,
};

/// The two forms of `cuMemcpyBatchAsync`.
#[derive(Clone, Copy)]
enum Call<'a> {
    Cuda13(&'a Cuda13Functions),
    /// It has one more output: the index of a copy that failed.
    Cuda12_8(&'a Cuda12_8Functions),
}

impl<'a> Call<'a> {
    fn newest(libcuda: &'a Libcuda) -> Option<Self> {
        let older = libcuda.cuda_12_8.as_ref().map(Self::Cuda12_8);
        libcuda.cuda_13.as_ref().map(Self::Cuda13).or(older)
    }

    /// # Safety
    /// As [`queue`].
    unsafe fn queue(self, transfers: &[Transfer], stream: CUstream) -> Result<()> {
        for batch in transfers.chunks(AT_ONCE) {
            let [mut to, mut from, mut bytes] = [[0; AT_ONCE]; 3];
            for (index, copy) in batch.iter().enumerate() {
                (to[index], from[index], bytes[index]) = (copy.to, copy.from, copy.bytes);
            }
            let (to, from, bytes, count) =
                (to.as_ptr(), from.as_ptr(), bytes.as_ptr(), batch.len());
            // SAFETY: that many entries are filled in, one set of attributes holds from copy 0 on,
            // and the caller vouches for the ranges.
            let status = unsafe {
                match self {
                    Self::Cuda13(api) => (api.cuMemcpyBatchAsync_v2)(
                        to,
                        from,
                        bytes,
                        count,
                        &ATTRIBUTES,
                        &0,
                        1,
                        stream,
                    ),
                    Self::Cuda12_8(api) => {
                        let (copy, failed) = (api.cuMemcpyBatchAsync, &mut 0);
                        copy(to, from, bytes, count, &ATTRIBUTES, &0, 1, failed, stream)
                    }
                }
            };
            libcuda()?.check("cuMemcpyBatchAsync", status)?;
        }
        Ok(())
    }
}

/// False before CUDA 12.8.
pub(super) fn is_available() -> bool {
    libcuda().is_ok_and(|libcuda| Call::newest(libcuda).is_some())
}

/// # Safety
/// As [`Device::copy_all`](crate::Device::copy_all), with the context current. The stream must not
/// be the default one, nor be in a capture.
pub(super) unsafe fn queue(transfers: &[Transfer], stream: CUstream) -> Result<()> {
    let too_old = || Error::Unavailable("a batch of copies needs CUDA 12.8".into());
    let call = Call::newest(libcuda()?).ok_or_else(too_old)?;
    // SAFETY: the caller's promise is passed on.
    unsafe { call.queue(transfers, stream) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DeviceKind, open_device};

    /// Later drivers keep the older call, so any of them can test it.
    #[test]
    #[ignore = "needs a GPU"]
    fn the_call_of_cuda_12_8_makes_every_copy() -> Result<()> {
        const COPIES: usize = AT_ONCE + 3;
        let device = open_device(Some(DeviceKind::Cuda), 0)?;
        let call = Call::Cuda12_8(libcuda()?.cuda_12_8.as_ref().unwrap());
        let (owned, memory) = (device.create_stream(0)?, device.allocate(8 * COPIES)?);
        let (stream, word) = (owned.stream(), |index: usize| memory.address() + 4 * index);
        let mut words: Vec<u32> = (1..).take(COPIES).collect();
        let reversed = Vec::from_iter(words.iter().rev().copied());
        let transfers = Vec::from_iter((0..COPIES).map(|index| Transfer {
            to: word(2 * COPIES - 1 - index),
            from: word(index),
            bytes: 4,
        }));
        let host = words.as_mut_ptr() as usize;
        // SAFETY: all ranges lie in `memory` or `words`, which outlive the wait.
        unsafe {
            device.copy(word(0), host, 4 * COPIES, stream)?;
            call.queue(&transfers, stream.raw())?;
            device.copy(host, word(COPIES), 4 * COPIES, stream)?;
        }
        device.finish_stream(stream)?;
        assert_eq!(words, reversed);
        Ok(())
    }
}
