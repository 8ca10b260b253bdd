//! The transformer layers that are timed whole, and the overlapped calls that each makes.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::{distinct, or_own, size};
use crate::args::Args;
use crate::case::Dtype::{self, Bf16, Fp8};
use crate::case::{Case, Layout, Op, Suite};

/// The sizes of a layer of Llama's kind: grouped-query attention and a SwiGLU MLP.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Model {
    #[serde(skip)]
    name: String,
    hidden: u32,
    ffn: u32,
    heads: u32,
    kv_heads: u32,
}

/// How a layer is trained. The first three are Megatron-Bridge's, with FP8's current scaling and
/// gradients in bf16.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Recipe {
    Pretrain,
    /// Fine-tuning on packed sequences.
    Sft,
    /// The same with frozen weights.
    Lora,
    /// Megatron-LM's defaults: delayed scaling, and gradients in fp32.
    MegatronLm,
}

/// One rank's share of a layer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layer {
    model: Model,
    pub case: Case,
}

const LLAMA_70B: &str = "Llama-3 70B:8192:28672:64:8";
const LLAMA_405B: &str = "Llama-3.1 405B:16384:53248:128:8";

/// Model, recipe, ranks, type and a rank's tokens. Context parallelism leaves the first, third and
/// fourth half of their sequence of 8192.
const BUILT_IN: [(&str, Recipe, u32, Dtype, u32); 8] = [
    (LLAMA_70B, Recipe::Pretrain, 4, Bf16, 4096),
    (LLAMA_70B, Recipe::Pretrain, 4, Fp8, 8192),
    (LLAMA_405B, Recipe::Pretrain, 8, Bf16, 4096),
    (LLAMA_405B, Recipe::Pretrain, 8, Fp8, 4096),
    (LLAMA_70B, Recipe::Sft, 4, Fp8, 4096),
    (LLAMA_70B, Recipe::Lora, 2, Fp8, 4096),
    (LLAMA_70B, Recipe::MegatronLm, 8, Bf16, 8192),
    (LLAMA_70B, Recipe::MegatronLm, 8, Fp8, 8192),
];

impl FromStr for Model {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [name, hidden, ffn, heads, kv_heads] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(
                "expected NAME:HIDDEN:FFN:HEADS:KV_HEADS, such as 8B:4096:14336:32:8".into(),
            );
        };
        Ok(Self {
            name: name.to_owned(),
            hidden: size(hidden)?,
            ffn: size(ffn)?,
            heads: size(heads)?,
            kv_heads: size(kv_heads)?,
        })
    }
}

/// The layers that the options ask for, each once, on each of `sizes` of ranks or else on its own.
pub fn select(args: &Args, sizes: &[u32]) -> Result<Vec<Layer>> {
    let built_in = BUILT_IN.map(|(model, recipe, ranks, dtype, tokens)| {
        let model = model.parse().expect("the built-in models are valid");
        (model, recipe, ranks, dtype, tokens)
    });
    let own = |model: &Model| [Bf16, Fp8].map(|it| (model.clone(), Recipe::Pretrain, 8, it, 8192));
    let mut entries = match &args.model[..] {
        [] => built_in.into(),
        models => Vec::from_iter(models.iter().flat_map(own)),
    };
    entries.retain(|(model, recipe, ..)| args.wants(&format!("{} {recipe}", model.name)));
    ensure!(
        !entries.is_empty(),
        "no layer matches --only: the whole layers are named such as `70B pretrain`, `405B`, \
         `sft`, `lora` and `megatron-lm`. Give other sizes with --model"
    );
    let mut layers = Vec::new();
    for (model, recipe, ranks, dtype, tokens) in entries {
        let (ranks, tokens) = (or_own(sizes, ranks), or_own(&args.tokens, tokens));
        for (ranks, tokens, dtype) in iproduct!(ranks, tokens, or_own(&args.dtype, dtype)) {
            let mut layer = model.layer(Suite::Layer, ranks, tokens, dtype, args.real)?;
            layer.case.recipe = Some(recipe);
            layers.push(layer);
        }
    }
    Ok(distinct(layers))
}

/// The blocks of `--dtensor`. A batch of several sequences costs every contender copies.
pub fn select_blocks(args: &Args) -> Result<Vec<Layer>> {
    let built_in = [LLAMA_70B.parse().expect("the built-in models are valid")];
    let models: &[Model] = if args.model.is_empty() {
        &built_in
    } else {
        &args.model
    };
    let models = models.iter().filter(|model| args.wants(&model.name));
    let ranks: &[u32] = if args.ranks.is_empty() {
        &[4, 8]
    } else {
        &args.ranks
    };
    let mut blocks = Vec::new();
    for (model, &ranks, tokens, batch) in
        iproduct!(models, ranks, or_own(&args.tokens, 8192), [1, 2])
    {
        let mut block = model.layer(Suite::Dtensor, ranks, tokens, Bf16, false)?;
        block.case.batch = Some(batch);
        blocks.push(block);
    }
    ensure!(
        !blocks.is_empty(),
        "no block matches --only. Give other sizes with --model"
    );
    Ok(distinct(blocks))
}

impl Model {
    fn layer(
        &self,
        suite: Suite,
        ranks: u32,
        tokens: u32,
        dtype: Dtype,
        is_real: bool,
    ) -> Result<Layer> {
        self.check(ranks, tokens, dtype, is_real)?;
        let case = Case {
            suite,
            name: self.name.clone(),
            ranks,
            dtype,
            tokens,
            hidden: Some(self.hidden),
            ..Case::default()
        };
        let model = self.clone();
        Ok(Layer { model, case })
    }

    fn check(&self, ranks: u32, tokens: u32, dtype: Dtype, is_real: bool) -> Result<()> {
        let (hidden, ffn, heads, kv_heads) = (self.hidden, self.ffn, self.heads, self.kv_heads);
        let problem = if !kv_heads.is_multiple_of(ranks) {
            format!("{kv_heads} key heads do not divide among {ranks} ranks; set --ranks")
        } else if !is_real && ![2, 4, 8].contains(&ranks) {
            "a whole layer needs 2, 4 or 8 ranks on a modelled link".to_owned()
        } else if !heads.is_multiple_of(kv_heads) {
            format!("{heads} heads do not divide among {kv_heads} key heads")
        } else if !hidden.is_multiple_of(heads.saturating_mul(16).max(64)) {
            format!("the hidden size must be a multiple of 64, and of 16 for each of {heads} heads")
        } else if !ffn.is_multiple_of(16 * ranks) {
            format!("the FFN's size must be a multiple of {}", 16 * ranks)
        } else if hidden.max(ffn) > 1 << 20 {
            "a size must be 1048576 at most".to_owned()
        } else if !tokens.is_multiple_of(16 * ranks) {
            format!("--tokens must be a multiple of {}", 16 * ranks)
        } else if ![Bf16, Fp8].contains(&dtype) {
            "whole layers are timed in bf16 and fp8".to_owned()
        } else {
            return Ok(());
        };
        bail!("{}: {problem}", self.name)
    }
}

impl Layer {
    pub fn is_frozen(&self) -> bool {
        self.case.recipe == Some(Recipe::Lora)
    }

    /// The request that has a worker build it. `Request` in `bench/python/layer.py` has the keys.
    pub fn request(&self, rank: u32, overlap: bool, scatter_with_dgrad: bool) -> String {
        let is = |recipe| self.case.recipe == Some(recipe);
        let (case, is_default, frozen) = (&self.case, is(Recipe::MegatronLm), self.is_frozen());
        let scaling = if is_default { "delayed" } else { "tensorwise" };
        let request = serde_json::json!({
            "model": self.model, "tokens": case.tokens, "rank": rank, "ranks": case.ranks,
            "fp8": (case.dtype == Fp8).then_some(scaling), "fp32_gradients": is_default,
            "packed": frozen || is(Recipe::Sft), "frozen": frozen, "overlap": overlap,
            "scatter_with_dgrad": scatter_with_dgrad,
        });
        format!("layer {request}")
    }

    /// The same for `bench/python/block.py`.
    pub fn request_as_dtensor(&self, rank: u32) -> String {
        let Case {
            tokens,
            batch,
            ranks,
            ..
        } = self.case;
        let request = serde_json::json!({
            "model": self.model, "tokens": tokens, "batch": batch, "rank": rank, "ranks": ranks,
        });
        format!("layer {request}")
    }

    /// Stock TE's overlapped calls, named as in `ub_cfgs`, each in the suite of its default method.
    pub fn calls(&self) -> Vec<Case> {
        use Layout::{NN, NT, TN};
        use Op::{Gather, Scatter};
        use Suite::{Bulk, Pipeline, Ring};

        let (model, ranks) = (&self.model, self.case.ranks);
        let (hidden, ffn) = (model.hidden, model.ffn);
        let qkv = hidden + 2 * model.kv_heads * (hidden / model.heads);
        let call = |name: String, suite, op, layout, width: u32| {
            let weight = match op == Scatter && suite != Bulk {
                true => [hidden, width / ranks],
                false => [width / ranks, hidden],
            };
            let mut call = Case::call(suite, op, ranks, self.case.dtype, self.case.tokens, weight);
            (call.name, call.layout) = (name, layout);
            call
        };
        let mut calls = Vec::new();
        for (name, width) in [("proj", hidden), ("fc2", ffn)] {
            calls.push(call(format!("{name}_fprop"), Pipeline, Scatter, TN, width));
            calls.push(call(format!("{name}_dgrad"), Ring, Gather, NN, width));
        }
        for (name, width) in [("qkv", qkv), ("fc1", 2 * ffn)] {
            calls.push(call(format!("{name}_fprop"), Ring, Gather, TN, width));
            if self.is_frozen() {
                calls.push(call(format!("{name}_dgrad"), Ring, Scatter, NN, width));
            } else {
                calls.push(call(format!("{name}_dgrad"), Bulk, Gather, NN, width));
                calls.push(call(format!("{name}_wgrad"), Bulk, Scatter, NT, width));
            }
        }
        calls
    }
}
