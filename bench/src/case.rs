//! What one row of the benchmark measures.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::conditions::{LinkModel, Load, Mode};
use crate::rows::{Recipe, Set};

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
display_as_serialized!(
    Suite, Op, Dtype, Layout, Work, Set, Recipe, Mode, Load, LinkModel
);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    /// TE's CommOverlapP2PBase
    #[default]
    Ring,
    /// TE's CommOverlapBase::split_overlap_rs
    Pipeline,
    /// TE's CommOverlapBase::bulk_overlap
    Bulk,
    /// TE's comm_gemm.h
    CommGemm,
    /// te_overlap/matmul.h
    C,
    /// The functions of te_overlap.torch
    Torch,
    #[value(skip)]
    AsyncTp,
    /// Whole transformer layers.
    #[value(skip)]
    Layer,
    /// Whole blocks under PyTorch's `parallelize_module`.
    #[value(skip)]
    Dtensor,
    /// The set-up of Megatron's twelve objects, and their memory.
    #[value(skip)]
    Memory,
}

impl Suite {
    /// Whether it calls TE's classes, so that stock TE can run it too.
    pub fn is_of_classes(self) -> bool {
        matches!(self, Self::Ring | Self::Pipeline | Self::Bulk)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    #[serde(rename = "AG")]
    Gather,
    #[serde(rename = "RS")]
    Scatter,
    #[serde(rename = "AR")]
    Reduce,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dtype {
    #[default]
    Bf16,
    Fp16,
    /// With one scale for each tensor
    Fp8,
    /// With a scale for each block; only in the comm-gemm suite
    Fp8Block,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::Fp16 => 2,
            Self::Fp8 | Self::Fp8Block => 1,
        }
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

/// What a sample of the `torch` suite covers, if not one forward call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// A call and its backward pass.
    Backward,
    /// Eight calls, each with another token count.
    ChangingLengths,
}

/// For a single call, D `[tokens, m]` = B `[tokens, k]` x A and a collective. In the bulk suite, NN
/// and NT stand for the two backward GEMMs of that one. What does not apply to a suite is `None`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub suite: Suite,
    /// Its set, unless that is the standard one. Each set has means of its own.
    pub set: Option<Set>,
    #[serde(default)]
    pub name: String,
    pub recipe: Option<Recipe>,
    pub op: Option<Op>,
    /// Whether an all-gather of async-TP also returns the gathered rows, as training needs.
    pub returns_a: Option<bool>,
    pub work: Option<Work>,
    #[serde(default)]
    pub layout: Layout,
    pub ranks: u32,
    #[serde(default)]
    pub dtype: Dtype,
    pub tokens: u32,
    /// How many sequences a block's tokens are.
    pub batch: Option<u32>,
    pub hidden: Option<u32>,
    pub m: Option<u32>,
    pub k: Option<u32>,
}

impl Case {
    /// A forward call with a weight of `[m, k]` on each rank.
    pub fn call(suite: Suite, op: Op, ranks: u32, dtype: Dtype, tokens: u32, mk: [u32; 2]) -> Self {
        Self {
            suite,
            op: Some(op),
            ranks,
            dtype,
            tokens,
            m: Some(mk[0]),
            k: Some(mk[1]),
            ..Self::default()
        }
    }

    /// The request that has a worker make a single call's operands.
    pub fn shape_request(&self) -> String {
        let (Some(op), Some(m), Some(k)) = (self.op, self.m, self.k) else {
            unreachable!("a single call has an operation and a weight");
        };
        let work = match (self.work, self.returns_a) {
            (Some(work), _) => work.to_string(),
            (None, Some(true)) => "returns-a".to_owned(),
            (None, _) => "forward".to_owned(),
        };
        format!(
            "shape {} {op} {} {} {} {m} {k} {} {work}",
            self.suite, self.ranks, self.dtype, self.tokens, self.layout
        )
    }

    /// The rows with which it shares a table and means, such as "ring (backward)".
    pub fn group(&self) -> String {
        match (self.suite, self.set) {
            (Suite::Layer, _) => "whole layers".to_owned(),
            (Suite::Dtensor, _) => "blocks under parallelize_module".to_owned(),
            (Suite::Memory, _) => "set-up of Megatron's twelve objects".to_owned(),
            (suite, Some(set)) => format!("{suite} ({set})"),
            (suite, None) => suite.to_string(),
        }
    }

    /// A whole layer's recipe, a block's batch, or a call's collective with what else it does.
    pub fn kind(&self) -> Option<String> {
        let Some(op) = self.op else {
            let batch = self.batch.map(|batch| format!("batch of {batch}"));
            return self.recipe.map(|recipe| recipe.to_string()).or(batch);
        };
        let also = match (self.work, self.returns_a) {
            (Some(Work::Backward), _) => " + backward",
            (Some(Work::ChangingLengths), _) => " x 8 lengths",
            (None, Some(true)) => " + A",
            (None, _) => "",
        };
        Some(format!("{op}{also}"))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind().map_or(String::new(), |kind| format!(" {kind}"));
        let (name, ranks, dtype, tokens) = (&self.name, self.ranks, self.dtype, self.tokens);
        write!(f, "{name}{kind}, P={ranks}, {dtype}, {tokens} tokens")
    }
}
