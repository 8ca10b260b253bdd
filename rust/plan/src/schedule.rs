//! How a call's work is cut into pieces.

use std::ops::Range;

use crate::{Hardware, Problem, tune};

/// The choices that a planner leaves to the cost model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The rows of each GEMM, in the order in which they run.
    pub(crate) gemms: Vec<Range<usize>>,
    pub(crate) tail: Tail,
}

/// The last rows of each slot in a reduce-scatter. They travel after all other rows, so that those
/// are summed meanwhile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tail {
    /// How many rows; 0 for no tail. Part of the protocol: all ranks agree on it.
    pub rows: usize,
    /// Only the tails for this many peers, the last, are held back.
    pub peers: usize,
}

impl Tail {
    /// The rows of the slot at `distance` that go at once, and those that are held back.
    pub fn split(self, problem: &Problem, distance: usize) -> (Range<usize>, Range<usize>) {
        let slot = problem.slot(problem.ahead(distance));
        let held = distance + self.peers >= problem.ranks;
        let edge = slot.end - if held { self.rows } else { 0 };
        (slot.start..edge, edge..slot.end)
    }
}

impl Schedule {
    /// The schedule that the cost model expects to be fastest.
    pub fn best(problem: &Problem, hardware: &Hardware) -> Self {
        tune::best(problem, hardware)
    }

    /// A schedule that cuts each slot in two and has a tail, where the problem allows. It takes a
    /// small test through every kind of step that a large problem needs.
    pub fn finest(problem: &Problem) -> Self {
        tune::finest(problem)
    }

    /// How many rows of each slot a reduce-scatter sends last. All ranks must have the same.
    pub fn tail_rows(&self) -> usize {
        self.tail.rows
    }

    /// Schedules worth timing, the best first. For benchmarks: unlike [`best`](Self::best), ranks
    /// that take the same entry of their lists need not agree on the protocol.
    pub fn candidates(problem: &Problem, hardware: &Hardware) -> Vec<Self> {
        tune::candidates(problem, hardware)
    }
}
