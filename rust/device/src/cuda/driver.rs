//! The binding of libcuda: its functions, loaded at run time, and their errors.
//!
//! The structs and enums are cudarc's. Its functions are not used, because its loader prefers
//! `libcuda.so`, which may be the toolkit's stub, and panics on a missing symbol.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::LazyLock;

pub(super) use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CUDA_MEMCPY2D, CUDA_MEMCPY3D_BATCH_OP, CUdevice,
    CUdevice_attribute, CUevent_flags, CUextent3D, CUfunction_attribute, CUipcMem_flags,
    CUipcMemHandle, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig,
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType, CUmemcpy3DOperand,
    CUmemcpy3DOperandType, CUmemcpyAttributes, CUmemcpyFlags, CUmemcpySrcAccessOrder, CUmemorytype,
    CUmulticastGranularity_flags, CUmulticastObjectProp, CUstream_flags, CUstreamBatchMemOpParams,
    CUstreamBatchMemOpType, CUstreamCaptureMode, CUstreamCaptureStatus, CUstreamWaitValue_flags,
};

use crate::error::{Error, Result};
use crate::functions;
use crate::library::Library;
use crate::memory::Address;

/// The name under which a driver is installed. A toolkit's stub has only the name `libcuda.so`.
const FILE: &str = "libcuda.so.1";
/// All functions of the table are there from this version on.
const OLDEST_VERSION: c_int = 12010;

/// A `CUresult`. It is no enum, as a newer driver has values that we do not know.
type Status = c_int;
pub(super) const CUDA_ERROR_OUT_OF_MEMORY: Status = 2;
const CUDA_ERROR_STUB_LIBRARY: Status = 34;
pub(super) const CUDA_ERROR_NOT_READY: Status = 600;

// The driver's opaque pointers are kept as integers, which threads can share.
pub(super) type CUcontext = usize;
pub(super) type CUstream = usize;
pub(super) type CUevent = usize;
pub(super) type CUmodule = usize;
pub(super) type CUfunction = usize;
pub(super) type CUgraph = usize;
pub(super) type CUgraphExec = usize;

functions! {
    pub(super) struct Functions {
        fn cuInit(c_uint) -> Status;
        fn cuDriverGetVersion(*mut c_int) -> Status;
        fn cuGetErrorName(Status, *mut *const c_char) -> Status;

        fn cuDeviceGetCount(*mut c_int) -> Status;
        fn cuDeviceGet(*mut CUdevice, c_int) -> Status;
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> Status;
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> Status;
        fn cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice) -> Status;
        fn cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice) -> Status;
        fn cuDeviceTotalMem_v2(*mut usize, CUdevice) -> Status;
        fn cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice) -> Status;
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> Status;

        fn cuCtxCreate_v2(*mut CUcontext, c_uint, CUdevice) -> Status;
        fn cuCtxDestroy_v2(CUcontext) -> Status;
        fn cuCtxGetId(CUcontext, *mut usize) -> Status;
        fn cuCtxGetCurrent(*mut CUcontext) -> Status;
        fn cuCtxSetCurrent(CUcontext) -> Status;
        fn cuCtxGetDevice(*mut CUdevice) -> Status;
        fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int) -> Status;
        fn cuCtxSynchronize() -> Status;

        fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int) -> Status;
        fn cuStreamDestroy_v2(CUstream) -> Status;
        fn cuStreamSynchronize(CUstream) -> Status;
        fn cuStreamWaitEvent(CUstream, CUevent, c_uint) -> Status;
        fn cuStreamBatchMemOp_v2(CUstream, c_uint, *mut CUstreamBatchMemOpParams, c_uint) -> Status;
        fn cuLaunchHostFunc(CUstream, unsafe extern "C" fn(*mut c_void), *mut c_void) -> Status;
        fn cuEventCreate(*mut CUevent, c_uint) -> Status;
        fn cuEventDestroy_v2(CUevent) -> Status;
        fn cuEventQuery(CUevent) -> Status;
        fn cuEventRecordWithFlags(CUevent, CUstream, c_uint) -> Status;

        fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode) -> Status;
        fn cuStreamEndCapture(CUstream, *mut CUgraph) -> Status;
        fn cuStreamGetCaptureInfo_v2(
            CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const c_void, *mut usize,
        ) -> Status;
        fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64) -> Status;
        fn cuGraphLaunch(CUgraphExec, CUstream) -> Status;
        fn cuGraphExecDestroy(CUgraphExec) -> Status;
        fn cuGraphDestroy(CUgraph) -> Status;

        fn cuMemAlloc_v2(*mut Address, usize) -> Status;
        fn cuMemFree_v2(Address) -> Status;
        fn cuMemGetInfo_v2(*mut usize, *mut usize) -> Status;
        fn cuMemsetD8Async(Address, u8, usize, CUstream) -> Status;
        fn cuMemcpyAsync(Address, Address, usize, CUstream) -> Status;
        fn cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream) -> Status;
        fn cuMemHostAlloc(*mut Address, usize, c_uint) -> Status;
        fn cuMemFreeHost(Address) -> Status;
        fn cuMemHostRegister_v2(Address, usize, c_uint) -> Status;
        fn cuMemHostUnregister(Address) -> Status;
        fn cuMemHostGetDevicePointer_v2(*mut Address, Address, c_uint) -> Status;
        fn cuIpcGetMemHandle(*mut CUipcMemHandle, Address) -> Status;
        fn cuIpcOpenMemHandle_v2(*mut Address, CUipcMemHandle, c_uint) -> Status;
        fn cuIpcCloseMemHandle(Address) -> Status;

        fn cuMemGetAllocationGranularity(
            *mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags,
        ) -> Status;
        fn cuMemCreate(
            *mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, u64,
        ) -> Status;
        fn cuMemRelease(CUmemGenericAllocationHandle) -> Status;
        fn cuMemExportToShareableHandle(
            *mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, u64,
        ) -> Status;
        fn cuMemImportFromShareableHandle(
            *mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType,
        ) -> Status;
        fn cuMemAddressReserve(*mut Address, usize, usize, Address, u64) -> Status;
        fn cuMemAddressFree(Address, usize) -> Status;
        fn cuMemMap(Address, usize, usize, CUmemGenericAllocationHandle, u64) -> Status;
        fn cuMemUnmap(Address, usize) -> Status;
        fn cuMemSetAccess(Address, usize, *const CUmemAccessDesc, usize) -> Status;

        fn cuMulticastGetGranularity(
            *mut usize, *const CUmulticastObjectProp, CUmulticastGranularity_flags,
        ) -> Status;
        fn cuMulticastCreate(
            *mut CUmemGenericAllocationHandle, *const CUmulticastObjectProp,
        ) -> Status;
        fn cuMulticastAddDevice(CUmemGenericAllocationHandle, CUdevice) -> Status;
        fn cuMulticastBindAddr(CUmemGenericAllocationHandle, usize, Address, usize, u64) -> Status;
        fn cuMulticastUnbind(CUmemGenericAllocationHandle, CUdevice, usize, usize) -> Status;

        fn cuModuleLoadData(*mut CUmodule, *const c_void) -> Status;
        fn cuModuleUnload(CUmodule) -> Status;
        fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> Status;
        fn cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int) -> Status;
        fn cuTensorMapEncodeTiled(
            *mut c_void, c_uint, c_uint, Address, *const usize, *const usize, *const u32, *const u32,
            c_uint, c_uint, c_uint, c_uint,
        ) -> Status;
        fn cuLaunchKernelEx(
            *const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void,
        ) -> Status;
    }
}

// CUDA 13 has a second version of each, which lacks only the index of the copy that failed.
functions! {
    pub(super) struct BatchFunctions {
        fn cuMemcpyBatchAsync(
            *const Address, *const Address, *const usize, usize,
            *const CUmemcpyAttributes, *const usize, usize, *mut usize, CUstream,
        ) -> Status;
        fn cuMemcpy3DBatchAsync(
            usize, *mut CUDA_MEMCPY3D_BATCH_OP, *mut usize, u64, CUstream,
        ) -> Status;
    }
}

/// The loaded library.
pub(super) struct Libcuda {
    pub functions: Functions,
    /// `None` before CUDA 12.8.
    pub batches: Option<BatchFunctions>,
}

impl Libcuda {
    fn load(file: &str) -> Result<Self> {
        let library = Library::load("the NVIDIA driver", file)
            .map_err(|cause| no_gpu(format!("{cause}; install the NVIDIA driver")))?;
        if is_stub(&library) {
            return Err(no_gpu(format!(
                "the {file} that was found is the CUDA toolkit's stub; take its `stubs` directory \
                 off LD_LIBRARY_PATH"
            )));
        }
        Ok(Self {
            batches: BatchFunctions::bind(&library).ok(),
            functions: Functions::bind(&library)
                .map_err(|cause| no_gpu(format!("{cause}; CUDA 12.1 is the least")))?,
        })
    }

    /// Turns the status of a call to `function` into a result.
    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: the driver leaves null or the address of a static string.
        let name = unsafe {
            (self.functions.cuGetErrorName)(status, &mut name);
            match name.is_null() {
                true => format!("status {status}").into(),
                false => CStr::from_ptr(name).to_string_lossy(),
            }
        };
        Err(Error::System(format!("{function} failed with {name}")))
    }
}

/// Container images often link the driver's name to the stub, in order to build without a GPU.
fn is_stub(library: &Library) -> bool {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> Status;
    // SAFETY: the type repeats `cuda.h`, and the call needs no `cuInit`.
    unsafe {
        let get_version = library.get::<GetVersion>("cuDriverGetVersion");
        get_version.is_ok_and(|get_version| get_version(&mut 0) == CUDA_ERROR_STUB_LIBRARY)
    }
}

fn no_gpu(reason: String) -> Error {
    Error::Unavailable(format!("there is no usable GPU: {reason}"))
}

/// Loads the library on first use.
pub(super) fn libcuda() -> Result<&'static Libcuda> {
    static LIBCUDA: LazyLock<Result<Libcuda>> = LazyLock::new(|| Libcuda::load(FILE));
    LIBCUDA.as_ref().map_err(Error::clone)
}

/// Calls a function of [`Functions`], and turns its status into a `Result` that names it. A status
/// that means more to the caller can follow as a match arm: `driver!(call(..), STATUS => result)`.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?) $(, $status:ident => $result:expr)?) => {
        match $crate::cuda::driver::libcuda() {
            Ok(libcuda) => match (libcuda.functions.$function)($($argument),*) {
                $($crate::cuda::driver::$status => $result,)?
                status => libcuda.check(stringify!($function), status),
            },
            Err(error) => Err(error),
        }
    };
}
pub(super) use driver;

/// What a driver call writes to its out-parameter, a plain C value.
///
/// # Safety
/// All-zero bits must be a valid `T`.
pub(super) unsafe fn output<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    call(value.as_mut_ptr())?;
    // SAFETY: it is zeroed or as the driver wrote it.
    Ok(unsafe { value.assume_init() })
}

/// Starts the driver, and returns its CUDA version, such as 13000. The error is
/// [`Error::Unavailable`] if the machine has no GPU that we can use.
pub(super) fn start() -> Result<c_int> {
    libcuda()?;
    // SAFETY: the one output is an integer.
    let version = unsafe {
        driver!(cuInit(0)).map_err(|error| no_gpu(error.to_string()))?;
        output(|version| driver!(cuDriverGetVersion(version)))?
    };
    if version < OLDEST_VERSION {
        return Err(no_gpu(format!(
            "the driver's CUDA version is {version}; 12.1 is the least"
        )));
    }
    Ok(version)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::library::tests::Shelf;

    #[test]
    fn a_stub_under_the_drivers_name_is_called_one() {
        let (shelf, source) = (
            Shelf::new(),
            "int cuDriverGetVersion(int *v) { return 34; }",
        );
        let stub = shelf.build("libstub.so.1", source, &[]);
        let error = Libcuda::load(&stub).err().unwrap().to_string();
        assert!(error.contains("`stubs` directory"), "{error}");
    }

    #[test]
    fn an_absent_library_or_function_is_an_error_that_names_it() {
        for (file, named) in [
            ("libabsent.so.1", "libabsent.so.1"),
            ("libc.so.6", "cuInit"),
        ] {
            let Err(Error::Unavailable(text)) = Libcuda::load(file) else {
                panic!("{file} passed for a driver");
            };
            assert!(
                text.contains("no usable GPU") && text.contains(named),
                "{text}"
            );
        }
    }
}
