//! The layers that rows are made from: those of public models, and the user's own.

use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::case::Dtype::{self, Bf16, Fp8};
use crate::case::Layout::{self, NN, NT, TN};
use crate::case::Op::{self, Gather, Scatter};
use crate::case::Suite;
use crate::error::Error;
use Suites::{All, BulkOnly, RingOnly};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Set {
    /// GPT-3 175B, Llama-3 70B and Llama-3 8B
    Standard,
    /// Other models, sizes and token counts, to judge the cost model on
    HeldOut,
    /// The NN and NT GEMMs of a backward pass
    Backward,
    /// Bulk rows whose link outlasts the GEMM
    LinkBound,
}

/// A linear layer before it is shared out. With [`Op::Gather`] it maps `hidden` to `width`, and
/// with [`Op::Scatter`] back.
#[derive(Debug, Clone)]
pub struct Layer {
    pub name: String,
    op: Op,
    hidden: u32,
    width: u32,
    pub ranks: u32,
    pub dtype: Dtype,
    pub tokens: u32,
    pub layout: Layout,
    suites: Suites,
}

/// The suites that take a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Suites {
    All,
    /// Its GEMM is too short to hide the link, which the other suites need to be fair to TE.
    RingOnly,
    /// A bulk reduce-scatter runs beside a wgrad, a bulk all-gather beside a dgrad, and either beside
    /// a forward GEMM.
    BulkOnly,
}

/// One rank's part of a layer's weight, `[m, k]`.
pub struct Shard {
    pub m: u32,
    pub k: u32,
}

impl Set {
    pub fn layers(self) -> Vec<Layer> {
        match self {
            Self::Standard => standard(),
            Self::HeldOut => held_out(),
            Self::Backward => backward(),
            Self::LinkBound => link_bound(),
        }
    }
}

#[rustfmt::skip]
fn standard() -> Vec<Layer> {
    vec![
        Layer { name: "GPT-3 175B fc1".into(), op: Gather, hidden: 12288, width: 49152, ranks: 8, dtype: Bf16, tokens: 2048, suites: All, layout: TN },
        Layer { name: "GPT-3 175B fc2".into(), op: Scatter, hidden: 12288, width: 49152, ranks: 8, dtype: Bf16, tokens: 2048, suites: All, layout: TN },
        Layer { name: "GPT-3 175B fc1".into(), op: Gather, hidden: 12288, width: 49152, ranks: 8, dtype: Bf16, tokens: 8192, suites: All, layout: TN },
        Layer { name: "GPT-3 175B fc2".into(), op: Scatter, hidden: 12288, width: 49152, ranks: 8, dtype: Bf16, tokens: 8192, suites: All, layout: TN },
        Layer { name: "Llama-3 70B qkv".into(), op: Gather, hidden: 8192, width: 10240, ranks: 8, dtype: Bf16, tokens: 8192, suites: RingOnly, layout: TN },
        Layer { name: "Llama-3 70B proj".into(), op: Scatter, hidden: 8192, width: 8192, ranks: 8, dtype: Bf16, tokens: 8192, suites: RingOnly, layout: TN },
        Layer { name: "Llama-3 70B fc1".into(), op: Gather, hidden: 8192, width: 57344, ranks: 8, dtype: Bf16, tokens: 8192, suites: All, layout: TN },
        Layer { name: "Llama-3 70B fc2".into(), op: Scatter, hidden: 8192, width: 28672, ranks: 8, dtype: Bf16, tokens: 8192, suites: All, layout: TN },
        Layer { name: "Llama-3 70B fc1".into(), op: Gather, hidden: 8192, width: 57344, ranks: 8, dtype: Bf16, tokens: 1024, suites: All, layout: TN },
        Layer { name: "Llama-3 70B fc2".into(), op: Scatter, hidden: 8192, width: 28672, ranks: 8, dtype: Bf16, tokens: 1024, suites: All, layout: TN },
        Layer { name: "Llama-3 70B fc1".into(), op: Gather, hidden: 8192, width: 57344, ranks: 8, dtype: Fp8, tokens: 8192, suites: RingOnly, layout: TN },
        Layer { name: "Llama-3 70B fc2".into(), op: Scatter, hidden: 8192, width: 28672, ranks: 8, dtype: Fp8, tokens: 8192, suites: RingOnly, layout: TN },
        Layer { name: "Llama-3 70B fc1".into(), op: Gather, hidden: 8192, width: 57344, ranks: 4, dtype: Bf16, tokens: 4096, suites: All, layout: TN },
        Layer { name: "Llama-3 70B fc2".into(), op: Scatter, hidden: 8192, width: 28672, ranks: 4, dtype: Bf16, tokens: 4096, suites: All, layout: TN },
        Layer { name: "Llama-3 8B fc1".into(), op: Gather, hidden: 4096, width: 28672, ranks: 2, dtype: Bf16, tokens: 8192, suites: All, layout: TN },
        Layer { name: "Llama-3 8B fc2".into(), op: Scatter, hidden: 4096, width: 14336, ranks: 2, dtype: Bf16, tokens: 8192, suites: All, layout: TN },
    ]
}

#[rustfmt::skip]
fn held_out() -> Vec<Layer> {
    vec![
        Layer { name: "Llama-3 405B qkv".into(), op: Gather, hidden: 16384, width: 18432, ranks: 8, dtype: Bf16, tokens: 4096, suites: RingOnly, layout: TN },
        Layer { name: "Llama-3 405B proj".into(), op: Scatter, hidden: 16384, width: 16384, ranks: 8, dtype: Bf16, tokens: 4096, suites: RingOnly, layout: TN },
        Layer { name: "Llama-3 405B fc1".into(), op: Gather, hidden: 16384, width: 106496, ranks: 8, dtype: Fp8, tokens: 4096, suites: RingOnly, layout: TN },
        Layer { name: "Llama-3 405B fc2".into(), op: Scatter, hidden: 16384, width: 53248, ranks: 8, dtype: Fp8, tokens: 4096, suites: RingOnly, layout: TN },
        Layer { name: "Qwen2 72B fc1".into(), op: Gather, hidden: 8192, width: 59136, ranks: 8, dtype: Bf16, tokens: 3072, suites: All, layout: TN },
        Layer { name: "Qwen2 72B fc2".into(), op: Scatter, hidden: 8192, width: 29568, ranks: 8, dtype: Bf16, tokens: 3072, suites: All, layout: TN },
        Layer { name: "Gemma-2 27B fc1".into(), op: Gather, hidden: 4608, width: 73728, ranks: 4, dtype: Bf16, tokens: 6144, suites: All, layout: TN },
        Layer { name: "Gemma-2 27B fc2".into(), op: Scatter, hidden: 4608, width: 36864, ranks: 4, dtype: Bf16, tokens: 6144, suites: All, layout: TN },
        Layer { name: "NeoX 20B qkv".into(), op: Gather, hidden: 6144, width: 18432, ranks: 8, dtype: Bf16, tokens: 16384, suites: RingOnly, layout: TN },
        Layer { name: "NeoX 20B proj".into(), op: Scatter, hidden: 6144, width: 6144, ranks: 8, dtype: Bf16, tokens: 16384, suites: RingOnly, layout: TN },
        Layer { name: "Llama-2 13B fc1".into(), op: Gather, hidden: 5120, width: 27648, ranks: 2, dtype: Bf16, tokens: 512, suites: All, layout: TN },
        Layer { name: "Llama-2 13B fc2".into(), op: Scatter, hidden: 5120, width: 13824, ranks: 2, dtype: Bf16, tokens: 512, suites: All, layout: TN },
    ]
}

#[rustfmt::skip]
fn backward() -> Vec<Layer> {
    vec![
        Layer { name: "Llama-3 70B proj dgrad".into(), op: Gather, hidden: 8192, width: 8192, ranks: 8, dtype: Bf16, tokens: 8192, suites: RingOnly, layout: NN },
        Layer { name: "Llama-3 70B fc2 dgrad".into(), op: Gather, hidden: 8192, width: 28672, ranks: 8, dtype: Bf16, tokens: 8192, suites: RingOnly, layout: NN },
        Layer { name: "Llama-3 70B qkv dgrad".into(), op: Scatter, hidden: 8192, width: 10240, ranks: 8, dtype: Bf16, tokens: 8192, suites: RingOnly, layout: NN },
        Layer { name: "Llama-3 70B fc1 dgrad".into(), op: Scatter, hidden: 8192, width: 57344, ranks: 8, dtype: Bf16, tokens: 8192, suites: RingOnly, layout: NN },
        Layer { name: "Llama-3 70B fc1 dgrad".into(), op: Gather, hidden: 8192, width: 57344, ranks: 8, dtype: Bf16, tokens: 8192, suites: BulkOnly, layout: NN },
        Layer { name: "Llama-3 70B fc1 wgrad".into(), op: Gather, hidden: 8192, width: 57344, ranks: 8, dtype: Bf16, tokens: 8192, suites: BulkOnly, layout: NT },
        Layer { name: "Llama-3 70B qkv dgrad".into(), op: Gather, hidden: 8192, width: 10240, ranks: 4, dtype: Bf16, tokens: 8192, suites: BulkOnly, layout: NN },
        Layer { name: "Llama-3 70B qkv wgrad".into(), op: Gather, hidden: 8192, width: 10240, ranks: 4, dtype: Bf16, tokens: 8192, suites: BulkOnly, layout: NT },
    ]
}

#[rustfmt::skip]
fn link_bound() -> Vec<Layer> {
    vec![
        Layer { name: "Llama-3 70B qkv".into(), op: Gather, hidden: 8192, width: 10240, ranks: 8, dtype: Bf16, tokens: 8192, suites: BulkOnly, layout: TN },
        Layer { name: "Llama-3 70B qkv dgrad".into(), op: Gather, hidden: 8192, width: 10240, ranks: 8, dtype: Bf16, tokens: 8192, suites: BulkOnly, layout: NN },
        Layer { name: "Llama-3 70B qkv wgrad".into(), op: Gather, hidden: 8192, width: 10240, ranks: 8, dtype: Bf16, tokens: 8192, suites: BulkOnly, layout: NT },
        Layer { name: "Llama-3 70B qkv dgrad".into(), op: Gather, hidden: 8192, width: 10240, ranks: 8, dtype: Fp8, tokens: 8192, suites: BulkOnly, layout: NN },
        Layer { name: "Llama-3 70B qkv wgrad".into(), op: Gather, hidden: 8192, width: 10240, ranks: 8, dtype: Fp8, tokens: 8192, suites: BulkOnly, layout: NT },
    ]
}

impl FromStr for Layer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [name, op, hidden, width] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err("expected NAME:OP:HIDDEN:WIDTH, such as fc1:AG:8192:57344".to_owned());
        };
        let size = |text: &str| {
            let size = text.parse().ok().filter(|&size| size > 0);
            size.ok_or_else(|| format!("`{text}` is not a positive size"))
        };
        Ok(Self {
            name: name.to_owned(),
            op: match op.to_ascii_uppercase().as_str() {
                "AG" => Op::Gather,
                "RS" => Op::Scatter,
                _ => return Err(format!("`{op}` is neither AG nor RS")),
            },
            hidden: size(hidden)?,
            width: size(width)?,
            ranks: 8,
            dtype: Dtype::Bf16,
            tokens: 8192,
            layout: TN,
            suites: All,
        })
    }
}

impl Layer {
    /// The collectives that `suite` runs beside this layer's GEMM.
    pub fn ops(&self, suite: Suite) -> Vec<Op> {
        match (suite, self.op) {
            (Suite::Bulk, _) if self.suites == BulkOnly => match self.layout {
                TN => vec![Op::Gather, Op::Scatter],
                NN => vec![Op::Gather],
                NT => vec![Op::Scatter],
            },
            (Suite::Ring, op) if self.suites != BulkOnly => vec![op],
            (Suite::Pipeline, Op::Scatter) if self.suites == All => vec![Op::Scatter],
            (Suite::Bulk, Op::Gather) if self.suites == All => vec![Op::Gather, Op::Scatter],
            _ => vec![],
        }
    }

    pub fn shard(&self, ranks: u32, tokens: u32, dtype: Dtype) -> Result<Shard, Error> {
        let Self { hidden, width, .. } = *self;
        // A GEMM's rows must be multiples of 16 bytes.
        let unit = if dtype == Dtype::Fp8 { 16 } else { 8 };
        let problem = if !tokens.is_multiple_of(ranks) {
            format!("{tokens} tokens do not divide among {ranks} ranks")
        } else if !hidden.is_multiple_of(unit) {
            format!("{dtype} needs a hidden size that is a multiple of {unit}, not {hidden}")
        } else if !width.is_multiple_of(unit * ranks) {
            format!("the width {width} does not divide among {ranks} ranks in multiples of {unit}")
        } else if self.op == Op::Gather {
            return Ok(Shard {
                m: width / ranks,
                k: hidden,
            });
        } else {
            return Ok(Shard {
                m: hidden,
                k: width / ranks,
            });
        };
        Err(Error::Options(format!(
            "{}: {problem}; change --ranks, --tokens, --only or --layer",
            self.name
        )))
    }
}
