//! [`AddressRange`] on CUDA's virtual memory management.

use std::ops::Range;
use std::sync::Arc;

use super::context::Context;
use super::driver::{driver, output};
use super::memory::{Physical, reserve_addresses, zero};
use crate::device::AddressRange;
use crate::error::{Error, Result};
use crate::memory::{Address, Handle, Memory, Sharing};

/// The size of the range is a multiple of this, and so of the driver's granularity.
const GIB: usize = 1 << 30;

pub(super) struct CudaRange {
    context: Context,
    sharing: Sharing,
    bytes: usize,
    /// Each mapping keeps it, as addresses can be freed only once nothing is mapped there.
    addresses: Arc<Memory>,
}

impl CudaRange {
    pub fn reserve(context: Context, sharing: Sharing) -> Result<Self> {
        context.run(|| {
            // SAFETY: the output is an integer.
            let total = unsafe { output(|out| driver!(cuDeviceTotalMem_v2(out, context.device)))? };
            let bytes = total.next_multiple_of(GIB);
            Ok(Self {
                context,
                sharing,
                bytes,
                addresses: Arc::new(reserve_addresses(context, bytes)?),
            })
        })
    }

    fn start_of(&self, part: &Range<usize>) -> Result<Address> {
        match part.end <= self.bytes {
            true => Ok(self.addresses.address() + part.start),
            false => Err(Error::OutOfMemory(part.len())),
        }
    }
}

impl AddressRange for CudaRange {
    unsafe fn allocate(&self, part: Range<usize>) -> Result<(Memory, Handle)> {
        let (start, bytes) = (self.start_of(&part)?, part.len());
        self.context.run(|| {
            let (physical, _) = Physical::create(self.context, bytes, self.sharing)?;
            let mapped = physical.map_at(start, bytes)?;
            let handle = physical.export(self.sharing)?;
            let memory = Memory::new(start, (mapped, physical, self.addresses.clone()));
            zero(&memory, bytes).map(|()| (memory, handle))
        })
    }

    unsafe fn import(&self, part: Range<usize>, handle: Handle) -> Result<Memory> {
        let start = self.start_of(&part)?;
        self.context.run(|| {
            let physical = Physical::import(self.context, self.sharing, handle)?;
            let mapped = physical.map_at(start, part.len())?;
            Ok(Memory::new(start, (mapped, self.addresses.clone())))
        })
    }
}
