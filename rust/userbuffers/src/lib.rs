//! Buffers and signals shared between the ranks of a group.
//!
//! A [`Device`] queues work on CUDA or on the host. A [`Group`] holds what one rank's objects have
//! in common, the watchdog above all. A [`Window`] is one buffer on every rank, set up through the
//! caller's [`Bootstrap`], with the flags by which the ranks signal each other.
//!
//! This crate serves `te-overlap`, which re-exports what programs may rely on.

mod board;
mod cuda;
mod device;
mod dtype;
mod error;
mod group;
mod handle;
mod host;
mod library;
mod logging;
mod mapping;
mod nccl;
mod post;
mod process;
mod progress;
mod settings;
mod setup;
mod staging;
mod watchdog;
mod window;
mod wrapper;

pub use device::open_device;
pub use device::{Device, DeviceInfo, DeviceKind, Multicast, Reach, SignalOp, Sum, Transfer};
pub use dtype::DType;
pub use error::{Error, Result};
pub use group::{Group, MAX_RANKS};
pub use handle::{Address, Event, Handle, Memory, OwnedStream, Sharing, Stream};
pub use library::Library;
pub use logging::start_log;
pub use mapping::Mapping;
pub use nccl::{Communicator, Nccl};
pub use progress::Call;
pub use settings::{Backend, OnFailure, Settings, SharingChoice};
pub use setup::{Bootstrap, MAX_BOOTSTRAP_RANKS, Path, agree, refuse};
pub use staging::{Staging, Turn};
pub use window::Window;

pub use cuda::current_context;
