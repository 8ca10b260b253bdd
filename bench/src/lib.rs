//! The benchmark, which times te-overlap beside stock Transformer Engine (TE) and beside no overlap.
//!
//! The samples come from worker processes, in `bench/cpp` and `bench/python`. This crate has the Rust
//! on both sides of them. `docs/benchmarks.md` has the method.
//!
//! ```text
//! in `te-overlap bench`:  args -> rows -> measure -> record -> saved (JSON lines), report (text, chart)
//!                                            |
//!                                     requests, by `workers`
//!                                            v
//! in a worker:            an interface -> te-overlap -> mirror, which stands in for the peers
//! ```
#![deny(unsafe_code)]

#[cfg(feature = "command")]
mod args;
#[cfg(feature = "command")]
mod case;
#[cfg(feature = "command")]
mod command;
#[cfg(feature = "command")]
mod conditions;
#[cfg(feature = "command")]
mod fit;
#[cfg(feature = "command")]
mod measure;
#[allow(unsafe_code, reason = "it implements a device")]
mod mirror;
#[cfg(feature = "command")]
mod record;
#[cfg(feature = "command")]
mod report;
#[cfg(feature = "command")]
mod rows;
#[cfg(feature = "command")]
mod saved;
#[cfg(feature = "command")]
mod stats;
#[cfg(feature = "command")]
mod te_options;
#[cfg(feature = "command")]
mod workers;

#[cfg(feature = "bridge")]
use te_overlap_bridge as _;
#[cfg(feature = "command")]
pub use {args::Args, command::progress, command::run, report::Svg};
