//! The description of a layer. It holds no address, and all ranks have the same.

use serde::{Deserialize, Deserializer, de};
use te_overlap::BufferShape;
use te_overlap::engine::MAX_SIZE;
use te_overlap_device::{DType, Result, ensure};

/// One rank's share of a layer, for one count of tokens.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Linear {
    /// Which of the weight's dimensions the ranks share out.
    pub parallelism: Parallelism,
    /// The size of the group.
    pub ranks: usize,
    /// Of all ranks together.
    pub tokens: usize,
    /// The columns of this rank's weight.
    pub inputs: usize,
    /// The rows of this rank's weight.
    pub outputs: usize,
    /// Of the input, the output and their gradients: bf16, fp16, or with no prologue or FP8 also fp32.
    #[serde(deserialize_with = "dtype")]
    pub dtype: DType,
    /// What the input goes through before the GEMM.
    pub prologue: Option<Prologue>,
    /// `None` if the GEMMs take `dtype`.
    pub fp8: Option<Fp8>,
    /// Whether the weight gets a gradient.
    pub is_trained: bool,
    /// Whether there is no sequence parallelism. Only the pass that has a collective can then be run:
    /// a row-parallel layer's forward pass, and a column-parallel layer's backward pass.
    #[serde(default)]
    pub has_all_tokens: bool,
    /// How many [`Sibling`](crate::Sibling)s a column-parallel layer has.
    #[serde(default)]
    pub siblings: usize,
}

/// See the [crate](crate).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Parallelism {
    /// The input has this rank's tokens, and the output all.
    Column,
    /// The input has all tokens, and the output this rank's.
    Row,
}

/// A function of each token, which runs before the GEMM.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prologue {
    /// For a column-parallel layer.
    Norm(Norm),
    /// For a row-parallel layer.
    Activation(Activation),
}

/// LayerNorm or RMSNorm.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Norm {
    /// RMSNorm has no mean and no beta.
    pub is_rms: bool,
    /// Added to the variance.
    pub epsilon: f32,
    /// The factor is 1 + gamma.
    pub zero_centered_gamma: bool,
    /// The SMs that the forward and the backward kernel leave free.
    pub sm_margins: [usize; 2],
}

/// An element-wise activation.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Activation {
    /// The function.
    pub function: Function,
    /// The input is twice as wide. The function of its first half is multiplied by its second half.
    pub is_gated: bool,
}

/// The function of an [`Activation`].
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Function {
    /// In its tanh form.
    Gelu,
    /// `max(x, 0)`.
    Relu,
    /// `x * sigmoid(x)`.
    Silu,
}

/// GEMMs in FP8, with one scale for each tensor. The caller casts the weight.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Fp8 {
    /// Of the GEMM's input.
    pub input: Cast,
    /// Of the output's gradient.
    pub gradient: Cast,
    /// The weight's type.
    #[serde(deserialize_with = "dtype")]
    pub weight: DType,
    /// Whether the forward GEMM, the dgrad and the wgrad use split accumulation.
    pub split_accumulation: [bool; 3],
    /// The backward pass casts the input again, so that only its scale is saved. That saves memory where
    /// another layer keeps the input anyway. It needs current scaling and no prologue.
    pub recasts_input: bool,
}

/// How a tensor becomes FP8.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Cast {
    /// E4M3 or E5M2.
    #[serde(deserialize_with = "dtype")]
    pub dtype: DType,
    /// Where its scale comes from.
    pub scaling: Scaling,
}

/// Transformer Engine's two per-tensor recipes.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scaling {
    /// The caller gives the scale, and gets the amax.
    Delayed,
    /// The scale follows from the tensor's amax. For a tensor that is gathered, that is the amax of all ranks.
    Current {
        /// A smaller amax counts as this.
        epsilon: f32,
        /// Rounds the scale down to a power of two.
        is_power_of_two: bool,
    },
}

impl Cast {
    pub(crate) fn is_current(self) -> bool {
        matches!(self.scaling, Scaling::Current { .. })
    }
}

fn dtype<'de, D: Deserializer<'de>>(from: D) -> Result<DType, D::Error> {
    let name = String::deserialize(from)?;
    let all = [DType::Bf16, DType::F16, DType::E4M3, DType::E5M2];
    let named = all.into_iter().find(|dtype| dtype.to_string() == name);
    named.ok_or_else(|| de::Error::custom(format!("a layer cannot have the type {name}")))
}

impl Linear {
    /// An error unless the passes can run it.
    pub fn check(&self) -> Result<()> {
        let Self {
            ranks,
            tokens,
            inputs,
            outputs,
            dtype,
            ..
        } = *self;
        let sizes = [ranks, tokens, inputs, outputs];
        ensure!(
            sizes.iter().all(|size| (1..=MAX_SIZE / 2).contains(size))
                && (self.has_all_tokens || tokens.is_multiple_of(ranks)),
            "{ranks} ranks cannot share {tokens} tokens of a layer whose weight is [{outputs}, {inputs}]"
        );
        ensure!(!dtype.is_fp8(), "a layer's input cannot be {dtype}");
        ensure!(
            matches!(
                (self.parallelism, self.prologue),
                (_, None)
                    | (Parallelism::Column, Some(Prologue::Norm(_)))
                    | (Parallelism::Row, Some(Prologue::Activation(_)))
            ),
            "a norm goes with a column-parallel layer, and an activation with a row-parallel one"
        );
        ensure!(
            self.siblings == 0 || self.is_column(),
            "only column-parallel layers share an input"
        );
        ensure!(
            (self.prologue.is_none() && self.fp8.is_none())
                || (!self.has_all_tokens && self.siblings == 0 && dtype != DType::F32),
            "a prologue or FP8 needs sequence parallelism, one weight and an input in 16 bits"
        );
        if let Some(fp8) = self.fp8 {
            ensure!(
                !fp8.recasts_input || (fp8.input.is_current() && self.prologue.is_none()),
                "casting the input again needs current scaling and no prologue"
            );
            let types = [fp8.input.dtype, fp8.gradient.dtype, fp8.weight];
            ensure!(
                types.into_iter().all(DType::is_fp8),
                "{types:?} are not all FP8"
            );
            ensure!(
                [tokens, inputs, outputs]
                    .iter()
                    .all(|size| size.is_multiple_of(16)),
                "FP8 needs multiples of 16, not {tokens} tokens and a weight of [{outputs}, {inputs}]"
            );
            ensure!(
                tokens.is_multiple_of(8 * ranks),
                "FP8 needs a multiple of 8 tokens on each of {ranks} ranks, not {tokens} in all"
            );
        }
        Ok(())
    }

    pub(crate) fn is_column(&self) -> bool {
        self.parallelism == Parallelism::Column
    }

    pub(crate) fn recasts_input(&self) -> bool {
        self.is_trained && self.fp8.is_some_and(|fp8| fp8.recasts_input)
    }

    /// The width of what travels between the ranks.
    pub(crate) fn hidden(&self) -> usize {
        if self.is_column() {
            self.inputs
        } else {
            self.outputs
        }
    }

    /// What a buffer holds for it: a row of `dtype` for each token, and then any that fill the last slots.
    pub fn buffer_shape(&self, dtype: DType) -> BufferShape {
        let rows = match self.has_all_tokens {
            true => self.tokens.next_multiple_of(self.ranks),
            false => self.tokens,
        };
        BufferShape::new(rows, self.hidden(), dtype)
    }

    /// Whether the backward pass gathers the input, and so needs two buffers at once.
    pub fn gathers_input_again(&self) -> bool {
        self.is_column() && self.is_trained && !self.has_all_tokens
    }

    /// The tokens of the input and of the output on one rank.
    pub(crate) fn rows(&self) -> [usize; 2] {
        let (own, all) = (self.tokens / self.ranks, self.tokens);
        if self.has_all_tokens {
            [all, all]
        } else if self.is_column() {
            [own, all]
        } else {
            [all, own]
        }
    }

    /// The input's width, before the prologue.
    pub(crate) fn input_width(&self) -> usize {
        match self.prologue {
            Some(Prologue::Activation(Activation { is_gated: true, .. })) => 2 * self.inputs,
            _ => self.inputs,
        }
    }

    /// The type in which the GEMMs take the input.
    pub(crate) fn input_type(&self) -> DType {
        self.fp8.map_or(self.dtype, |fp8| fp8.input.dtype)
    }

    /// The type in which the GEMMs take the output's gradient.
    pub(crate) fn gradient_type(&self) -> DType {
        self.fp8.map_or(self.dtype, |fp8| fp8.gradient.dtype)
    }
}
