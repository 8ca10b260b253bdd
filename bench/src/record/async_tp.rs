//! The result for one of PyTorch's fused async-TP ops.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Conditions;
use crate::case::{Dtype, Layout, Op};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "suite", rename = "async-tp")]
pub struct AsyncTp {
    pub name: String,
    pub op: Op,
    /// Whether an all-gather also returns the gathered rows, as training needs.
    pub returns_a: bool,
    pub layout: Layout,
    pub ranks: u32,
    pub dtype: Dtype,
    pub tokens: u32,
    pub m: u32,
    pub k: u32,
    #[serde(flatten)]
    pub conditions: Conditions,
    pub gemm_us: Option<f64>,
    pub link_us: Option<f64>,
    /// PyTorch's pipeline.
    pub pipeline_us: Option<f64>,
    /// PyTorch's one kernel that waits for its input, where it offers that.
    pub native_us: Option<f64>,
    /// The slower of two ranks.
    pub ours_us: Option<f64>,
    pub ours_cpu_us: Option<f64>,
    pub samples: u32,
    pub notes: Vec<String>,
    pub errors: Vec<String>,
}

impl AsyncTp {
    pub fn floor_us(&self) -> Option<f64> {
        Some(self.gemm_us?.max(self.link_us?))
    }

    /// The faster of PyTorch's two ways.
    pub fn theirs_us(&self) -> Option<f64> {
        Some(self.pipeline_us?.min(self.native_us.unwrap_or(f64::MAX)))
    }

    /// The op, and whether it returns the gathered rows.
    pub fn kind(&self) -> String {
        format!("{}{}", self.op, if self.returns_a { " + A" } else { "" })
    }
}

impl fmt::Display for AsyncTp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, ranks, dtype, tokens) = (&self.name, self.ranks, self.dtype, self.tokens);
        write!(
            f,
            "{name} {}, P={ranks}, {dtype}, {tokens} tokens",
            self.kind()
        )
    }
}
