//! Device memory, and the three ways to share it. Call these with the context current.

use std::ffi::c_char;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use super::context::Context;
use super::driver::{self as sys, CUmemAllocationHandleType as HandleType};
use super::driver::{driver, output};
use crate::error::{Error, Result};
use crate::mapping::Mapping;
use crate::memory::{Address, Guard, Handle, Memory, Sharing};

/// As `driver!`, for a call that allocates `$bytes`.
macro_rules! allocating {
    ($bytes:expr, $($call:tt)+) => {
        driver!($($call)+, CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory($bytes)))
    };
}

pub(super) fn allocate(context: Context, bytes: usize) -> Result<Memory> {
    // SAFETY: the guard frees what was allocated, once.
    unsafe {
        let start = output(|out| allocating!(bytes, cuMemAlloc_v2(out, bytes.max(1))))?;
        let guard = context.guard(move || driver!(cuMemFree_v2(start)));
        Ok(Memory::new(start, guard))
    }
}

/// Zeroes new memory on a stream of its own, since the caller's may be waiting for a peer.
pub(super) fn zero(memory: &Memory, bytes: usize) -> Result<()> {
    let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: the memory is new and has that size, and the stream is destroyed once.
    unsafe {
        let stream = output(|out| driver!(cuStreamCreateWithPriority(out, flags, 0)))?;
        let zeroed = driver!(cuMemsetD8Async(memory.address(), 0, bytes, stream))
            .and_then(|()| driver!(cuStreamSynchronize(stream)));
        zeroed.and(driver!(cuStreamDestroy_v2(stream)))
    }
}

/// Addresses with no memory behind them.
pub(super) fn reserve_addresses(context: Context, bytes: usize) -> Result<Memory> {
    // SAFETY: the guard frees what was reserved, once.
    unsafe {
        let start = output(|out| allocating!(bytes, cuMemAddressReserve(out, bytes, 0, 0, 0)))?;
        let guard = context.guard(move || driver!(cuMemAddressFree(start, bytes)));
        Ok(Memory::new(start, guard))
    }
}

pub(super) fn pin(context: Context, mapping: Arc<Mapping>) -> Result<Memory> {
    let host = mapping.address();
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the mapping is dropped after the guard has unregistered it.
    unsafe {
        // Registering locks nothing where the GPU uses the host's page tables, as on Grace. If this
        // fails too, the pages merely could be swapped out.
        libc::mlock(host as _, mapping.bytes());
        driver!(cuMemHostRegister_v2(host, mapping.bytes(), flags))?;
        let guard = context.guard(move || driver!(cuMemHostUnregister(host)));
        let owner = (guard, mapping);
        let start = output(|out| driver!(cuMemHostGetDevicePointer_v2(out, host, 0)))?;
        Ok(Memory::new(start, owner))
    }
}

pub(super) fn allocate_host(context: Context, bytes: usize) -> Result<(Arc<Mapping>, Memory)> {
    const PAGE: usize = 4096;
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    let padded = rounded(bytes, PAGE)? + PAGE;
    // SAFETY: the guard frees the memory, once, and the aligned range lies within it.
    unsafe {
        let start = output(|out| allocating!(bytes, cuMemHostAlloc(out, padded, flags)))?;
        let owner = context.guard(move || driver!(cuMemFreeHost(start)));
        std::ptr::write_bytes(start as *mut u8, 0, padded);
        let host = start.next_multiple_of(PAGE);
        let mapping = Arc::new(Mapping::owned_by(host, bytes, owner));
        let address = output(|out| driver!(cuMemHostGetDevicePointer_v2(out, host, 0)))?;
        Ok((mapping.clone(), Memory::new(address, mapping)))
    }
}

pub(super) fn allocate_shared(
    context: Context,
    bytes: usize,
    sharing: Sharing,
) -> Result<(Memory, Handle)> {
    if sharing == Sharing::Ipc {
        // The driver packs smaller allocations together, and a handle would expose them all.
        let memory = allocate(context, rounded(bytes, 2 << 20)?)?;
        // SAFETY: the output is an array of bytes.
        let handle = unsafe { output(|out| driver!(cuIpcGetMemHandle(out, memory.address())))? };
        let handle = Handle::Bytes(handle.reserved.map(|byte| byte.to_ne_bytes()[0]));
        return Ok((memory, handle));
    }
    let (physical, size) = Physical::create(context, bytes, sharing)?;
    let (mapped, handle) = (physical.map(size)?, physical.export(sharing)?);
    // CUDA does not promise that an exported fabric handle outlives the exporter's reference.
    Ok((Memory::new(mapped.address(), (mapped, physical)), handle))
}

pub(super) fn import(
    context: Context,
    bytes: usize,
    sharing: Sharing,
    handle: Handle,
) -> Result<Memory> {
    if sharing != Sharing::Ipc {
        let physical = Physical::import(context, sharing, handle)?;
        return physical.map(shared_size(context, bytes, sharing)?);
    }
    let reserved = handle.bytes()?.map(|byte| c_char::from_ne_bytes([byte]));
    let handle = sys::CUipcMemHandle { reserved };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the driver checks the handle, and the guard closes what was opened, once.
    unsafe {
        let start = output(|out| driver!(cuIpcOpenMemHandle_v2(out, handle, flags)))?;
        let guard = context.guard(move || driver!(cuIpcCloseMemHandle(start)));
        Ok(Memory::new(start, guard))
    }
}

pub(super) fn handle_type(sharing: Sharing) -> Result<HandleType> {
    match sharing {
        Sharing::Descriptor => Ok(HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        Sharing::Fabric => Ok(HandleType::CU_MEM_HANDLE_TYPE_FABRIC),
        Sharing::Ipc => Err(Error::Unavailable(
            "legacy IPC memory cannot be bound".into(),
        )),
    }
}

fn location(context: Context) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: context.device,
    }
}

fn rounded(bytes: usize, granule: usize) -> Result<usize> {
    (bytes.max(1).checked_next_multiple_of(granule)).ok_or(Error::OutOfMemory(bytes))
}

/// How a shared allocation is made.
fn properties(context: Context, sharing: Sharing) -> Result<sys::CUmemAllocationProp> {
    Ok(sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_type(sharing)?,
        location: location(context),
        // SAFETY: the other fields are integers and a pointer, for which zero means "none".
        ..unsafe { std::mem::zeroed() }
    })
}

/// `bytes`, rounded up to the driver's granularity for a shared allocation.
pub(super) fn shared_size(context: Context, bytes: usize, sharing: Sharing) -> Result<usize> {
    let kind = properties(context, sharing)?;
    let option = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
    // SAFETY: the output is an integer.
    let granule = unsafe { output(|it| driver!(cuMemGetAllocationGranularity(it, &kind, option))) };
    rounded(bytes, granule?)
}

/// A reference to physical memory or to a multicast object. Mappings and exported descriptors hold
/// references of their own, so a peer's buffer stays valid even when the peer has died.
pub(super) struct Physical {
    pub context: Context,
    pub raw: sys::CUmemGenericAllocationHandle,
    _guard: Guard,
}

impl Physical {
    /// # Safety
    /// `create` must write a new handle to its argument, or fail.
    pub unsafe fn new(
        context: Context,
        create: impl FnOnce(*mut sys::CUmemGenericAllocationHandle) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: the output is an integer.
        let raw = unsafe { output(create)? };
        Ok(Self {
            context,
            raw,
            // SAFETY: the guard is the handle's only owner.
            _guard: context.guard(move || unsafe { driver!(cuMemRelease(raw)) }),
        })
    }

    /// New memory, and its [size](shared_size).
    pub fn create(context: Context, bytes: usize, sharing: Sharing) -> Result<(Self, usize)> {
        let (kind, size) = (
            properties(context, sharing)?,
            shared_size(context, bytes, sharing)?,
        );
        // SAFETY: the call writes a new handle.
        unsafe {
            let create = |out| allocating!(bytes, cuMemCreate(out, size, &kind, 0));
            Ok((Self::new(context, create)?, size))
        }
    }

    pub fn import(context: Context, sharing: Sharing, handle: Handle) -> Result<Self> {
        // A descriptor is passed as the pointer's value, and a fabric handle by address.
        let shareable = match (sharing, &handle) {
            (Sharing::Descriptor, Handle::Descriptor(fd)) => fd.as_raw_fd() as *mut _,
            (Sharing::Fabric, Handle::Bytes(bytes)) => bytes.as_ptr() as *mut _,
            _ => return Err(Error::System(format!("a peer sent no {sharing} handle"))),
        };
        let kind = handle_type(sharing)?;
        // SAFETY: `handle` outlives the call, which only reads it, and the result is a new handle.
        unsafe {
            let import = |out| driver!(cuMemImportFromShareableHandle(out, shareable, kind));
            Self::new(context, import)
        }
    }

    pub fn export(&self, sharing: Sharing) -> Result<Handle> {
        let kind = handle_type(sharing)?;
        // SAFETY: the driver writes an `int`, which is a new descriptor, or the 64 bytes of a
        // `CUmemFabricHandle`.
        unsafe {
            let export = |to| driver!(cuMemExportToShareableHandle(to, self.raw, kind, 0));
            if sharing == Sharing::Descriptor {
                let fd = output(|out: *mut i32| export(out.cast()))?;
                return Ok(Handle::Descriptor(OwnedFd::from_raw_fd(fd)));
            }
            output(|out: *mut [u8; 64]| export(out.cast())).map(Handle::Bytes)
        }
    }

    /// Maps all `size` bytes for this device to read and write. That fails without peer access.
    pub fn map(&self, size: usize) -> Result<Memory> {
        let reserved = reserve_addresses(self.context, size)?;
        let start = reserved.address();
        Ok(Memory::new(start, (self.map_at(start, size)?, reserved)))
    }

    /// The same at reserved addresses. The driver refuses those that are mapped already.
    pub fn map_at(&self, start: Address, size: usize) -> Result<Guard> {
        let context = self.context;
        let access = sys::CUmemAccessDesc {
            location: location(context),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the driver checks the addresses, and the guard unmaps them, once.
        unsafe {
            driver!(cuMemMap(start, size, 0, self.raw, 0))?;
            let mapped = context.guard(move || driver!(cuMemUnmap(start, size)));
            allocating!(size, cuMemSetAccess(start, size, &access, 1))?;
            Ok(mapped)
        }
    }
}
