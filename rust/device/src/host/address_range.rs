//! [`AddressRange`] on the CPU: files that are mapped over inaccessible pages.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::device::AddressRange;
use crate::error::{Error, Result};
use crate::mapping::{Mapping, READ_WRITE, at_least_one, check_length, failure};
use crate::memory::{Address, Handle, Memory};

/// More than tests need, and little enough for 256 ranks' ranges to fit an address space.
const BYTES: usize = 16 << 30;

/// Makes `bytes` inaccessible, at `start` or with 0 wherever there is room.
///
/// # Safety
/// Whatever is mapped at `start` is lost.
unsafe fn blank(start: Address, bytes: usize) -> nix::Result<NonNull<c_void>> {
    let (start, mut flags) = (
        NonZeroUsize::new(start),
        MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE,
    );
    flags.set(MapFlags::MAP_FIXED, start.is_some());
    // SAFETY: the caller's promise is passed on.
    unsafe { mmap_anonymous(start, at_least_one(bytes), ProtFlags::PROT_NONE, flags) }
}

/// Each part that has memory keeps the reserved pages too.
pub(super) struct HostRange(Arc<Mapping>);

impl HostRange {
    pub fn reserve() -> Result<Self> {
        // SAFETY: it names no address, and no word of the mapping is used.
        Ok(Self(unsafe { Mapping::of(blank(0, BYTES), BYTES)? }.into()))
    }

    /// # Safety
    /// As for [`AddressRange`].
    unsafe fn map(&self, part: Range<usize>, file: &OwnedFd) -> Result<Memory> {
        let (start, bytes) = (self.0.address() + part.start, part.len());
        if part.end > BYTES {
            return Err(Error::OutOfMemory(bytes));
        }
        check_length(file, bytes)?;
        let (at, length) = (NonZeroUsize::new(start), at_least_one(bytes));
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: the pages are reserved, the caller vouches that they are unused, and the file is
        // long enough.
        unsafe { mmap(at, length, READ_WRITE, flags, file, 0) }.map_err(failure(bytes))?;
        // SAFETY: the pages are this part's, and stay reserved until they have been blanked.
        let unmap = move |_reserved| _ = unsafe { blank(start, bytes) };
        let mapped = scopeguard::guard(self.0.clone(), unmap);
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
