//! The transformer layers that are timed whole, and the ten overlapped calls that each makes.

use crate::args::Args;
use crate::case::{Case, Dtype, Layout, Op, Suite};
use crate::error::Error;
use crate::te_options::TeOptions;

/// A Llama layer: grouped-query attention with heads of 128, and a SwiGLU MLP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Model {
    pub name: &'static str,
    pub hidden: u32,
    pub ffn: u32,
    pub heads: u32,
    pub kv_heads: u32,
    usual_ranks: [u32; 2],
}

#[rustfmt::skip]
const MODELS: [Model; 2] = [
    Model { name: "Llama-3 70B", hidden: 8192, ffn: 28672, heads: 64, kv_heads: 8, usual_ranks: [4, 8] },
    Model { name: "Llama-3 8B", hidden: 4096, ffn: 14336, heads: 32, kv_heads: 8, usual_ranks: [2, 4] },
];

/// One sequence of the length that both were trained on.
const TOKENS: u32 = 8192;

/// One rank's share of a layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Share {
    pub model: Model,
    pub ranks: u32,
    pub dtype: Dtype,
    pub tokens: u32,
}

/// One of a layer's calls, named as in `ub_cfgs`, in the suite of its default method.
pub struct Call {
    pub case: Case,
    /// Its options in Megatron-Bridge's recipe for Llama-3 70B on H100s.
    pub recipe: TeOptions,
}

/// The layers that the options ask for, each once.
pub fn select(args: &Args) -> Result<Vec<Share>, Error> {
    fn or<'a, T>(asked: &'a [T], usual: &'a [T]) -> &'a [T] {
        if asked.is_empty() { usual } else { asked }
    }

    let mut shares = Vec::new();
    for model in MODELS.into_iter().filter(|model| args.wants(model.name)) {
        for &ranks in or(&args.ranks, &model.usual_ranks) {
            for &dtype in or(&args.dtype, &[Dtype::Bf16, Dtype::Fp8]) {
                for &tokens in or(&args.tokens, &[TOKENS]) {
                    let share = Share {
                        model,
                        ranks,
                        dtype,
                        tokens,
                    };
                    share.check()?;
                    shares.extend((!shares.contains(&share)).then_some(share));
                }
            }
        }
    }
    if shares.is_empty() {
        let names = MODELS.map(|model| model.name).join(" and ");
        let problem = format!("no layer matches --only: the whole layers are {names}");
        return Err(Error::Options(problem));
    }
    Ok(shares)
}

impl Share {
    fn check(&self) -> Result<(), Error> {
        let (heads, ranks) = (self.model.kv_heads, self.ranks);
        let problem = if !heads.is_multiple_of(ranks) {
            format!("{heads} key heads do not divide among {ranks} ranks")
        } else if !self.tokens.is_multiple_of(16 * ranks) {
            format!("--tokens must be a multiple of {}", 16 * ranks)
        } else if self.dtype == Dtype::Fp16 {
            "whole layers are timed in bf16 and fp8".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Options(format!("{}: {problem}", self.model.name)))
    }

    #[rustfmt::skip]
    pub fn calls(&self) -> Vec<Call> {
        use {Layout::{NN, NT, TN}, Op::{Gather, Scatter}, Suite::{Bulk, Pipeline, Ring}};

        let Model { hidden, ffn, heads, kv_heads, .. } = self.model;
        let qkv = hidden + 2 * kv_heads * (hidden / heads);
        let ring = TeOptions::RING;
        let bulk = |sms| TeOptions::BULK.with_sms(sms).without_margin();
        let scatter = |sms| match self.dtype {
            Dtype::Fp8 => ring.with_margin(),
            Dtype::Bf16 | Dtype::Fp16 => TeOptions::PIPELINE.with_sms(sms),
        };
        let call = |name: &str, suite, op, layout, width: u32, recipe| {
            let shard = width / self.ranks;
            let (m, k) = if suite == Pipeline { (hidden, shard) } else { (shard, hidden) };
            let Self { ranks, dtype, tokens, .. } = *self;
            let name = name.to_owned();
            Call { case: Case { suite, set: None, name, op, layout, ranks, dtype, tokens, m, k }, recipe }
        };
        vec![
            call("qkv_fprop", Ring, Gather, TN, qkv, ring),
            call("proj_fprop", Pipeline, Scatter, TN, hidden, scatter(24)),
            call("fc1_fprop", Ring, Gather, TN, 2 * ffn, ring),
            call("fc2_fprop", Pipeline, Scatter, TN, ffn, scatter(16)),
            call("fc2_dgrad", Ring, Gather, NN, ffn, ring),
            call("fc1_dgrad", Bulk, Gather, NN, 2 * ffn, bulk(2)),
            call("fc1_wgrad", Bulk, Scatter, NT, 2 * ffn, bulk(4)),
            call("proj_dgrad", Ring, Gather, NN, hidden, ring),
            call("qkv_dgrad", Bulk, Gather, NN, qkv, bulk(4)),
            call("qkv_wgrad", Bulk, Scatter, NT, qkv, bulk(24)),
        ]
    }
}
