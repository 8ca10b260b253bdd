//! What the driver tells of itself and of the machine's GPUs.

use std::ffi::{CStr, c_int};

use serde::Serialize;

use super::driver::CUdevice_attribute::{self, *};
use super::driver::{self, CUdevice, driver, output};
use crate::error::Result;
use crate::identity::GpuIdentity;

/// An attribute of a GPU. None that we ask for is negative.
pub(super) fn attribute(device: CUdevice, attribute: CUdevice_attribute) -> Result<u32> {
    // SAFETY: the output is an integer.
    unsafe { output(|value| driver!(cuDeviceGetAttribute(value, attribute, device))) }
        .map(c_int::unsigned_abs)
}

/// A GPU's product name.
pub(super) fn name(device: CUdevice) -> Result<String> {
    let mut name = [0_u8; 128];
    // SAFETY: the name gets less room than it has, so it ends with a 0.
    unsafe { driver!(cuDeviceGetName(name.as_mut_ptr().cast(), 127, device))? };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    Ok(name.to_string_lossy().into())
}

pub(super) fn identity(device: CUdevice) -> Result<GpuIdentity> {
    let mut bus_id = [0_u8; 32];
    // SAFETY: the address gets less room than it has, so it ends with a 0. A UUID has 16 bytes.
    let uuid = unsafe {
        driver!(cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), 31, device))?;
        output(|uuid| driver!(cuDeviceGetUuid_v2(uuid, device)))?
    };
    let bus_id = CStr::from_bytes_until_nul(&bus_id).unwrap_or_default();
    let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(GpuIdentity {
        capability: 10 * major + minor,
        ordinal: device,
        bus_id: bus_id.to_string_lossy().to_lowercase(),
        uuid,
    })
}

/// The running driver.
pub struct Driver {
    version: c_int,
}

/// Describes a GPU.
#[derive(Serialize)]
pub struct Gpu {
    /// The product's name.
    pub name: String,
    /// Such as `9.0`.
    pub compute_capability: String,
    /// How many SMs it has.
    pub sms: i32,
    /// All of its memory.
    pub memory_mib: usize,
    /// Whether several processes may use it at once.
    pub shareable: bool,
    /// The other GPUs whose memory it can reach.
    pub peers: Vec<usize>,
}

impl Driver {
    /// An error that says why, if there is no usable GPU.
    pub fn load() -> Result<Self> {
        driver::start().map(|version| Self { version })
    }

    /// The newest CUDA that it supports, such as `13.0`.
    pub fn version(&self) -> Result<String> {
        let version = self.version;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    fn devices(&self) -> Result<Vec<CUdevice>> {
        // SAFETY: the outputs are integers.
        unsafe {
            (0..output(|count| driver!(cuDeviceGetCount(count)))?)
                .map(|ordinal| output(|device| driver!(cuDeviceGet(device, ordinal))))
                .collect()
        }
    }

    /// How many GPUs the process sees.
    pub fn gpu_count(&self) -> Result<usize> {
        Ok(self.devices()?.len())
    }

    /// The GPUs that the process sees, by ordinal.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        let devices = self.devices()?;
        let describe = |&device: &CUdevice| {
            // SAFETY: the output is an integer.
            let bytes = unsafe { output(|bytes| driver!(cuDeviceTotalMem_v2(bytes, device)))? };
            // SAFETY: the output is an integer.
            let reaches = |other| unsafe {
                output(|answer| driver!(cuDeviceCanAccessPeer(answer, device, other))) == Ok(1)
            };
            let is_peer =
                |&ordinal: &usize| devices[ordinal] != device && reaches(devices[ordinal]);
            let capability = identity(device)?.capability;
            Ok(Gpu {
                name: name(device)?,
                compute_capability: format!("{}.{}", capability / 10, capability % 10),
                sms: attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.cast_signed(),
                memory_mib: bytes >> 20,
                shareable: attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? == 0,
                peers: (0..devices.len()).filter(is_peer).collect(),
            })
        };
        devices.iter().map(describe).collect()
    }

    /// Which GPUs those are.
    pub fn identities(&self) -> Result<Vec<GpuIdentity>> {
        self.devices()?.into_iter().map(identity).collect()
    }

    /// What all processes have taken of the current context's GPU.
    pub fn used_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the outputs are integers.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(total - free)
    }
}
