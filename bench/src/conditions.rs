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

impl LinkModel {
    /// The end of a `model-link` request; `bench/cpp/link.h` has the fields, and `docs/benchmarks.md`
    /// the reasons for the values. The harsh link's traffic takes three more launches for each copy.
    pub fn words(self, may_have_traffic: bool) -> String {
        let (copy_us, batched_us, skew_us) = match self {
            Self::Harsh => (0.35, 1.1, 20.0),
            Self::Plain | Self::Shared => (0.0, 0.0, 0.0),
        };
        let traffic = u8::from(self == Self::Harsh && may_have_traffic);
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

impl Link {
    pub const fn plain(link_gbps: f64) -> Self {
        Self::Modelled {
            link_gbps,
            link_model: LinkModel::Plain,
        }
    }

    /// The speed of a modelled link.
    pub fn gbps(self) -> Option<f64> {
        match self {
            Self::Modelled { link_gbps, .. } => Some(link_gbps),
            Self::Real | Self::SharedGpu => None,
        }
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
            Self::SharedGpu => write!(f, "ranks share a GPU, so calls' times mean nothing"),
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
        let load = self.load.map_or(String::new(), |load| format!("{load}, "));
        let plural = if self.connections == 1 { "" } else { "s" };
        format!(
            "{load}{}, {} connection{plural}",
            self.mode, self.connections
        )
    }
}
