//! A plan: the steps that one rank queues for one call.

use std::ops::Range;
use std::sync::Arc;

use crate::fused::FusedGemm;
use crate::problem::Problem;
use crate::schedule::Schedule;
use crate::slots::Peers;
use crate::spaces::Region;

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

    /// The rank whose flag this rank raises at `distance`.
    ///
    /// A rank touches the buffer of the rank `distance` ahead. So `Open` travels backwards and the
    /// others forwards.
    pub fn receiver(self, peers: Peers, distance: usize) -> usize {
        match self {
            Self::Open => peers.behind(distance),
            Self::Head | Self::Close => peers.ahead(distance),
        }
    }

    /// The rank that raises this rank's flag at `distance`.
    pub fn sender(self, peers: Peers, distance: usize) -> usize {
        match self {
            Self::Open => peers.ahead(distance),
            Self::Head | Self::Close => peers.behind(distance),
        }
    }
}

/// The most copies in a batch.
pub const BATCH_COPIES: usize = 8;

/// A copy of rows. Either side may be a peer's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowCopy {
    /// What it reads.
    pub from: Region,
    /// What it writes.
    pub to: Region,
}

/// What a step does. [`effects`](Self::effects) spells out what each touches.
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
    /// One copy, or a *batch* of up to [`BATCH_COPIES`], which run in any order and all have rows.
    Copy { copies: Vec<RowCopy> },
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
    /// Launches the fused GEMM, which runs beside later steps of other lanes. `sum` is where it
    /// leaves the sum of this rank's slot, if it makes that.
    Fused {
        gemm: Arc<FusedGemm>,
        sum: Option<Region>,
    },
    /// Tells the fused GEMM that an input chunk is complete.
    SetReadyFlag { input_chunk: usize },
    /// Waits until the fused GEMM has stored all `tiles` of a tile group.
    AwaitTiles { tile_group: usize, tiles: usize },
    /// Launches the fused GEMM again, once all its input chunks are ready and its tile groups awaited.
    /// It lowers their flags. If the first launch gave up a wait, it also makes the tiles that the
    /// first left out.
    RetryLaunch(Arc<FusedGemm>),
    /// The caller's GEMM beside a bulk collective, if it has one. It touches none of the plan's
    /// spaces. It comes before the opening signal, which with one hardware queue would delay it.
    SideGemm,
    /// Returns to the caller, who may queue other kernels and other objects' calls before the rest of
    /// the plan. Only a bulk collective yields, and only once.
    Yield,
    /// Adds one part for each rank, in rank order, in fp32. This rank's part is `own`. Rank `j`'s
    /// is `others` moved on by `j` blocks. A scaled problem's scales are in `Scales`.
    Sum {
        own: Region,
        others: Region,
        output: Region,
    },
    /// Fails the group unless the scale of each peer that has rows equals this rank's.
    CompareScales,
    /// Adds `addend` to `output`.
    Add { addend: Region, output: Region },
    /// Applies the call's GELU to `output`, in place.
    Activate { output: Region },
}

impl Action {
    /// A single copy.
    pub fn copy(from: Region, to: Region) -> Self {
        let copies = vec![RowCopy { from, to }];
        Self::Copy { copies }
    }

    /// Whether it is a signal step of this phase.
    pub(crate) fn signals(&self, wanted: Phase) -> bool {
        matches!(self, Self::Signal { phase, .. } if *phase == wanted)
    }

    pub(crate) fn launch(gemm: &Arc<FusedGemm>, problem: &Problem) -> Self {
        let sum = (gemm.sums).then(|| problem.sum_target(&(0..problem.own_slot().len())));
        let gemm = gemm.clone();
        Self::Fused { gemm, sum }
    }

    /// Whether it is a signal step that signals nobody.
    pub fn only_lowers_flags(&self) -> bool {
        matches!(self, Self::Signal { distances, .. } if distances.is_empty())
    }
}

/// A step's position in its plan.
pub type StepId = usize;

/// An action, and when it may run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// Where it runs.
    pub lane: Lane,
    /// Earlier steps, on other lanes, that must have finished.
    pub after: Vec<StepId>,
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
    /// The same steps, with the GEMMs and all that follows them queued last.
    ///
    /// CUDA loads a kernel at its first launch, and waits for all queued work to do so. That work may
    /// be a receive whose sender first needs this call to end. In this order the peers have all that
    /// they need of this rank by then. A sum of products cannot do that, and stays as it is.
    pub fn with_gemms_last(&self) -> Self {
        if self.problem.operation.sends_products() {
            return self.clone();
        }
        let (mut is_late, mut lane_is_late) = (Vec::new(), [false; Lane::ALL.len()]);
        for step in &self.steps {
            let is_gemm = matches!(
                step.action,
                Action::Gemm { .. } | Action::Fused { .. } | Action::SideGemm
            );
            let lane = &mut lane_is_late[step.lane as usize];
            *lane |= is_gemm || step.after.iter().any(|&earlier| is_late[earlier]);
            is_late.push(*lane);
        }
        let mut order = Vec::from_iter(0..self.steps.len());
        order.sort_by_key(|&step| is_late[step]);
        self.clone().reordered(&order)
    }

    /// The same steps, with a yield once all transfers have been queued and before any step waits for
    /// the last of them. With one hardware queue, such a step would hold up the caller's kernels.
    ///
    /// Where the yield falls among the signals is part of the protocol. A rank that waited for a
    /// signal before its yield would deadlock with a peer that sends the signal after its own. So on
    /// every rank it comes after the last `Open`, and before the `Close` signals that follow.
    pub(crate) fn with_yield(mut self) -> Self {
        let opens =
            |step: &Step| step.action.signals(Phase::Open) || step.action == Action::SideGemm;
        let awaits_transfers =
            |step: &Step| step.action.signals(Phase::Close) || step.lane == Lane::Sum;
        let (opened, finish) = (self.steps.iter().rposition(opens), self.steps.len() - 1);
        let place = (opened.unwrap_or(0)..finish).find(|&id| awaits_transfers(&self.steps[id]));
        let place = place.unwrap_or(finish);
        self.steps.push(Step {
            lane: Lane::Main,
            after: Vec::new(),
            action: Action::Yield,
        });
        let order = Vec::from_iter((0..place).chain([finish + 1]).chain(place..=finish));
        self.reordered(&order)
    }

    /// `order` has the present place of each step.
    pub(crate) fn reordered(mut self, order: &[StepId]) -> Self {
        let mut new_ids = vec![0; order.len()];
        for (new, &old) in order.iter().enumerate() {
            new_ids[old] = new;
        }
        let mut steps: Vec<_> = self.steps.into_iter().map(Some).collect();
        self.steps = order.iter().filter_map(|&old| steps[old].take()).collect();
        for earlier in self.steps.iter_mut().flat_map(|step| &mut step.after) {
            *earlier = new_ids[*earlier];
        }
        self
    }
}
