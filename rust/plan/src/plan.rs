//! A plan: the steps that one rank queues for one call.

use std::ops::Range;

use crate::{Hardware, Problem, Schedule, planners};

/// A stream. Steps on one lane run in order; lanes run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// The caller's stream, which runs the GEMMs.
    Main,
    /// All of a rank's signals, so that every rank raises and awaits them in one order.
    Signal,
    /// Transfers.
    Copy,
    /// Sums that run beside a GEMM.
    Sum,
}

impl Lane {
    /// Every lane, in the order of their discriminants.
    pub const ALL: [Self; 4] = [Self::Main, Self::Signal, Self::Copy, Self::Sum];
}

/// A piece of memory, as rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// The object's buffer. Peers may touch it only between its owner's `Open` and their `Close`.
    Buffer,
    /// Private room of the buffer's size.
    Staging,
    /// The caller's GEMM input.
    Input,
    /// The caller's result.
    Output,
    /// The caller's copy of a gathered buffer.
    Copy,
    /// One row: the scale of this rank's partial sums.
    Scale,
    /// A row for each rank's scale. Shared as the buffer is.
    Scales,
}

/// Rows of one rank's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Whose memory it is.
    pub rank: usize,
    /// Which memory.
    pub space: Space,
    /// Which rows.
    pub rows: Range<usize>,
}

/// What a signal says. Each phase has a flag for each peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    /// "You may touch my buffer."
    Open,
    /// "All but the tail of my rows are in your buffer."
    Head,
    /// "I have finished with your buffer."
    Close,
}

impl Phase {
    /// Every phase, in the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Open, Self::Head, Self::Close];

    /// The ranks that `rank` signals and awaits at `distance`.
    ///
    /// A rank touches the buffer of the rank `distance` ahead. So `Open` travels backwards and the
    /// others forwards.
    pub fn peers(self, rank: usize, ranks: usize, distance: usize) -> (usize, usize) {
        let (ahead, behind) = ((rank + distance) % ranks, (rank + ranks - distance) % ranks);
        match self {
            Self::Open => (behind, ahead),
            Self::Head | Self::Close => (ahead, behind),
        }
    }
}

/// No peer hears of a batch until all of it has gone, so it is kept short.
pub const BATCH_COPIES: usize = 4;

/// What a step does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Action {
    /// Nothing: the point at which a lane enters the call.
    Start,
    /// Nothing: the point at which all lanes have left the call.
    Finish,
    /// Raises this rank's flag at the peer at each of `distances`, and waits for its own flag at
    /// each. Then lowers its flags at the distances `lowered`, for which it has waited by now.
    Signal {
        phase: Phase,
        distances: Range<usize>,
        lowered: Range<usize>,
    },
    /// Copies rows. Either side may be a peer's.
    Copy { from: Region, to: Region },
    /// Copies from the first region of each pair to the second, in any order. There are at most
    /// [`BATCH_COPIES`] pairs.
    Batch { copies: Vec<(Region, Region)> },
    /// Copies rows of this rank's buffer to the same rows of every other.
    Multicast { rows: Range<usize> },
    /// Sends to the rank `distance` ahead, and receives from the rank `distance` behind.
    Exchange {
        distance: usize,
        send: Region,
        receive: Region,
    },
    /// Multiplies rows by the weight.
    Gemm { input: Region, output: Region },
    /// The whole GEMM of a bulk operation, which touches none of the plan's spaces.
    SideGemm,
    /// Adds one part for each rank, in rank order, in fp32. This rank's part is `own`. Rank `j`'s
    /// is `others` moved on by `j` blocks. A scaled problem's scales are in `Scales`.
    Sum {
        own: Region,
        others: Region,
        output: Region,
    },
}

/// An action, and when it may run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// Where it runs.
    pub lane: Lane,
    /// Earlier steps, on other lanes, that must have finished.
    pub after: Vec<usize>,
    /// What it does.
    pub action: Action,
}

/// One rank's steps for one call, in the order in which they are queued.
///
/// The first step is the main lane's `Start` and the last is its `Finish`. The signal and copy
/// lanes always take part: TE's callers count on their streams having been forked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// What the plan solves.
    pub problem: Problem,
    /// How the work was cut.
    pub schedule: Schedule,
    /// The steps.
    pub steps: Vec<Step>,
}

impl Plan {
    /// The plan that the cost model expects to be fastest.
    pub fn best(problem: &Problem, hardware: &Hardware) -> Self {
        Self::new(problem, Schedule::best(problem, hardware), hardware)
    }

    /// The plan for a schedule that was made for the same problem.
    pub fn new(problem: &Problem, schedule: Schedule, hardware: &Hardware) -> Self {
        planners::plan(problem, schedule, hardware)
    }
}
