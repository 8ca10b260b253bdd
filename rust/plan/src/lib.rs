//! Plans for overlapping communication with GEMMs, as plain data.
//!
//! A [`Problem`] says what one rank has to do. The cost model picks a [`Schedule`] for it on some
//! [`Hardware`], and a planner turns both into a [`Plan`]. [`verify`] checks all ranks' plans
//! together. Nothing here does I/O or reads a clock, so equal inputs give equal plans.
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

mod builder;
mod display;
mod hardware;
mod plan;
mod planners;
mod problem;
mod schedule;
mod timeline;
mod tune;
mod verify;

pub use hardware::Hardware;
pub use plan::{Action, BATCH_COPIES, Lane, Phase, Plan, Region, Space, Step};
pub use problem::{Grain, Operation, Problem, Transport};
pub use schedule::Schedule;
pub use timeline::Timeline;
pub use verify::{Violation, verify};
