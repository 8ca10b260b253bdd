//! Chooses a device and opens it.

use std::sync::Arc;

use crate::cuda::CudaDevice;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::host::HostDevice;
use crate::identity::DeviceKind;

/// Opens a device of `kind`, or with `None` CUDA if there is a GPU and otherwise the host.
///
/// CUDA takes the thread's current context. Without one it takes GPU `ordinal`, wrapping round.
pub fn open_device(kind: Option<DeviceKind>, ordinal: usize) -> Result<Arc<dyn Device>> {
    // With one SM, small problems get the elaborate plans that a real GPU gives to large ones.
    let host = || Ok(open_host(1));
    if kind == Some(DeviceKind::Host) {
        return host();
    }
    match CudaDevice::open(ordinal) {
        Ok(device) => Ok(Arc::new(device)),
        Err(Error::Unavailable(_)) if kind.is_none() => host(),
        Err(error) => Err(error),
    }
}

/// Opens a host device that plans as a GPU of `sms` SMs would.
pub fn open_host(sms: usize) -> Arc<dyn Device> {
    Arc::new(HostDevice::new(sms))
}
