//! The conditions under which a row is measured.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Each call is launched from the CPU
    Eager,
    /// The work is captured in a CUDA graph and replayed
    Graph,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Load {
    /// One step, queued while the GPU rests: neither the CPU nor the power limit holds it up
    Rested,
    /// Steps with no pause, as in training
    Sustained,
}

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

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "link", rename_all = "kebab-case")]
pub enum Link {
    /// One rank runs, and its peers mirror it.
    Modelled {
        #[serde(rename = "link_gbps")]
        gbps: f64,
        #[serde(rename = "link_model", default)]
        model: LinkModel,
    },
    /// Each rank has a GPU.
    Real,
    /// Real ranks on too few GPUs.
    SharedGpu,
}

impl Link {
    /// The request that has a worker make it. `bench/cpp/link.h` has the fields, and `docs/benchmarks.md`
    /// the reasons for the values. The harsh link's traffic takes three more launches for each copy.
    pub fn request(self, may_have_traffic: bool) -> String {
        let Self::Modelled { gbps, model } = self else {
            return "real-link".to_owned();
        };
        let (copy_us, batched_us, skew_us, traffic) = match model {
            LinkModel::Harsh => (0.35, 1.1, 20.0, u8::from(may_have_traffic)),
            LinkModel::Plain | LinkModel::Shared => (0.0, 0.0, 0.0, 0),
        };
        let shared = u8::from(model == LinkModel::Shared);
        format!("model-link {gbps} {copy_us} {batched_us} {skew_us} {traffic} {shared}")
    }

    /// The speed of a modelled link.
    pub fn gbps(self) -> Option<f64> {
        match self {
            Self::Modelled { gbps, .. } => Some(gbps),
            Self::Real | Self::SharedGpu => None,
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Modelled { gbps, model } => match model {
                LinkModel::Plain => write!(f, "one GPU, link modelled at {gbps} GB/s"),
                _ => write!(f, "one GPU, {model} link modelled at {gbps} GB/s"),
            },
            Self::Real => write!(f, "a GPU a rank, real links"),
            Self::SharedGpu => write!(f, "ranks share a GPU, so the times mean nothing"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    #[serde(flatten)]
    pub link: Link,
    pub connections: u32,
    pub mode: Mode,
    /// `None` in a run that was saved before the link paced TE's pipeline and bulk kernels.
    pub load: Option<Load>,
}

impl Conditions {
    /// Such as "sustained, eager, 8 connections".
    pub fn launch(&self) -> String {
        let (mode, count) = (self.mode, self.connections);
        let load = self.load.map_or(String::new(), |load| format!("{load}, "));
        let plural = if count == 1 { "" } else { "s" };
        format!("{load}{mode}, {count} connection{plural}")
    }
}
