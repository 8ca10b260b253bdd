//! Buffers and signals shared between the ranks of a group.
//!
//! A [`Group`] holds what one rank's windows have in common, the watchdog above all. A [`Window`] is
//! one buffer on every rank, set up through the caller's [`Bootstrap`], with the flags by which the
//! ranks signal each other.
//!
//! Each module uses only those to its right:
//!
//! ```text
//! growing > window > setup > group, registry > watchdog > signals, nccl, process, trust, config
//! ```
//!
//! This crate serves `te-overlap`, which re-exports what programs may rely on.

mod config;
mod group;
mod growing;
mod hardware;
mod identity;
mod nccl;
mod process;
mod registry;
mod setup;
mod signals;
mod trust;
mod variables;
mod watchdog;
mod window;

pub use config::{Backend, Config, FirstContact, MIN_RATE, OnFailure, SharingChoice};
pub use group::Group;
pub use growing::GrowingMemory;
pub use hardware::{gpu_links, hardware_of};
pub use identity::{Identity, host_name, launchers_rank};
pub use nccl::{Communicator, Nccl};
pub use setup::bootstrap::{Bootstrap, MAX_BOOTSTRAP_RANKS};
pub use setup::path::Path;
pub use setup::rendezvous::{agree, refuse};
pub use signals::call_id::CallId;
pub use signals::page::UNEQUAL_SCALES;
pub use signals::wait_word::MAX_RANKS;
pub use variables::{DEFAULT_TIMEOUT, Variables, environment};
pub use watchdog::TICK;
pub use watchdog::tags::Tag;
pub use watchdog::waits::{Delay, Waits};
pub use window::Window;
