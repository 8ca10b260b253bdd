//! How a call's GEMM is cut into pieces, and its transfers ordered.

use std::ops::Range;
use std::sync::Arc;

use crate::fused::FusedGemm;
use crate::plan::{Lane, Phase};
use crate::problem::Problem;

/// The choices that a planner leaves to the cost model.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Schedule {
    /// The rows of each library GEMM, in the order in which they run.
    pub(crate) gemms: Vec<Range<usize>>,
    pub(crate) tail: Tail,
    /// The fused GEMM, if it replaces those. It is not saved, as the cost model is fitted on library GEMMs.
    #[serde(skip)]
    pub(crate) fused: Option<FusedSchedule>,
}

/// The choices for a call with the fused GEMM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FusedSchedule {
    pub gemm: Arc<FusedGemm>,
    /// The signal lane sets ready flags and awaits tiles, beside the copy lane. That keeps the link
    /// busy, and takes more CPU time than doing so between the copies.
    pub beside_copies: bool,
    /// The phases of the handshake that the kernel is not expected to wait for.
    pub hidden: &'static [Phase],
}

impl FusedSchedule {
    pub fn new(gemm: FusedGemm, beside_copies: bool) -> Self {
        Self {
            gemm: gemm.into(),
            beside_copies,
            hidden: &[],
        }
    }

    /// The lane that sets ready flags and awaits tiles.
    pub fn progress_lane(&self) -> Lane {
        match self.beside_copies {
            true => Lane::Signal,
            false => Lane::Copy,
        }
    }

    /// Marks each phase of the handshake as hidden if it ends well before the kernel needs it.
    pub fn hide(&mut self, open_slack_us: f64, close_slack_us: f64) {
        const ENOUGH_US: f64 = 15.0;
        self.hidden = match (open_slack_us > ENOUGH_US, close_slack_us > ENOUGH_US) {
            (true, true) => &[Phase::Open, Phase::Close],
            (true, false) => &[Phase::Open],
            (false, true) => &[Phase::Close],
            (false, false) => &[],
        };
    }

    pub fn with_tail(self, tail: Tail) -> Schedule {
        Schedule {
            gemms: Vec::new(),
            tail,
            fused: Some(self),
        }
    }
}

impl Schedule {
    pub(crate) fn of_library(gemms: Vec<Range<usize>>, tail: Tail) -> Self {
        let fused = None;
        Self { gemms, tail, fused }
    }

    /// The fused GEMM, if the call has it.
    pub fn fused_gemm(&self) -> Option<&Arc<FusedGemm>> {
        self.fused.as_ref().map(|fused| &fused.gemm)
    }

    /// How many rows of each slot a reduce-scatter sends last. All ranks must have the same.
    pub fn tail_rows(&self) -> usize {
        self.tail.rows
    }

    /// Whether a schedule that was read from a file can be planned: its GEMMs make each of the
    /// problem's rows once, and its tail lies within a slot.
    pub fn suits(&self, problem: &Problem) -> bool {
        let mut gemms = self.gemms.clone();
        gemms.sort_by_key(|gemm| gemm.start);
        let follow =
            |end, gemm: &Range<usize>| (gemm.start == end && gemm.end > end).then_some(gemm.end);
        gemms.iter().try_fold(0, follow) == Some(problem.rows)
            && self.tail.rows <= problem.rows / problem.ranks
            && self.tail.peers < problem.ranks
    }
}

/// The last rows of each slot in a reduce-scatter. They travel after all other rows, so that those
/// are summed meanwhile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Tail {
    /// How many rows; 0 for no tail. Part of the protocol: all ranks agree on it.
    pub rows: usize,
    /// Only the tails for this many peers, the farthest, are held back. A rank that holds back none
    /// still signals its heads, and sums in one go.
    pub peers: usize,
}

impl Tail {
    /// The rows for the peer at `distance` that go as soon as they are made.
    pub fn sent_first(self, problem: &Problem, distance: usize) -> Range<usize> {
        problem.slot_at(distance).start..self.held_back(problem, distance).start
    }

    /// The rest of that peer's slot.
    pub fn held_back(self, problem: &Problem, distance: usize) -> Range<usize> {
        let end = problem.slot_at(distance).end;
        let is_held = distance + self.peers >= problem.ranks;
        end - if is_held { self.rows } else { 0 }..end
    }
}
