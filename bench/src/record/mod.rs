//! The results, as `--json` prints them. Times are medians in microseconds, and null if not measured.
//!
//! Saved files must keep opening, so no key may change, and a new one needs a default.

mod async_tp;
mod whole_layer;

use std::cmp::Ordering;
use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::case::{Case, Mode, Suite};
use crate::fit::Timings;
use crate::te_options::TeOptions;
pub use async_tp::AsyncTp;
pub use whole_layer::{Bracket, Setting, SettingName, WholeLayer};

/// What a modelled link does, apart from taking time for each byte.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkModel {
    /// Nothing
    #[default]
    Plain,
    /// Slower copies, late peers, and incoming memory traffic
    Harsh,
    /// A copy across d places takes d times as long, as between two PCIe sockets
    Shared,
}

/// Whether the harsh link has its incoming traffic, which takes three more launches for each copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Affordable,
    /// The CPU's time counts, and would be the model's.
    TooCostly,
}

impl LinkModel {
    /// The end of a `model-link` request; `bench/cpp/peer_link.h` has the fields, and
    /// `docs/benchmarks.md` the reasons for the values.
    pub fn words(self, traffic: Traffic) -> String {
        let (copy_us, batched_us, skew_us) = match self {
            Self::Harsh => (0.35, 1.1, 20.0),
            Self::Plain | Self::Shared => (0.0, 0.0, 0.0),
        };
        let traffic = u8::from(self == Self::Harsh && traffic == Traffic::Affordable);
        let shared = u8::from(self == Self::Shared);
        format!("{copy_us} {batched_us} {skew_us} {traffic} {shared}")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "link", rename_all = "kebab-case")]
pub enum Link {
    /// One rank runs, and its peers mirror it.
    Modelled {
        link_gbps: f64,
        #[serde(default)]
        link_model: LinkModel,
    },
    /// Each rank has a GPU.
    Real,
    /// Real ranks on too few GPUs.
    SharedGpu,
}

/// The conditions of a measurement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    pub card: String,
    #[serde(flatten)]
    pub link: Link,
    pub connections: u32,
    pub mode: Mode,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    #[serde(flatten)]
    pub conditions: Conditions,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    pub gemm_us: Option<f64>,
    pub link_us: Option<f64>,
    /// With its default options.
    pub te_us: Option<f64>,
    /// With the fastest of `te_candidates`.
    pub te_best_us: Option<f64>,
    pub te_best_options: Option<TeOptions>,
    /// The slower of `by_rank`, whose schedule and prediction follow.
    pub ours_us: Option<f64>,
    pub schedule: Option<String>,
    pub predicted_us: Option<f64>,
    pub te_cpu_us: Option<f64>,
    pub ours_cpu_us: Option<f64>,
    pub samples: u32,
    /// The rate of copies: to the host if the link is modelled, else to the next rank.
    pub copy_gbps: Option<f64>,
    /// The slower of the ranks' fastest schedules.
    pub best_us: Option<f64>,
    pub best_schedule: Option<String>,
    /// With real ranks, whether the results agree with stock TE's.
    pub agrees: Option<bool>,
    pub by_rank: Vec<Timing>,
    pub candidates: Vec<Timing>,
    pub te_candidates: Vec<Trial>,
    pub notes: Vec<String>,
    pub errors: Vec<String>,
}

/// Stock TE with one set of options.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Trial {
    #[serde(flatten)]
    pub options: TeOptions,
    pub measured_us: f64,
    pub samples: usize,
}

impl Trial {
    pub fn by_time(&self, other: &Self) -> Ordering {
        self.measured_us.total_cmp(&other.measured_us)
    }
}

/// One schedule on one rank.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Timing {
    pub rank: u32,
    /// The candidate that was forced, if any, and how many the planner has.
    pub index: Option<u32>,
    pub of: u32,
    pub schedule: Option<String>,
    pub predicted_us: Option<f64>,
    pub measured_us: f64,
    pub samples: usize,
}

/// The GPU memory that Megatron's twelve objects take on a rank.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "suite", rename = "memory")]
pub struct Memory {
    pub ranks: u32,
    pub tokens: u32,
    pub hidden: u32,
    pub te_bytes: Option<u64>,
    pub ours_bytes: Option<u64>,
    pub errors: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum Record {
    Row(Box<Row>),
    Memory(Memory),
    Layer(Box<WholeLayer>),
    Fit(Timings),
    AsyncTp(Box<AsyncTp>),
}

impl Row {
    pub fn floor_us(&self) -> Option<f64> {
        Some(self.figures.gemm_us?.max(self.figures.link_us?))
    }

    pub fn no_overlap_us(&self) -> Option<f64> {
        Some(self.figures.gemm_us? + self.figures.link_us?)
    }

    /// The model cannot pace TE's pipeline and bulk kernels, so a link that is the limit holds
    /// only te-overlap back.
    pub fn flatters_te(&self) -> bool {
        matches!(self.conditions.link, Link::Modelled { .. })
            && self.case.suite != Suite::Ring
            && self.figures.link_us > self.figures.gemm_us
    }

    /// TE's time, where it can be compared.
    pub fn fair_te_us(&self) -> Option<f64> {
        self.figures.te_us.filter(|_| !self.flatters_te())
    }

    /// Tuned TE's time, where it can be compared.
    pub fn fair_te_best_us(&self) -> Option<f64> {
        self.figures.te_best_us.filter(|_| !self.flatters_te())
    }
}

impl Conditions {
    /// Such as "8 connections, eager".
    pub fn launch(&self) -> String {
        let plural = if self.connections == 1 { "" } else { "s" };
        format!("{} connection{plural}, {}", self.connections, self.mode)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Modelled {
                link_gbps,
                link_model: LinkModel::Plain,
            } => write!(f, "one GPU, link modelled at {link_gbps} GB/s"),
            Self::Modelled {
                link_gbps,
                link_model,
            } => write!(f, "one GPU, {link_model} link modelled at {link_gbps} GB/s"),
            Self::Real => write!(f, "a GPU a rank, real links"),
            Self::SharedGpu => write!(f, "ranks share a GPU, so the times mean nothing"),
        }
    }
}

impl Record {
    pub fn errors(&self) -> &[String] {
        match self {
            Self::Row(row) => &row.figures.errors,
            Self::Memory(memory) => &memory.errors,
            Self::Layer(layer) => &layer.errors,
            Self::Fit(timings) => &timings.errors,
            Self::AsyncTp(row) => &row.errors,
        }
    }

    pub fn to_line(&self) -> String {
        serde_json::to_string(self).expect("all keys of a record are strings")
    }

    pub fn from_json(value: Value) -> serde_json::Result<Self> {
        match value["suite"].as_str() {
            Some("memory") => serde_json::from_value(value).map(Self::Memory),
            Some("layer") => serde_json::from_value(value).map(Self::Layer),
            Some("async-tp") => serde_json::from_value(value).map(Self::AsyncTp),
            Some("fit") => serde_json::from_value(value).map(Self::Fit),
            _ => serde_json::from_value(value).map(Self::Row),
        }
    }
}
