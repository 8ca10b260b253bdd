//! [`AddressRange`] on the CPU: files that are mapped over inaccessible pages.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::device::AddressRange;
use crate::error::{Error, Result};
use crate::mapping::{Mapping, READ_WRITE, at_least_one, check_length, failure};
use crate::memory::{Address, Handle, Memory};

/// More than tests need, and little enough for 256 ranks' ranges to fit an address space.
const BYTES: usize = 16 << 30;

/// Makes `bytes` inaccessible, at `start` or wherever there is room.
///
/// # Safety
/// Whatever is mapped at `start` is lost.
unsafe fn blank(start: Option<NonZeroUsize>, bytes: usize) -> Result<Address> {
    let mut flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
    flags.set(MapFlags::MAP_FIXED, start.is_some());
    // SAFETY: the caller's promise is passed on.
    let pages = unsafe { mmap_anonymous(start, at_least_one(bytes), ProtFlags::PROT_NONE, flags) };
    Ok(pages.map_err(failure(bytes))?.as_ptr() as Address)
}

struct Reserved(Address);

impl Drop for Reserved {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.0 as *mut _) {
            // SAFETY: the pages are ours, and every part has gone.
            let _ = unsafe { munmap(start, BYTES) };
        }
    }
}

/// A part that has memory.
struct Mapped {
    addresses: Range<Address>,
    _reserved: Arc<Reserved>,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the pages are this part's.
        let _ = unsafe {
            blank(
                NonZeroUsize::new(self.addresses.start),
                self.addresses.len(),
            )
        };
    }
}

pub(super) struct HostRange(Arc<Reserved>);

impl HostRange {
    pub fn reserve() -> Result<Self> {
        // SAFETY: it names no address.
        Ok(Self(Arc::new(Reserved(unsafe { blank(None, BYTES)? }))))
    }

    /// # Safety
    /// As for [`AddressRange`].
    unsafe fn map(&self, part: Range<usize>, file: &OwnedFd) -> Result<Memory> {
        let (start, bytes) = (self.0.0 + part.start, part.len());
        if part.end > BYTES {
            return Err(Error::OutOfMemory(bytes));
        }
        check_length(file, bytes)?;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: the pages are reserved, the caller vouches that they are unused, and the file is
        // long enough.
        unsafe {
            mmap(
                NonZeroUsize::new(start),
                at_least_one(bytes),
                READ_WRITE,
                flags,
                file,
                0,
            )
        }
        .map_err(failure(bytes))?;
        let mapped = Mapped {
            addresses: start..start + bytes,
            _reserved: self.0.clone(),
        };
        Ok(Memory::new(start, mapped))
    }
}

impl AddressRange for HostRange {
    unsafe fn allocate(&self, part: Range<usize>) -> Result<(Memory, Handle)> {
        let file = Mapping::new_file(part.len())?;
        // SAFETY: the caller's promise is passed on.
        Ok((unsafe { self.map(part, &file)? }, Handle::Descriptor(file)))
    }

    unsafe fn import(&self, part: Range<usize>, handle: Handle) -> Result<Memory> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.map(part, &handle.descriptor()?) }
    }
}
