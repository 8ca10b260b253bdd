//! The CUDA device, on the driver API. Copy engines move the data.

mod address_range;
mod batch;
mod context;
mod device;
mod driver;
mod graph;
mod inventory;
mod jit;
mod memory;
mod multicast;
mod nvml;
mod pitched;
mod side_channel;
mod signals;
mod tensor_map;

pub use context::{current_context, thread_context};
pub(crate) use device::CudaDevice;
pub use inventory::{Driver, Gpu};
