//! cuBLASMp's functions.

use std::ffi::{CStr, c_char, c_int, c_void};

use te_overlap_device::{Address, Library, functions};
use te_overlap_gemm::cublas::{Destroy, Object, Raw};
use te_overlap_userbuffers::Nccl;

use crate::{Device, DeviceKind, Error, Result};

pub(super) const ALLOCATION_FAILED: c_int = 2;
pub(super) const NOT_SUPPORTED: c_int = 7;
const FILE: &str = "libcublasmp.so.0";
const OLDEST: c_int = 800;
const OLDEST_NCCL: c_int = 22902;

functions! {
    pub(in crate::comm_gemm) struct Api {
        fn cublasMpGetStatusString(c_int) -> *const c_char;
        fn cublasMpGetVersion(*mut c_int) -> c_int;
        fn cublasMpCreate(*mut Raw, usize) -> c_int;
        fn cublasMpDestroy(Raw) -> c_int;
        fn cublasMpSetStream(Raw, usize) -> c_int;
        fn cublasMpGridCreate(i64, i64, c_int, usize, *mut Raw) -> c_int;
        fn cublasMpGridDestroy(Raw) -> c_int;
        fn cublasMpMalloc(Raw, *mut Address, usize) -> c_int;
        fn cublasMpFree(Raw, Address) -> c_int;
        fn cublasMpBufferRegister(Raw, Address, usize) -> c_int;
        fn cublasMpBufferDeregister(Raw, Address) -> c_int;
        fn cublasMpMatrixDescriptorCreate(
            i64, i64, i64, i64, i64, i64, i64, c_int, Raw, *mut Raw,
        ) -> c_int;
        fn cublasMpMatrixDescriptorDestroy(Raw) -> c_int;
        fn cublasMpMatmulDescriptorCreate(*mut Raw, c_int) -> c_int;
        fn cublasMpMatmulDescriptorDestroy(Raw) -> c_int;
        fn cublasMpMatmulDescriptorSetAttribute(Raw, c_int, *const c_void, usize) -> c_int;
        fn cublasMpMatmul_bufferSize(
            Raw, Raw, i64, i64, i64,
            *const f32, Address, i64, i64, Raw, Address, i64, i64, Raw,
            *const f32, Address, i64, i64, Raw, Address, i64, i64, Raw,
            *mut usize, *mut usize,
        ) -> c_int;
        fn cublasMpMatmul(
            Raw, Raw, i64, i64, i64,
            *const f32, Address, i64, i64, Raw, Address, i64, i64, Raw,
            *const f32, Address, i64, i64, Raw, Address, i64, i64, Raw,
            Address, usize, *mut u8, usize,
        ) -> c_int;
    }
}

/// `cublasMpMatmulDescriptorAttribute_t`.
#[derive(Clone, Copy)]
pub(super) enum Attribute {
    TransA = 0,
    TransB = 1,
    Algorithm = 3,
    CommunicationSms = 4,
    Epilogue = 5,
    Bias = 6,
    BiasType = 8,
    Aux = 9,
    AuxStride = 10,
    AuxType = 12,
    AuxScale = 13,
    AuxAmax = 14,
    AScale = 16,
    BScale = 18,
    DScale = 22,
    DAmax = 24,
    CommunicationType = 27,
}

/// Where pip puts the library, if the process's `maps` show an NCCL from pip.
fn wheel_paths(maps: &str) -> Vec<String> {
    let nvidia = maps.lines().find_map(|line| {
        let path = &line[line.find('/')?..];
        Some(path.split_once("/nccl/lib/libnccl.so")?.0)
    });
    let paths = |it| ["cu13", "cu12"].map(|cuda| format!("{it}/cublasmp/{cuda}/lib/{FILE}"));
    nvidia.into_iter().flat_map(paths).collect()
}

/// Finds a cuBLASMp that can work with the process's NCCL. Returns it with its version.
fn find() -> Result<(Api, c_int)> {
    const PACKAGE: &str = "nvidia-cublasmp-cu13 (or -cu12)";
    let unavailable = |reason| Err(Error::Unavailable(reason));
    // Beside an older NCCL it would load, and end the process at a function that is missing.
    let nccl = Nccl::load()?.version()?;
    if nccl < OLDEST_NCCL {
        let (major, minor, patch) = (nccl / 10000, nccl / 100 % 100, nccl % 100);
        return unavailable(format!(
            "cuBLASMp needs NCCL 2.29.2 or later, and the process has {major}.{minor}.{patch}; \
             install {PACKAGE}, which brings one"
        ));
    }
    let beside_nccl = wheel_paths(&std::fs::read_to_string("/proc/self/maps").unwrap_or_default());
    let mut files = vec![FILE];
    files.extend(beside_nccl.iter().map(String::as_str));
    let library = Library::find("cuBLASMp", "cublasMpMatmul", &files, PACKAGE)?;
    let (api, mut version) = (Api::bind(&library)?, 0);
    // SAFETY: the output is an integer.
    let status = unsafe { (api.cublasMpGetVersion)(&mut version) };
    api.check("GetVersion", status)?;
    if version < OLDEST {
        return unavailable(format!("cuBLASMp is older than 0.8; upgrade {PACKAGE}"));
    }
    Ok((api, version))
}

/// The version of the cuBLASMp that a context would use, such as 1200 for 0.12.0.
pub fn cublasmp_version() -> Result<i32> {
    find().map(|it| it.1)
}

pub(in crate::comm_gemm) fn load(device: &dyn Device) -> Result<Api> {
    let (api, version) = find()?;
    if device.info().kind != DeviceKind::Cuda {
        let reason = "cuBLASMp needs a GPU, and this is the host device";
        return Err(Error::Unavailable(reason.into()));
    }
    log::info!("comm_gemm uses cuBLASMp, version {version}");
    Ok(api)
}

impl Api {
    pub(super) fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.cublasMpGetStatusString)(status)) };
        Err(Error::System(format!(
            "cublasMp{function} failed: {}. CUBLASMP_LOG_LEVEL=1 shows why",
            text.to_string_lossy()
        )))
    }

    /// # Safety
    /// `destroy` must be the counterpart of `create`, which is the library's `function`.
    pub(super) unsafe fn create(
        &self,
        function: &str,
        create: impl FnOnce(*mut Raw) -> c_int,
        destroy: Destroy,
    ) -> Result<Object> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Object::new(|it| self.check(function, create(it)), destroy) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pips_copy_is_looked_for_beside_its_nccl() {
        let system = "7f00-7f01 r--p 0 08:01 7  /usr/lib/libnccl.so.2\n7f02-7f03 rw-p 0 00:00 0\n";
        assert!(wheel_paths(system).is_empty());
        let pip = "7f04-7f05 r--p 0 08:01 9  /my env/nvidia/nccl/lib/libnccl.so.2\n";
        assert_eq!(
            wheel_paths(&[system, pip].concat())[0],
            "/my env/nvidia/cublasmp/cu13/lib/libcublasmp.so.0"
        );
    }
}
