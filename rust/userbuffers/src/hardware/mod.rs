//! What the planner is told of a device and its links.

mod nvml;

use te_overlap_device::{DeviceInfo, DeviceKind};
use te_overlap_plan::Hardware;

pub use nvml::gpu_links;

/// The device, on the link that is usual for its generation.
pub fn hardware_of(info: &DeviceInfo) -> Hardware {
    match info.gpu.as_ref().filter(|_| info.kind == DeviceKind::Cuda) {
        Some(gpu) => Hardware::of_gpu(&info.name, gpu.capability / 10, info.sms, info.memory_gbps),
        None => Hardware::host(info.sms),
    }
}
