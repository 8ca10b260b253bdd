//! What is measured: layers of public models, and the rows that the options make of them.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::{Args, Error};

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
display_as_serialized!(Suite, Op, Dtype, crate::record::Mode);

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

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Set {
    /// GPT-3 175B, Llama-3 70B and Llama-3 8B
    Standard,
    /// Other models, sizes and token counts, to judge the cost model on
    HeldOut,
}

/// A linear layer before it is shared out. With [`Op::Gather`] it maps `hidden` to `width`, and
/// with [`Op::Scatter`] back.
#[derive(Debug, Clone)]
pub struct Layer {
    name: String,
    op: Op,
    hidden: u32,
    width: u32,
    ranks: u32,
    dtype: Dtype,
    tokens: u32,
    /// Its GEMM is too short to hide the link, which the other suites need to be fair.
    ring_only: bool,
}

/// One row: D `[tokens, m]` = B `[tokens, k]` x A `[m, k]` transposed, and a collective.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub suite: Suite,
    pub name: String,
    pub op: Op,
    pub ranks: u32,
    pub dtype: Dtype,
    pub tokens: u32,
    pub m: u32,
    pub k: u32,
}

impl Set {
    fn layers(self) -> Vec<Layer> {
        use Dtype::{Bf16, Fp8};
        use Op::{Gather as AG, Scatter as RS};
        // name, op, hidden, width, ranks, type, tokens, ring only
        let table: &[_] = match self {
            Self::Standard => &[
                ("GPT-3 175B fc1", AG, 12288, 49152, 8, Bf16, 2048, false),
                ("GPT-3 175B fc2", RS, 12288, 49152, 8, Bf16, 2048, false),
                ("GPT-3 175B fc1", AG, 12288, 49152, 8, Bf16, 8192, false),
                ("GPT-3 175B fc2", RS, 12288, 49152, 8, Bf16, 8192, false),
                ("Llama-3 70B qkv", AG, 8192, 10240, 8, Bf16, 8192, true),
                ("Llama-3 70B proj", RS, 8192, 8192, 8, Bf16, 8192, true),
                ("Llama-3 70B fc1", AG, 8192, 57344, 8, Bf16, 8192, false),
                ("Llama-3 70B fc2", RS, 8192, 28672, 8, Bf16, 8192, false),
                ("Llama-3 70B fc1", AG, 8192, 57344, 8, Bf16, 1024, false),
                ("Llama-3 70B fc2", RS, 8192, 28672, 8, Bf16, 1024, false),
                ("Llama-3 70B fc1", AG, 8192, 57344, 8, Fp8, 8192, true),
                ("Llama-3 70B fc2", RS, 8192, 28672, 8, Fp8, 8192, true),
                ("Llama-3 70B fc1", AG, 8192, 57344, 4, Bf16, 4096, false),
                ("Llama-3 70B fc2", RS, 8192, 28672, 4, Bf16, 4096, false),
                ("Llama-3 8B fc1", AG, 4096, 28672, 2, Bf16, 8192, false),
                ("Llama-3 8B fc2", RS, 4096, 14336, 2, Bf16, 8192, false),
            ],
            Self::HeldOut => &[
                ("Llama-3 405B qkv", AG, 16384, 18432, 8, Bf16, 4096, true),
                ("Llama-3 405B proj", RS, 16384, 16384, 8, Bf16, 4096, true),
                ("Llama-3 405B fc1", AG, 16384, 106496, 8, Fp8, 4096, true),
                ("Llama-3 405B fc2", RS, 16384, 53248, 8, Fp8, 4096, true),
                ("Qwen2 72B fc1", AG, 8192, 59136, 8, Bf16, 3072, false),
                ("Qwen2 72B fc2", RS, 8192, 29568, 8, Bf16, 3072, false),
                ("Gemma-2 27B fc1", AG, 4608, 73728, 4, Bf16, 6144, false),
                ("Gemma-2 27B fc2", RS, 4608, 36864, 4, Bf16, 6144, false),
                ("NeoX 20B qkv", AG, 6144, 18432, 8, Bf16, 16384, true),
                ("NeoX 20B proj", RS, 6144, 6144, 8, Bf16, 16384, true),
                ("Llama-2 13B fc1", AG, 5120, 27648, 2, Bf16, 512, false),
                ("Llama-2 13B fc2", RS, 5120, 13824, 2, Bf16, 512, false),
            ],
        };
        let layers = table.iter().copied();
        layers
            .map(
                |(name, op, hidden, width, ranks, dtype, tokens, ring_only)| Layer {
                    name: name.to_owned(),
                    op,
                    hidden,
                    width,
                    ranks,
                    dtype,
                    tokens,
                    ring_only,
                },
            )
            .collect()
    }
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
            ring_only: false,
        })
    }
}

impl Layer {
    /// The collectives that `suite` runs beside this layer's GEMM.
    fn ops(&self, suite: Suite) -> Vec<Op> {
        match (suite, self.op) {
            (Suite::Ring, op) => vec![op],
            (Suite::Pipeline, Op::Scatter) if !self.ring_only => vec![Op::Scatter],
            (Suite::Bulk, Op::Gather) if !self.ring_only => vec![Op::Gather, Op::Scatter],
            _ => vec![],
        }
    }

    /// A rank's `m` and `k`.
    fn share(&self, ranks: u32, tokens: u32, dtype: Dtype) -> Result<(u32, u32), Error> {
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
            return Ok((width / ranks, hidden));
        } else {
            return Ok((hidden, width / ranks));
        };
        Err(Error::Options(format!(
            "{}: {problem}; change --ranks, --tokens, --only or --layer",
            self.name
        )))
    }
}

impl Case {
    /// Why stock TE cannot run this row, if it cannot.
    pub fn beyond_stock(&self, real: bool) -> Option<&'static str> {
        if !real && self.ranks > 8 {
            Some("stock TE takes at most 8 ranks without multicast")
        } else if self.suite != Suite::Ring && ![2, 4, 8, 16, 32].contains(&self.ranks) {
            Some("stock TE has pipeline and bulk kernels for 2, 4, 8, 16 and 32 ranks only")
        } else if self.suite == Suite::Pipeline && !self.m.is_multiple_of(32) {
            Some("stock TE's four splits need an m that is a multiple of 32")
        } else {
            None
        }
    }

    pub fn shape_request(&self) -> String {
        format!(
            "shape {} {} {} {} {} {} {}",
            self.suite, self.op, self.ranks, self.dtype, self.tokens, self.m, self.k
        )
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

/// The rows that the options ask for, suite by suite, each once. `ranks` stands for `--ranks`.
pub fn select(args: &Args, ranks: &[u32]) -> Result<Vec<Case>, Error> {
    fn or_own<T: Copy>(asked: &[T], own: T) -> Vec<T> {
        if asked.is_empty() {
            vec![own]
        } else {
            asked.to_vec()
        }
    }

    let mut layers = args.layer.clone();
    if layers.is_empty() {
        layers.extend(args.set.iter().flat_map(|set| set.layers()));
    }
    let wanted = args.only.as_deref().unwrap_or("").to_lowercase();
    layers.retain(|layer| layer.name.to_lowercase().contains(&wanted));

    let mut cases = Vec::new();
    for (&suite, layer) in pairs(&args.suite, &layers) {
        let (ranks, tokens) = (
            or_own(ranks, layer.ranks),
            or_own(&args.tokens, layer.tokens),
        );
        let (dtypes, ops) = (or_own(&args.dtype, layer.dtype), layer.ops(suite));
        for (&ranks, &tokens) in pairs(&ranks, &tokens) {
            for (&dtype, &op) in pairs(&dtypes, &ops) {
                let (m, k) = layer.share(ranks, tokens, dtype)?;
                let case = Case {
                    suite,
                    name: layer.name.clone(),
                    op,
                    ranks,
                    dtype,
                    tokens,
                    m,
                    k,
                };
                if !cases.contains(&case) {
                    cases.push(case);
                }
            }
        }
    }
    if cases.is_empty() {
        return Err(Error::Options(
            "no layer matches: pipeline takes RS layers and bulk AG layers, and --only matches \
             names such as `70B fc1`"
                .to_owned(),
        ));
    }
    Ok(cases)
}

/// Every pair of one from each list.
pub fn pairs<'a, A, B>(a: &'a [A], b: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    a.iter().flat_map(move |a| b.iter().map(move |b| (a, b)))
}
