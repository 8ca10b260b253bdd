//! The CUDA device, on the driver API. Copy engines move the data.

mod address_range;
mod context;
mod copies;
mod device;
mod driver;
mod graph;
mod inventory;
mod jit;
mod memory;
mod multicast;
mod side_channel;
mod signals;
mod tensor_map;

pub use context::{current_context, thread_context};
pub(crate) use device::CudaDevice;
pub use inventory::{Driver, Gpu};
pub use jit::compiler_messages;
