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
use crate::spaces::{Region, Space};

/// A word of memory that one step raises, and another awaits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flag {
    /// The rank that awaits and lowers it.
    pub owner: usize,
    /// What it says.
    pub kind: FlagKind,
    /// Which of its kind it is.
    pub index: usize,
}

/// Who raises a flag, and what its index counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlagKind {
    /// The peer at that distance, with this signal.
    Signal(Phase),
    /// One of the owner's streams, to tell the fused GEMM that this input chunk is complete.
    Ready,
    /// The owner's fused GEMM, when it has counted all tiles of this tile group.
    Stored,
}

impl FlagKind {
    fn of(self, owner: usize, index: usize) -> Flag {
        let kind = self;
        Flag { owner, kind, index }
    }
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
    /// Raises a flag.
    Raise(Flag),
    /// Waits until one of this rank's flags is raised.
    Await(Flag),
    /// Lowers a flag for which this rank has waited.
    Lower(Flag),
    /// Posts a send of the one operand to the rank this far ahead, and a receive from as far behind.
    Post(usize),
    /// Waits for both. What was received becomes the one operand.
    Complete(usize),
}

impl Effect {
    /// Whether it is a signal or a message, without which some rank would wait for ever.
    pub fn synchronises(&self) -> bool {
        match self {
            Self::Read(_) | Self::Write(..) => false,
            Self::Raise(flag) | Self::Await(flag) | Self::Lower(flag) => {
                matches!(flag.kind, FlagKind::Signal(_))
            }
            Self::Post(_) | Self::Complete(_) => true,
        }
    }

    /// The memory that it touches.
    pub fn region(&self) -> Option<&Region> {
        match self {
            Self::Read(region) | Self::Write(region, _) => Some(region),
            Self::Raise(_) | Self::Await(_) | Self::Lower(_) => None,
            Self::Post(_) | Self::Complete(_) => None,
        }
    }
}

impl Action {
    /// What it does in a plan for `problem`, in order. The copies of a batch have no order.
    pub fn effects(&self, problem: &Problem) -> Vec<Effect> {
        use Effect::{Await, Complete, Lower, Post, Raise, Read, Write};
        use FlagKind::{Ready, Signal, Stored};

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
                let own = |distance| Signal(*phase).of(peers.rank, distance);
                let theirs =
                    |distance| Signal(*phase).of(phase.receiver(peers, distance), distance);
                (distances.clone().map(theirs).map(Raise))
                    .chain(distances.clone().map(own).map(Await))
                    .chain(lowered.clone().map(own).map(Lower))
                    .collect()
            }
            Self::Copy { copies } => (copies.iter())
                .flat_map(|copy| unary(&copy.from, Formula::Copy, &copy.to))
                .collect(),
            Self::Multicast { rows } => {
                let at = |distance| problem.at(distance, Space::Buffer, rows.clone());
                let to_peer = |distance| unary(&at(0), Formula::Copy, &at(distance));
                peers.distances().flat_map(to_peer).collect()
            }
            Self::Exchange {
                distance,
                send,
                receive,
            } => {
                let [read, write] = unary(send, Formula::Copy, receive);
                vec![read, Post(*distance), Complete(*distance), write]
            }
            Self::Gemm { input, output } => {
                let scales = problem.scales_of(&input.rows);
                let operands = std::iter::once(input.clone()).chain(scales).map(Read);
                Vec::from_iter(operands.chain([Write(output.clone(), Formula::Product)]))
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
            Self::SetReadyFlag { input_chunk } => vec![Raise(Ready.of(peers.rank, *input_chunk))],
            Self::AwaitTiles { tile_group, .. } => vec![Await(Stored.of(peers.rank, *tile_group))],
            Self::RetryLaunch(gemm) => {
                let ready = (0..gemm.ready_flags()).map(|index| Ready.of(peers.rank, index));
                let stored = (0..gemm.counted_tile_groups()).map(|it| Stored.of(peers.rank, it));
                ready.chain(stored).map(Lower).collect()
            }
            Self::CompareScales => {
                let others = problem.scale_owners().filter(|&owner| owner != peers.rank);
                let compare = |owner| {
                    let theirs = Region::scales(peers.rank, owner);
                    let [read, write] = unary(&theirs, Formula::Comparison, &theirs);
                    [Read(problem.own(Space::Scale, 0..1)), read, write]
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
    let scaled = (0..problem.ranks).filter(|_| problem.scales_parts());
    let scales = scaled.map(|rank| Region::scales(problem.rank, rank));
    let operands = (0..problem.ranks).map(part).chain(scales).map(Effect::Read);
    operands.chain([Effect::Write(output.clone(), Formula::Sum)])
}
