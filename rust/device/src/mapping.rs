//! Host memory that other processes can map.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::error::{Error, Result};
use crate::memory::{Address, Guard};

/// Zeroed, page-aligned host memory.
pub struct Mapping {
    address: Address,
    bytes: usize,
    _owner: AssertUnwindSafe<Guard>,
}

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

pub(crate) fn at_least_one(bytes: usize) -> NonZeroUsize {
    NonZeroUsize::new(bytes).unwrap_or(NonZeroUsize::MIN)
}

pub(crate) fn failure(bytes: usize) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::ENOMEM | Errno::ENOSPC | Errno::EFBIG => Error::OutOfMemory(bytes),
        other => Error::os("mapping host memory")(other),
    }
}

/// Touching a mapping past the end of its file would kill the process.
pub(crate) fn check_length(fd: impl AsFd, bytes: usize) -> Result<()> {
    let size = nix::sys::stat::fstat(&fd).map_err(failure(bytes))?.st_size;
    match usize::try_from(size).is_ok_and(|size| size >= bytes) {
        true => Ok(()),
        false => Err(Error::System(format!(
            "a peer's memory has {size} bytes, not {bytes}"
        ))),
    }
}

impl Mapping {
    /// Memory of this process alone.
    pub fn private(bytes: usize) -> Result<Self> {
        let (length, flags) = (at_least_one(bytes), MapFlags::MAP_PRIVATE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        unsafe { Self::of(mmap_anonymous(None, length, READ_WRITE, flags), bytes) }
    }

    /// Unmaps `pages` when it is dropped.
    ///
    /// # Safety
    /// They must be new from an `mmap` of `bytes`. Unless they can be read and written, it has no words.
    pub(crate) unsafe fn of(pages: nix::Result<NonNull<c_void>>, bytes: usize) -> Result<Self> {
        let start = pages.map_err(failure(bytes))?.as_ptr() as Address;
        // SAFETY: the pages are ours, and no reference into them outlives the mapping.
        unsafe {
            let unmap = move |start| _ = libc::munmap(start as _, bytes.max(1));
            Ok(Self::owned_by(
                start,
                bytes,
                Box::new(scopeguard::guard(start, unmap)),
            ))
        }
    }

    /// Memory that `owner` frees when it is dropped.
    ///
    /// # Safety
    /// Until then it must be zeroed, page-aligned host memory of that size, which nothing else uses.
    pub(crate) unsafe fn owned_by(address: Address, bytes: usize, owner: Guard) -> Self {
        Self {
            address,
            bytes: bytes.max(1),
            _owner: AssertUnwindSafe(owner),
        }
    }

    /// Memory, and a descriptor for [`open`](Self::open).
    pub fn shared(bytes: usize) -> Result<(Self, OwnedFd)> {
        let fd = Self::new_file(bytes)?;
        Ok((Self::open(&fd, bytes)?, fd))
    }

    /// A file of zeros in memory.
    pub(crate) fn new_file(bytes: usize) -> Result<OwnedFd> {
        // The kernel grants a memfd of any size, and kills whoever touches too much of it. It does
        // check the size of private memory.
        drop(Self::private(bytes)?);
        let size = i64::try_from(bytes.max(1)).map_err(|_| Error::OutOfMemory(bytes))?;
        let fd = memfd_create("te-overlap", MFdFlags::MFD_CLOEXEC).map_err(failure(bytes))?;
        nix::unistd::ftruncate(&fd, size).map_err(failure(bytes))?;
        Ok(fd)
    }

    /// Maps the first `bytes` of what a peer made with [`shared`](Self::shared).
    pub fn open(fd: impl AsFd, bytes: usize) -> Result<Self> {
        check_length(&fd, bytes)?;
        let (length, flags) = (at_least_one(bytes), MapFlags::MAP_SHARED);
        // SAFETY: as in `private`, and the file is long enough.
        unsafe { Self::of(mmap(None, length, READ_WRITE, flags, fd, 0), bytes) }
    }

    /// Where it starts.
    pub fn address(&self) -> Address {
        self.address
    }

    /// How long it is.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The [`Word`] at `offset`.
    pub fn word<T: Word>(&self, offset: usize) -> &T {
        assert!(offset.is_multiple_of(align_of::<T>()) && offset + size_of::<T>() <= self.bytes());
        // SAFETY: aligned and in bounds as asserted, and an atomic may change under a reference.
        unsafe { &*((self.address + offset) as *const T) }
    }
}

/// An atomic integer, or a struct of them.
///
/// # Safety
/// Any bits must be a valid value, and may change under a shared reference.
pub unsafe trait Word {}
// SAFETY: it is an atomic integer.
unsafe impl Word for std::sync::atomic::AtomicU8 {}
// SAFETY: it is an atomic integer.
unsafe impl Word for std::sync::atomic::AtomicU32 {}
// SAFETY: it is an atomic integer.
unsafe impl Word for std::sync::atomic::AtomicU64 {}
