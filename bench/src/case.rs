//! What one row of the benchmark measures.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::layers::Set;
use crate::record::LinkModel;

/// Displays a variant by its name in the JSON, which is also its name in a worker's requests.
macro_rules! display_as_serialized {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_serialized!(Suite, Op, Dtype, Mode, Layout, Set, LinkModel);

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Suite {
    Ring,
    Pipeline,
    Bulk,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    #[serde(rename = "AG")]
    Gather,
    #[serde(rename = "RS")]
    Scatter,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    Bf16,
    Fp16,
    Fp8,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        if self == Self::Fp8 { 1 } else { 2 }
    }
}

/// Whether A and B are transposed. FP8 operands are always given as TN, as TE gives them on Hopper.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// A forward pass.
    #[default]
    TN,
    /// The gradient of the input.
    NN,
    /// The gradient of the weight.
    NT,
}

impl Layout {
    pub fn is_forward(self) -> bool {
        self == Self::TN
    }
}

/// How calls are launched.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Each call is launched from the CPU
    Eager,
    /// One call is captured in a CUDA graph and replayed
    Graph,
}

/// One row: D `[tokens, m]` = B `[tokens, k]` x A, and a collective. In the bulk suite, NN and NT
/// stand for the two backward GEMMs of that one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub suite: Suite,
    /// Its set, unless that is the standard one. Each set has means of its own.
    #[serde(default)]
    pub set: Option<Set>,
    pub name: String,
    pub op: Op,
    #[serde(default)]
    pub layout: Layout,
    pub ranks: u32,
    pub dtype: Dtype,
    pub tokens: u32,
    pub m: u32,
    pub k: u32,
}

impl Case {
    /// The request that has a worker make this row's operands.
    pub fn shape_request(&self) -> String {
        format!(
            "shape {} {} {} {} {} {} {} {}",
            self.suite, self.op, self.ranks, self.dtype, self.tokens, self.m, self.k, self.layout
        )
    }

    /// The rows with which it shares a table and means, such as "ring (backward)".
    pub fn group(&self) -> String {
        match self.set {
            Some(set) => format!("{} ({set})", self.suite),
            None => self.suite.to_string(),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}, P={}, {}, {} tokens",
            self.name, self.op, self.ranks, self.dtype, self.tokens
        )
    }
}
