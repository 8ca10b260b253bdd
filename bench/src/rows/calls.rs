//! The rows of single calls: linear layers of public models, and the user's own.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::{distinct, or_own, size};
use crate::args::Args;
use crate::case::Dtype::{self, Bf16, Fp8, Fp8Block};
use crate::case::Layout::{self, NN, NT, TN};
use crate::case::Op::{self, Gather, Reduce, Scatter};
use crate::case::{Case, Suite, Work};
use Methods::{All, BulkOnly, RingOnly};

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
pub struct Linear {
    name: String,
    op: Op,
    hidden: u32,
    width: u32,
}

/// Which of TE's methods are timed on a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Methods {
    All,
    RingOnly,
    /// A bulk reduce-scatter runs beside a wgrad, a bulk all-gather beside a dgrad, and either beside
    /// a forward GEMM.
    BulkOnly,
}

/// A [`Linear`]'s name, op, hidden size and width, and then its ranks, type, tokens, methods and layout.
type Entry<'a> = (&'a str, Op, u32, u32, u32, Dtype, u32, Methods, Layout);

#[rustfmt::skip]
const STANDARD: &[Entry] = &[
    ("GPT-3 175B fc1", Gather, 12288, 49152, 8, Bf16, 2048, All, TN),
    ("GPT-3 175B fc2", Scatter, 12288, 49152, 8, Bf16, 2048, All, TN),
    ("GPT-3 175B fc1", Gather, 12288, 49152, 8, Bf16, 8192, All, TN),
    ("GPT-3 175B fc2", Scatter, 12288, 49152, 8, Bf16, 8192, All, TN),
    ("Llama-3 70B qkv", Gather, 8192, 10240, 8, Bf16, 8192, RingOnly, TN),
    ("Llama-3 70B proj", Scatter, 8192, 8192, 8, Bf16, 8192, RingOnly, TN),
    ("Llama-3 70B fc1", Gather, 8192, 57344, 8, Bf16, 8192, All, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 8, Bf16, 8192, All, TN),
    ("Llama-3 70B fc1", Gather, 8192, 57344, 8, Bf16, 1024, All, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 8, Bf16, 1024, All, TN),
    ("Llama-3 70B fc1", Gather, 8192, 57344, 8, Fp8, 8192, RingOnly, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 8, Fp8, 8192, RingOnly, TN),
    ("Llama-3 70B fc1", Gather, 8192, 57344, 4, Bf16, 4096, All, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 4, Bf16, 4096, All, TN),
    ("Llama-3 8B fc1", Gather, 4096, 28672, 2, Bf16, 8192, All, TN),
    ("Llama-3 8B fc2", Scatter, 4096, 14336, 2, Bf16, 8192, All, TN),
];

#[rustfmt::skip]
const HELD_OUT: &[Entry] = &[
    ("Llama-3 405B qkv", Gather, 16384, 18432, 8, Bf16, 4096, RingOnly, TN),
    ("Llama-3 405B proj", Scatter, 16384, 16384, 8, Bf16, 4096, RingOnly, TN),
    ("Llama-3 405B fc1", Gather, 16384, 106496, 8, Fp8, 4096, RingOnly, TN),
    ("Llama-3 405B fc2", Scatter, 16384, 53248, 8, Fp8, 4096, RingOnly, TN),
    ("Qwen2 72B fc1", Gather, 8192, 59136, 8, Bf16, 3072, All, TN),
    ("Qwen2 72B fc2", Scatter, 8192, 29568, 8, Bf16, 3072, All, TN),
    ("Gemma-2 27B fc1", Gather, 4608, 73728, 4, Bf16, 6144, All, TN),
    ("Gemma-2 27B fc2", Scatter, 4608, 36864, 4, Bf16, 6144, All, TN),
    ("NeoX 20B qkv", Gather, 6144, 18432, 8, Bf16, 16384, RingOnly, TN),
    ("NeoX 20B proj", Scatter, 6144, 6144, 8, Bf16, 16384, RingOnly, TN),
    ("Llama-2 13B fc1", Gather, 5120, 27648, 2, Bf16, 512, All, TN),
    ("Llama-2 13B fc2", Scatter, 5120, 13824, 2, Bf16, 512, All, TN),
];

#[rustfmt::skip]
const BACKWARD: &[Entry] = &[
    ("Llama-3 70B proj dgrad", Gather, 8192, 8192, 8, Bf16, 8192, RingOnly, NN),
    ("Llama-3 70B fc2 dgrad", Gather, 8192, 28672, 8, Bf16, 8192, RingOnly, NN),
    ("Llama-3 70B qkv dgrad", Scatter, 8192, 10240, 8, Bf16, 8192, RingOnly, NN),
    ("Llama-3 70B fc1 dgrad", Scatter, 8192, 57344, 8, Bf16, 8192, RingOnly, NN),
    ("Llama-3 70B fc1 dgrad", Gather, 8192, 57344, 8, Bf16, 8192, BulkOnly, NN),
    ("Llama-3 70B fc1 wgrad", Gather, 8192, 57344, 8, Bf16, 8192, BulkOnly, NT),
    ("Llama-3 70B qkv dgrad", Gather, 8192, 10240, 4, Bf16, 8192, BulkOnly, NN),
    ("Llama-3 70B qkv wgrad", Gather, 8192, 10240, 4, Bf16, 8192, BulkOnly, NT),
];

#[rustfmt::skip]
const LINK_BOUND: &[Entry] = &[
    ("Llama-3 70B qkv", Gather, 8192, 10240, 8, Bf16, 8192, BulkOnly, TN),
    ("Llama-3 70B qkv dgrad", Gather, 8192, 10240, 8, Bf16, 8192, BulkOnly, NN),
    ("Llama-3 70B qkv wgrad", Gather, 8192, 10240, 8, Bf16, 8192, BulkOnly, NT),
    ("Llama-3 70B qkv dgrad", Gather, 8192, 10240, 8, Fp8, 8192, BulkOnly, NN),
    ("Llama-3 70B qkv wgrad", Gather, 8192, 10240, 8, Fp8, 8192, BulkOnly, NT),
];

/// For the interfaces other than TE's classes and async-TP: a small and a large input.
#[rustfmt::skip]
const INTERFACES: &[Entry] = &[
    ("Llama-3 70B fc1", Gather, 8192, 57344, 8, Bf16, 256, All, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 8, Bf16, 256, All, TN),
    ("Llama-3 70B fc1", Gather, 8192, 57344, 8, Bf16, 8192, All, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 8, Bf16, 8192, All, TN),
    ("Llama-3 70B fc1", Gather, 8192, 57344, 8, Fp8Block, 256, All, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 8, Fp8Block, 256, All, TN),
    ("Llama-3 70B fc1", Gather, 8192, 57344, 8, Fp8Block, 8192, All, TN),
    ("Llama-3 70B fc2", Scatter, 8192, 28672, 8, Fp8Block, 8192, All, TN),
];

/// The rows that the options ask for, suite by suite, each once. `ranks` stands for `--ranks`.
pub fn select(args: &Args, ranks: &[u32]) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for &suite in &args.suite {
        for (set, entry) in entries(args, suite).filter(|(_, entry)| args.wants(entry.0)) {
            let (name, op, _, _, own_ranks, dtype, tokens, methods, layout) = entry;
            let (ranks, tokens) = (or_own(ranks, own_ranks), or_own(&args.tokens, tokens));
            let mut dtypes = or_own(&args.dtype, dtype);
            dtypes.retain(|&dtype| dtype != Fp8Block || suite == Suite::CommGemm);
            let ops = collectives(suite, op, methods, layout);
            for (ranks, tokens, dtype, op) in iproduct!(ranks, tokens, dtypes, ops) {
                let weight = shard(entry, ranks, tokens, dtype)?;
                cases.extend(variants(Case {
                    set,
                    name: name.to_owned(),
                    layout,
                    ..Case::call(suite, op, ranks, dtype, tokens, weight)
                }));
            }
        }
    }
    ensure!(
        !cases.is_empty(),
        "no layer matches: pipeline takes RS layers, bulk AG layers and only comm-gemm fp8-block, \
         and --only matches names such as `70B fc1`"
    );
    Ok(distinct(cases))
}

fn entries(args: &Args, suite: Suite) -> impl Iterator<Item = (Option<Set>, Entry<'_>)> {
    let own = (args.layer.iter()).map(|it| {
        (
            &*it.name, it.op, it.hidden, it.width, 8, Bf16, 8192, All, TN,
        )
    });
    let table = |&set: &Set| match set {
        Set::Standard => (None, STANDARD.to_vec()),
        Set::HeldOut => (Some(set), HELD_OUT.to_vec()),
        Set::Backward => (Some(set), BACKWARD.to_vec()),
        Set::LinkBound => (Some(set), LINK_BOUND.to_vec()),
    };
    let tables = match suite {
        _ if !args.layer.is_empty() => vec![(None, own.collect())],
        Suite::CommGemm | Suite::C | Suite::Torch => vec![(None, INTERFACES.to_vec())],
        _ => args.set.iter().map(table).collect(),
    };
    (tables.into_iter()).flat_map(|(set, entries)| iproduct!([set], entries))
}

/// The kinds of call that PyTorch has for a case.
fn variants(case: Case) -> Vec<Case> {
    let (gathers, is_fp8) = (case.op == Some(Gather), case.dtype == Fp8);
    let kinds = match case.suite {
        // In FP8 PyTorch always returns the gathered rows.
        Suite::AsyncTp if gathers && is_fp8 => vec![(None, Some(true))],
        Suite::AsyncTp if gathers => vec![(None, Some(false)), (None, Some(true))],
        Suite::AsyncTp => vec![(None, Some(false))],
        // An FP8 operand has no gradient.
        Suite::Torch if !is_fp8 => {
            let works = [None, Some(Work::Backward), Some(Work::ChangingLengths)];
            works.map(|work| (work, None)).into()
        }
        _ => vec![(None, None)],
    };
    let variant = |(work, returns_a)| Case {
        work,
        returns_a,
        ..case.clone()
    };
    kinds.into_iter().map(variant).collect()
}

impl FromStr for Linear {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [name, op, hidden, width] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err("expected NAME:OP:HIDDEN:WIDTH, such as fc1:AG:8192:57344".to_owned());
        };
        let op = match op.to_ascii_uppercase().as_str() {
            "AG" => Gather,
            "RS" => Scatter,
            _ => return Err(format!("`{op}` is neither AG nor RS")),
        };
        Ok(Self {
            name: name.to_owned(),
            op,
            hidden: size(hidden)?,
            width: size(width)?,
        })
    }
}

/// The collectives that `suite` runs beside a layer's GEMM.
fn collectives(suite: Suite, op: Op, methods: Methods, layout: Layout) -> Vec<Op> {
    match (suite, op, methods, layout) {
        (Suite::Bulk, _, BulkOnly, NN) => vec![Gather],
        (Suite::Bulk, _, BulkOnly, NT) => vec![Scatter],
        (Suite::Bulk, Gather, All | BulkOnly, TN) => vec![Gather, Scatter],
        (Suite::Pipeline, Scatter, All, _) => vec![Scatter],
        (Suite::Bulk | Suite::Pipeline, ..) | (_, _, BulkOnly, _) => vec![],
        (Suite::CommGemm | Suite::C | Suite::Torch, Scatter, ..) => vec![Scatter, Reduce],
        _ => vec![op],
    }
}

/// One rank's part of a layer's weight, as `[m, k]`.
fn shard(entry: Entry, ranks: u32, tokens: u32, dtype: Dtype) -> Result<[u32; 2]> {
    let (name, op, hidden, width, ..) = entry;
    // A GEMM's rows must be multiples of 16 bytes, or of a block.
    let (unit, token_unit) = match dtype {
        Fp8Block => (128, 8),
        Fp8 => (16, 1),
        _ => (8, 1),
    };
    let problem = if !tokens.is_multiple_of(ranks) {
        format!("{tokens} tokens do not divide among {ranks} ranks")
    } else if !tokens.is_multiple_of(token_unit * ranks) {
        format!("{dtype} needs a multiple of {token_unit} tokens on each rank")
    } else if !hidden.is_multiple_of(unit) {
        format!("{dtype} needs a hidden size that is a multiple of {unit}, not {hidden}")
    } else if !width.is_multiple_of(unit * ranks) {
        format!("the width {width} does not divide among {ranks} ranks in multiples of {unit}")
    } else if op == Gather {
        return Ok([width / ranks, hidden]);
    } else {
        return Ok([hidden, width / ranks]);
    };
    bail!("{name}: {problem}; change --ranks, --tokens, --only or --layer")
}
