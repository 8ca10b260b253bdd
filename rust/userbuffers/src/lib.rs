//! Buffers and signals shared between the ranks of a group.
//!
//! A [`Group`] holds what one rank's objects have in common, the watchdog above all. A [`Window`] is
//! one buffer on every rank, set up through the caller's [`Bootstrap`], with the flags by which the
//! ranks signal each other.
//!
//! Each module uses only those to its right:
//!
//! ```text
//! growing > window > setup > group, registry > watchdog > signals, nccl, staging, process, trust, settings
//! ```
//!
//! This crate serves `te-overlap`, which re-exports what programs may rely on.

mod group;
mod growing;
mod hardware;
mod identity;
mod logging;
mod nccl;
mod process;
mod registry;
mod settings;
mod setup;
mod signals;
mod staging;
mod trust;
mod variables;
mod watchdog;
mod window;

pub use group::Group;
pub use growing::GrowingMemory;
pub use hardware::gpu_links;
pub use identity::Identity;
pub use logging::start_log;
pub use nccl::{Communicator, Nccl};
pub use registry::name_buffer;
pub use settings::{Backend, FirstContact, GemmChoice, OnFailure, Settings, SharingChoice};
pub use setup::bootstrap::{Bootstrap, MAX_BOOTSTRAP_RANKS};
pub use setup::path::Path;
pub use setup::rendezvous::{agree, refuse};
pub use signals::call_id::CallId;
pub use signals::page::{MAX_GIVE_UPS, UNEQUAL_SCALES};
pub use signals::wait_word::MAX_RANKS;
pub use staging::borrower::{LoanTurn, StagingBorrower, StagingLoan};
pub use staging::space::Staging;
pub use staging::turns::Turn;
pub use staging::turns::Turns;
pub use window::Window;
