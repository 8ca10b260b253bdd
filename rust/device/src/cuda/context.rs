//! CUDA contexts, and the resources that live in them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::driver::{self, CUcontext, CUdevice, driver, output};
use crate::error::Result;
use crate::identity::{DeviceId, DeviceKind};
use crate::memory::Guard;

/// The GPU of each context that has been opened. One that has been reset no longer tells.
static GPUS: Mutex<BTreeMap<CUcontext, CUdevice>> = Mutex::new(BTreeMap::new());

/// Starts the driver, and returns a number for the thread's current context; 0 if it has none, or
/// one that has been reset. A context keeps its handle through `cudaDeviceReset`, but not its number.
pub fn current_context() -> Result<usize> {
    driver::start()?;
    Ok(number_of(thread_context()).unwrap_or(0))
}

fn number_of(raw: CUcontext) -> Result<usize> {
    // SAFETY: the driver checks the handle, and the output is an integer of 64 bits.
    unsafe { output(|id| driver!(cuCtxGetId(raw, id))) }.map(|id| id + 1)
}

/// The thread's current context, or 0. It is quick, and for use once a CUDA device is open.
pub fn thread_context() -> usize {
    // SAFETY: the output is a handle.
    unsafe { output(|context| driver!(cuCtxGetCurrent(context))).unwrap_or(0) }
}

/// A context that is never destroyed by us: the caller's, or a primary one that we retain for good.
#[derive(Clone, Copy)]
pub(super) struct Context {
    raw: CUcontext,
    number: usize,
    pub device: CUdevice,
}

impl Context {
    /// The current context, or else the primary one of GPU `ordinal`, which is made current. One
    /// that has been reset is started again, as the CUDA runtime would do.
    pub fn open(ordinal: usize) -> Result<Self> {
        let is_live = current_context()? != 0;
        let mut raw = thread_context();
        let mut gpus = crate::lock(&GPUS);
        // SAFETY: the driver is running, and all outputs are integers or handles.
        unsafe {
            let to_start = if raw == 0 {
                let count = output(|count| driver!(cuDeviceGetCount(count)))?.max(1);
                let ordinal = i32::try_from(ordinal).unwrap_or(0) % count;
                Some(output(|device| driver!(cuDeviceGet(device, ordinal)))?)
            } else {
                gpus.get(&raw).copied().filter(|_| !is_live)
            };
            if let Some(device) = to_start {
                raw = output(|primary| driver!(cuDevicePrimaryCtxRetain(primary, device)))?;
                driver!(cuCtxSetCurrent(raw))?;
            }
            let device = output(|device| driver!(cuCtxGetDevice(device)))?;
            gpus.insert(raw, device);
            Ok(Self {
                raw,
                number: number_of(raw)?,
                device,
            })
        }
    }

    /// All devices that are opened on one context are the same device.
    pub fn id(self) -> DeviceId {
        DeviceId {
            kind: DeviceKind::Cuda,
            number: self.number,
        }
    }

    /// Runs `work` with this context current. A thread that had none keeps it, as it would under
    /// the CUDA runtime.
    pub fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: only the thread's current context changes, to handles that the driver gave.
        unsafe {
            let before = output(|context| driver!(cuCtxGetCurrent(context)))?;
            if before == self.raw {
                return work();
            }
            driver!(cuCtxSetCurrent(self.raw))?;
            let result = work();
            if before != 0 {
                driver!(cuCtxSetCurrent(before))?;
            }
            result
        }
    }

    /// Something that runs `destroy` in this context when dropped.
    pub fn guard(self, destroy: impl FnOnce() -> Result<()> + Send + Sync + 'static) -> Guard {
        Box::new(scopeguard::guard(destroy, move |destroy| {
            // After a reset, or at exit, the resource has gone already, and its handle may be another's.
            if number_of(self.raw) == Ok(self.number)
                && let Err(error) = self.run(destroy)
            {
                log::debug!("while cleaning up: {error}");
            }
        }))
    }
}
