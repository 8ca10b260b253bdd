//! Plans for overlapping communication with GEMMs, as plain data.
//!
//! A [`Problem`] says what one rank has to do. The cost model picks a [`Schedule`] for it on some
//! [`Hardware`], and a planner turns both into a [`Plan`]: a list of [`Step`]s, each of which
//! declares its [`Effect`]s. [`verify()`] checks all ranks' plans together. Nothing here does I/O or
//! reads a clock, so equal inputs give equal plans.
//!
//! ```
//! use te_overlap_plan::{Hardware, Operation, Plan, Problem, verify};
//!
//! let plans: Vec<Plan> = (0..4)
//!     .map(|rank| Problem::bf16(Operation::GatherGemm, rank, 4, 4096, 1024, 2048))
//!     .map(|problem| Plan::best(&problem, &Hardware::H100))
//!     .collect();
//! verify(&[&plans, &plans, &plans])?;
//! # Ok::<(), te_overlap_plan::Violation>(())
//! ```
#![forbid(unsafe_code)]
// A new kind of step must not compile until every match says what to do with it.
#![warn(
    clippy::wildcard_enum_match_arm,
    clippy::match_wildcard_for_single_variants
)]

// In layers: a module uses only those above it.

// What a plan is.
mod fused_kernel;
mod slots;

mod problem;

mod fused;
mod spaces;

mod plan;
mod schedule;

mod display;
mod effects;

// How one is made.
mod cost;
mod ring_chunks;

mod topology;

mod builder;

mod handshake;

mod planners;

mod tune;

// How it is checked.
mod verify;

pub use cost::{Fit, Hardware, Overheads, Timeline};
pub use effects::{Effect, Flag, FlagKind, Formula};
pub use fused::{FusedGemm, InputChunk, SlotRows, TileGroup, Tiling};
pub use fused_kernel::{Fusable, FusedKernel, KernelCosts};
pub use plan::{Action, BATCH_COPIES, Lane, Phase, Plan, RowCopy, Step, StepId};
pub use problem::{Grain, LocalWork, Operation, Problem};
pub use problem::{Scales, TailBasis, Transport};
pub use schedule::Schedule;
pub use slots::{Peers, Slots};
pub use spaces::{Region, Space};
pub use topology::{AllGather, BusId, GpuLinks, Machine, OtherGpu, Pcie, PciePath, Topology};
pub use verify::{Violation, check_bounds, verify, verify_alone, verify_interleaved};
