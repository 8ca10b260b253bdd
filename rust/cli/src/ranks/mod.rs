//! Runs a job on several ranks, each a process of this program.
//!
//! A rank's standard input is a socket to the parent, which serves the all-gather, collects reports
//! and kills every rank as soon as one fails.

mod child;
mod parent;
mod wire;

use clap::builder::RangedU64ValueParser;
use serde::{Deserialize, Serialize};
use te_overlap_userbuffers::MAX_RANKS;

use crate::{selftest, soak};
pub use child::{Peers, serve};

/// What the ranks do.
#[derive(Clone, Serialize, Deserialize)]
pub enum Job {
    Selftest(selftest::Job),
    Soak(soak::Job),
}

#[derive(Serialize, Deserialize)]
struct Order {
    rank: usize,
    ranks: usize,
    job: Job,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    /// CUDA if there is a GPU, otherwise the host
    Auto,
    /// One rank on each GPU, wrapping round if there are fewer
    Cuda,
    /// The CPU, with threads for streams
    Host,
}

/// How ranks are started.
#[derive(Clone, Copy, clap::Args)]
pub struct Launcher {
    /// The number of ranks, each a process
    #[arg(long, default_value_t = 2, value_parser = rank_count())]
    pub ranks: usize,

    /// Where they run [default: $TE_OVERLAP_DEVICE, or auto]
    #[arg(long)]
    pub device: Option<DeviceChoice>,

    /// Give up when no rank has got any further for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 180, value_parser = crate::positive())]
    pub timeout: usize,
}

pub fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MAX_RANKS as u64).into()
}
