//! The order of a backward pass, as data, and the cost model's choices about it.
//!
//! Attention's GEMMs are often shorter than their collectives, while the MLP's are far longer. So work
//! moves between the four passes of a transformer layer:
//!
//! ```text
//!          fc2            fc1                         proj               qkv
//! GEMMs    dgrad          dgrad          | wgrad      fc2's wgrad, dgrad   dgrad | wgrad, proj's wgrad
//! link     gather dy      gather x,      | sum dx     gather dy                  | sum dx
//!                         gather qkv's x
//! ```
//!
//! A row-parallel layer *holds its wgrad back* for an earlier layer, whose pass comes later, and a
//! column-parallel layer *gathers early* for one. No collective outlasts the pass that starts it. Only
//! its result does, in the buffer. The choices follow from the layers and the hardware, which all ranks share.

use te_overlap_plan::Hardware;

use crate::{Linear, Parallelism};

/// Kernels of the pass's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// In FP8, casts a column-parallel layer's gradient.
    Cast,
    /// The input's gradient.
    Dgrad,
    /// In FP8, transposes a row-parallel layer's gathered gradient. An input is gathered as its transpose.
    Transpose(Owner),
    /// The weight's gradient.
    Wgrad(Owner),
    /// Adds the dgrad of the sibling with this index.
    SiblingDgrad(usize),
    /// The wgrad of the sibling with this index, if it is trained.
    SiblingWgrad(usize),
}

/// Whose wgrad it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The pass's own layer.
    Own,
    /// The later layer that has held it back.
    Later,
}

/// A part of a pass. Each has ended on the stream before the next starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// With no collective.
    Run(Vec<Work>),
    /// Gathers a row-parallel layer's gradient into its dgrad.
    GatherIntoDgrad,
    /// Sums a column-parallel layer's dgrad as it is made.
    DgradIntoSum,
    /// Gathers into the layer's buffer, beside work that does not need the result.
    Gather {
        /// That work.
        beside: Vec<Work>,
        /// Whether the earlier layer's input is gathered next, beside the same work.
        then_early: bool,
    },
    /// Sums the dgrad in its buffer, beside this work.
    Sum(Vec<Work>),
}

/// How a pass differs from that of a layer alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moves {
    /// It runs a later layer's wgrad.
    pub takes_wgrad: bool,
    /// A later layer has gathered its input.
    pub is_gathered: bool,
    /// It holds its wgrad back if it is row-parallel, and otherwise gathers early.
    pub helps_earlier: bool,
    /// The next layer's pass has cast its gradient.
    pub is_cast: bool,
}

/// The kernels of a wgrad whose operands are there.
pub fn wgrad(linear: &Linear, owner: Owner) -> Vec<Work> {
    let is_of_gradient = owner == Owner::Later || !linear.is_column();
    let transpose = (linear.fp8.is_some() && is_of_gradient).then_some(Work::Transpose(owner));
    transpose.into_iter().chain([Work::Wgrad(owner)]).collect()
}

/// What follows the filling of the gather's slot, and precedes the prologue's backward.
pub fn steps(linear: &Linear, moves: Moves) -> Vec<Step> {
    let wgrad_if = |runs: bool, owner| {
        if runs {
            wgrad(linear, owner)
        } else {
            Vec::new()
        }
    };
    let later_wgrad = wgrad_if(moves.takes_wgrad, Owner::Later);
    let cast = Vec::from_iter((linear.fp8.is_some() && !moves.is_cast).then_some(Work::Cast));
    let for_siblings = |work: fn(usize) -> Work| (0..linear.siblings).map(work);
    let dgrads = || {
        [Work::Dgrad]
            .into_iter()
            .chain(for_siblings(Work::SiblingDgrad))
    };
    match linear.parallelism {
        Parallelism::Row => {
            let own_wgrad = Step::Run(wgrad_if(
                linear.is_trained && !moves.helps_earlier,
                Owner::Own,
            ));
            match moves.takes_wgrad {
                false => vec![Step::GatherIntoDgrad, own_wgrad],
                true => {
                    let gather = Step::Gather {
                        beside: later_wgrad,
                        then_early: false,
                    };
                    vec![gather, Step::Run(vec![Work::Dgrad]), own_wgrad]
                }
            }
        }
        Parallelism::Column if linear.has_all_tokens => {
            let own_wgrad = wgrad_if(linear.is_trained, Owner::Own);
            if linear.siblings == 0 {
                return vec![Step::DgradIntoSum, Step::Run(own_wgrad)];
            }
            // The all-reduce is a sum and then a gather, each beside some of the wgrads.
            let gather = Step::Gather {
                beside: for_siblings(Work::SiblingWgrad).collect(),
                then_early: false,
            };
            vec![Step::Run(dgrads().collect()), Step::Sum(own_wgrad), gather]
        }
        Parallelism::Column if !linear.is_trained => match linear.siblings {
            0 => vec![Step::Run(cast), Step::DgradIntoSum],
            _ => vec![Step::Run(dgrads().collect()), Step::Sum(Vec::new())],
        },
        Parallelism::Column => {
            let beside = cast.into_iter().chain(dgrads()).collect();
            let dgrad = match moves.is_gathered {
                true => Step::Run(beside),
                false => Step::Gather {
                    beside,
                    then_early: moves.helps_earlier,
                },
            };
            let mut wgrads = wgrad(linear, Owner::Own);
            wgrads.extend(for_siblings(Work::SiblingWgrad).chain(later_wgrad));
            vec![dgrad, Step::Sum(wgrads)]
        }
    }
}

/// Whether work can move between two layers: they must be trained, have one weight, and gather alike.
pub fn can_share(one: &Linear, other: &Linear) -> bool {
    let traits = |it: &Linear| {
        (
            it.is_trained,
            it.ranks,
            it.tokens,
            it.hidden(),
            it.fp8.is_some(),
            it.has_all_tokens,
            it.siblings,
        )
    };
    one.is_trained && !one.has_all_tokens && one.siblings == 0 && traits(one) == traits(other)
}

/// Whether the stream is expected to wait less for the link if `linear` [helps](Moves::helps_earlier) `earlier`.
pub fn pays_to_help(linear: &Linear, earlier: &Linear, hardware: &Hardware) -> bool {
    let [own, other] = [linear, earlier].map(|linear| Times::of(linear, hardware));
    let exposed = |link_us: f64, beside_us: f64| (link_us - beside_us).max(0.0);
    let (alone_us, helped_us) = match (linear.parallelism, earlier.parallelism) {
        // The last slot's rows are multiplied after the link has finished.
        (Parallelism::Row, Parallelism::Row) => (
            exposed(
                other.gather_us,
                other.dgrad_us * (1.0 - 1.0 / earlier.ranks as f64),
            ),
            exposed(other.gather_us, own.wgrad_us),
        ),
        (Parallelism::Row, Parallelism::Column) => (
            exposed(other.sum_us, other.wgrad_us),
            exposed(other.sum_us, other.wgrad_us + own.wgrad_us),
        ),
        (Parallelism::Column, Parallelism::Column) => (
            exposed(own.gather_us, own.dgrad_us) + exposed(other.gather_us, other.dgrad_us),
            exposed(own.gather_us + other.gather_us, own.dgrad_us),
        ),
        (Parallelism::Column, Parallelism::Row) => return false,
    };
    can_share(linear, earlier) && helped_us < alone_us
}

/// The predicted times of a backward pass's parts.
struct Times {
    dgrad_us: f64,
    wgrad_us: f64,
    gather_us: f64,
    sum_us: f64,
}

impl Times {
    fn of(linear: &Linear, hardware: &Hardware) -> Self {
        let Linear {
            ranks,
            tokens,
            inputs,
            outputs,
            ..
        } = *linear;
        let (operand_bytes, overheads) = (linear.input_type().size(), &hardware.overheads);
        let collective_us = |element_bytes: usize| {
            let bytes = (tokens - tokens / ranks) * linear.hidden() * element_bytes;
            hardware.link_us(bytes) + overheads.copy_us + 2.0 * overheads.signal_us(ranks - 1)
        };
        Self {
            dgrad_us: hardware.gemm_us(tokens, inputs, outputs, operand_bytes),
            wgrad_us: hardware.gemm_us(outputs, inputs, tokens, operand_bytes),
            gather_us: collective_us(operand_bytes),
            sum_us: collective_us(linear.dtype.size()),
        }
    }
}
