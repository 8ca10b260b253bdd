//! What each step reads, writes, awaits and raises, declared once.
//!
//! The verifier knows a step by its effects: it checks their bounds, and runs them to find races,
//! deadlocks and wrong data. The executor runs no plan whose effects are out of bounds, and asks
//! them which steps its peers depend on.
//!
//! A GEMM's other operands (the weight, the bias, the amax and GELU's input) are no part of this.
//! Only GEMMs touch them, and those all run on the main lane.

mod fused;

use crate::plan::{Action, Phase};
use crate::problem::Problem;
use crate::slots::common;
use crate::spaces::{Region, Space};

/// The word on which `owner` awaits one phase's signal from one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flag {
    /// The rank that awaits and lowers it.
    pub owner: usize,
    /// What it says.
    pub phase: Phase,
    /// How far away the rank that raises it is.
    pub distance: usize,
}

/// A word through which the fused GEMM and its rank's streams see each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Word {
    /// A stream sets it when this input chunk is complete.
    Arrived(usize),
    /// The kernel counts this tile group's tiles in it.
    Stored(usize),
}

/// The two peers of an exchange of messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partners {
    /// Who gets this rank's message.
    pub to: usize,
    /// Whose message this rank gets.
    pub from: usize,
}

/// How a write's values come from its *operands*: all that the step has read since its last write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formula {
    /// The one operand, unchanged.
    Copy,
    /// The first operand times the weight. Any gathered scales of its rows follow it.
    Product,
    /// The sum of an operand from each rank. In a scaled problem each rank's scale follows them.
    Sum,
    /// What is left of the second operand, a peer's scale, once it has been compared with the first.
    Comparison,
    /// The first operand plus the second.
    Add,
    /// GELU of the one operand.
    Activation,
    /// Nothing that a later step may use, in place of the one operand.
    Junk,
}

/// One thing that a step does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Reads an operand.
    Read(Region),
    /// Writes rows, and so uses up its operands.
    Write(Region, Formula),
    /// Raises a peer's flag.
    Raise(Flag),
    /// Waits until one of this rank's flags is raised.
    Await(Flag),
    /// Lowers a flag for which this rank has waited.
    Lower(Flag),
    /// Sets one of this rank's words.
    Set(Word),
    /// Waits until it is set.
    AwaitSet(Word),
    /// Clears it, once that wait is over.
    Clear(Word),
    /// Posts a send of the one operand, and a receive.
    Post(Partners),
    /// Waits for both. What was received becomes the one operand.
    Complete(Partners),
}

impl Effect {
    /// Whether it is a signal or a message, without which some rank would wait for ever.
    pub fn synchronises(&self) -> bool {
        match self {
            Self::Read(_) | Self::Write(..) => false,
            Self::Set(_) | Self::AwaitSet(_) | Self::Clear(_) => false,
            Self::Raise(_) | Self::Await(_) | Self::Lower(_) => true,
            Self::Post(_) | Self::Complete(_) => true,
        }
    }

    /// The memory that it touches.
    pub fn region(&self) -> Option<&Region> {
        match self {
            Self::Read(region) | Self::Write(region, _) => Some(region),
            Self::Raise(_) | Self::Await(_) | Self::Lower(_) => None,
            Self::Set(_) | Self::AwaitSet(_) | Self::Clear(_) => None,
            Self::Post(_) | Self::Complete(_) => None,
        }
    }
}

impl Action {
    /// What it does in a plan for `problem`, in order. The copies of a batch have no order.
    pub fn effects(&self, problem: &Problem) -> Vec<Effect> {
        use Effect::{Await, AwaitSet, Clear, Complete, Lower, Post, Raise, Read, Set, Write};

        let peers = problem.peers();
        let unary =
            |from: &Region, formula, to: &Region| [Read(from.clone()), Write(to.clone(), formula)];
        match self {
            Self::Start | Self::Finish | Self::SideGemm | Self::Yield => Vec::new(),
            Self::Signal {
                phase,
                distances,
                lowered,
            } => {
                let flag = |owner, distance| Flag {
                    owner,
                    phase: *phase,
                    distance,
                };
                let own = |distance| flag(peers.rank, distance);
                let theirs = |distance| flag(phase.receiver(peers, distance), distance);
                (distances.clone().map(theirs).map(Raise))
                    .chain(distances.clone().map(own).map(Await))
                    .chain(lowered.clone().map(own).map(Lower))
                    .collect()
            }
            Self::Copy { from, to } => unary(from, Formula::Copy, to).into(),
            Self::Batch { copies } => copies
                .iter()
                .flat_map(|copy| unary(&copy.from, Formula::Copy, &copy.to))
                .collect(),
            Self::Multicast { rows } => {
                let at = |distance| problem.at(distance, Space::Buffer, rows.clone());
                peers
                    .distances()
                    .flat_map(|distance| unary(&at(0), Formula::Copy, &at(distance)))
                    .collect()
            }
            Self::Exchange {
                distance,
                send,
                receive,
            } => {
                let partners = Partners {
                    to: peers.ahead(*distance),
                    from: peers.behind(*distance),
                };
                vec![
                    Read(send.clone()),
                    Post(partners),
                    Complete(partners),
                    Write(receive.clone(), Formula::Copy),
                ]
            }
            Self::Gemm { input, output } => {
                let is_read = |&owner: &usize| {
                    problem.gathers_scales()
                        && !common(&problem.slots().of(owner), &input.rows).is_empty()
                };
                let scales = (0..peers.ranks).filter(is_read);
                let scales = scales.map(|owner| Region::scales(peers.rank, owner));
                let operands = std::iter::once(input.clone()).chain(scales).map(Read);
                operands
                    .chain([Write(output.clone(), Formula::Product)])
                    .collect()
            }
            Self::Sum {
                own,
                others,
                output,
            } => sum_effects(problem, own, others, output).collect(),
            Self::Fused { gemm, sum } => match problem.operation.sends_products() {
                true => fused::scatter_effects(problem, gemm, sum.as_ref()),
                false => fused::gather_effects(problem, gemm),
            },
            Self::SetReadyFlag { input_chunk } => vec![Set(Word::Arrived(*input_chunk))],
            Self::AwaitTiles { tile_group, .. } => vec![AwaitSet(Word::Stored(*tile_group))],
            Self::RetryLaunch {
                input_chunks,
                tile_groups,
            } => {
                let words = (0..*input_chunks).map(Word::Arrived);
                (words.chain((0..*tile_groups).map(Word::Stored)).map(Clear)).collect()
            }
            Self::CompareScales => {
                let others = problem.scale_owners().filter(|&owner| owner != peers.rank);
                let compare = |owner| {
                    let theirs = Region::scales(peers.rank, owner);
                    let own = Read(problem.own(Space::Scale, 0..1));
                    [
                        own,
                        Read(theirs.clone()),
                        Write(theirs, Formula::Comparison),
                    ]
                };
                others.flat_map(compare).collect()
            }
            Self::Add { addend, output } => vec![
                Read(output.clone()),
                Read(addend.clone()),
                Write(output.clone(), Formula::Add),
            ],
            Self::Activate { output } => unary(output, Formula::Activation, output).into(),
        }
    }
}

fn sum_effects(
    problem: &Problem,
    own: &Region,
    others: &Region,
    output: &Region,
) -> impl Iterator<Item = Effect> {
    let part = |rank| match rank == problem.rank {
        true => own.clone(),
        false => others.with_rows(problem.slots().in_block(rank, &others.rows)),
    };
    let scale = |rank| problem.own(Space::Scales, rank..rank + 1);
    let scales = (0..problem.ranks)
        .filter(|_| problem.scales_parts())
        .map(scale);
    let operands = (0..problem.ranks).map(part).chain(scales).map(Effect::Read);
    operands.chain([Effect::Write(output.clone(), Formula::Sum)])
}
