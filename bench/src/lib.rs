//! The benchmark, which times te-overlap beside stock Transformer Engine (TE).
//!
//! The samples come from worker processes (`bench/cpp`), which drive TE's C++ classes or its PyTorch
//! modules. This crate has the Rust on both sides of them. `docs/benchmarks.md` has the method.
//!
//! ```text
//! in `te-overlap bench`:  args -> measure -> record -> saved (JSON lines), report (tables, chart, fit)
//!                                    |
//!                                 requests
//!                                    v
//! in a worker:            TE's classes -> te-overlap -> link_model, which stands in for the peers
//! ```
#![deny(unsafe_code)]

#[cfg(feature = "command")]
mod args;
#[cfg(feature = "command")]
mod case;
#[cfg(feature = "command")]
mod command;
#[cfg(feature = "command")]
mod error;
#[cfg(feature = "command")]
mod fit;
#[cfg(feature = "command")]
mod layers;
#[allow(unsafe_code, reason = "it implements a device")]
mod link_model;
#[cfg(feature = "command")]
mod measure;
#[cfg(feature = "command")]
mod models;
#[cfg(feature = "command")]
mod record;
#[cfg(feature = "command")]
mod report;
#[cfg(feature = "command")]
mod saved;
#[cfg(feature = "command")]
mod stats;
#[cfg(feature = "command")]
mod te_options;

#[cfg(feature = "bridge")]
use te_overlap_bridge as _;
#[cfg(feature = "command")]
pub use {args::Args, command::run};
