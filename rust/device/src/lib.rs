//! Streams, memory, events and kernels, on CUDA or on the host.
//!
//! A [`Device`] queues work on streams. It knows nothing of groups or their protocol. A [`Kernel`]
//! is CUDA C++ that NVRTC compiles, with a *host twin* that does the same on the CPU.
//!
//! This crate serves `te-overlap`, which re-exports what programs may rely on.

mod cuda;
mod device;
mod dtype;
mod error;
mod forward;
mod host;
pub mod host_memory;
mod identity;
mod kernel;
mod kernels;
mod library;
mod mapping;
mod memory;
mod open;
mod stream;
mod turns;

pub use cuda::{Driver, Gpu, compiler_messages, current_context, thread_context};
pub use device::{AddressRange, OpenMulticast, PitchedTransfer, Transfer};
pub use device::{Device, DeviceInfo, Graph, Multicast, Reach, SideChannel, SignalOp};
pub use dtype::DType;
pub use error::{Error, Result};
pub use host::futex;
pub use identity::{DeviceId, DeviceKind, GpuIdentity};
pub use kernel::{Argument, Define, Grid, HostTwin, Kernel, Launcher};
pub use kernel::{Program, Source, TensorMap, TiledTensor, Variant};
pub use kernels::{Compare, Finding, FindingWords, Magnitudes, Rounding, Tolerance, Values};
pub use kernels::{CompareScales, CopyColumns, FoldMax, HostOnly, Increment, Poison};
pub use kernels::{ExchangeWords, PeerWords};
pub use kernels::{ScaleFromAmax, Sum};
pub use library::Library;
pub use mapping::{Mapping, Word};
pub use memory::{Address, Handle, Memory, Sharing};
pub use open::{open_device, open_host};
pub use stream::{Event, OwnedStream, Stream};
pub use turns::{Turn, Turns};

/// Locks a mutex even if a thread has panicked while holding it. A panic in a call is reported as an
/// error, and destructors and the watchdog must still run afterwards.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
