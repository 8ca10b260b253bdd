//! Collects a planner's steps, and holds the handshake that all planners share.
//!
//! A rank opens its buffer to each peer, and each peer closes it again before the call ends. So
//! between calls only the owner touches a buffer. The two signals also protect each other's flags:
//! a rank lowers one before it raises the other, and its peer raises the first again only after
//! that. No counter is needed, and a captured graph can be replayed as it is.

use std::ops::Range;

use crate::hardware::{COPY_US, signal_us};
use crate::{
    Action, Hardware, Lane, Phase, Plan, Problem, Region, Schedule, Space, Step, Timeline,
    Transport,
};

/// The main lane's first step.
pub(crate) const START: usize = 0;

pub(crate) struct Builder<'a> {
    pub problem: &'a Problem,
    hardware: &'a Hardware,
    steps: Vec<Step>,
    /// For each step and lane, one more than the latest step on that lane that it follows.
    follows: Vec<[usize; Lane::ALL.len()]>,
}

/// For each distance, the step after which that peer's buffer may be touched. At 0 is the step after
/// which all may.
pub(crate) type Gates = Vec<usize>;

/// Whether a GEMM or a sum waits for a handshake.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// The signals are spread over several steps, most of them hidden behind the transfers, which
    /// have this many rows for each peer. Each further step costs a little CPU time.
    Urgent(usize),
    Relaxed,
}

impl<'a> Builder<'a> {
    pub fn new(problem: &'a Problem, hardware: &'a Hardware) -> Self {
        let mut builder = Self {
            problem,
            hardware,
            steps: Vec::new(),
            follows: Vec::new(),
        };
        builder.push(Lane::Main, &[], Action::Start);
        builder
    }

    /// Rows of this rank's memory.
    pub fn own(&self, space: Space, rows: Range<usize>) -> Region {
        self.at(0, space, rows)
    }

    /// Rows of the rank `distance` ahead.
    pub fn at(&self, distance: usize, space: Space, rows: Range<usize>) -> Region {
        let rank = self.problem.ahead(distance);
        Region { rank, space, rows }
    }

    /// Adds a step, without those of `after` that it follows anyway.
    pub fn push(&mut self, lane: Lane, after: &[usize], action: Action) -> usize {
        let mut follows = self
            .last(lane)
            .map(|it| self.follows[it])
            .unwrap_or_default();
        let mut wanted = after.to_vec();
        wanted.sort_unstable_by(|a, b| b.cmp(a));
        wanted.retain(|&step| {
            let needed = follows[self.steps[step].lane as usize] <= step;
            follows = std::array::from_fn(|it| follows[it].max(self.follows[step][it]));
            needed
        });
        let index = self.steps.len();
        follows[lane as usize] = index + 1;
        self.follows.push(follows);
        self.steps.push(Step {
            lane,
            after: wanted,
            action,
        });
        index
    }

    pub fn copy(&mut self, after: &[usize], from: Region, to: Region) -> usize {
        self.push(Lane::Copy, after, Action::Copy { from, to })
    }

    pub fn exchange(
        &mut self,
        after: &[usize],
        distance: usize,
        send: Region,
        receive: Region,
    ) -> usize {
        let action = Action::Exchange {
            distance,
            send,
            receive,
        };
        self.push(Lane::Copy, after, action)
    }

    /// Opens this rank's buffer once step `after` has finished.
    ///
    /// The gates lie on the signal lane even where nothing is signalled. That is the stream on which
    /// PyTorch fills the buffer, so whatever follows a gate sees the contents.
    pub fn open(&mut self, after: usize, pace: Pace) -> Gates {
        if !self.signals() {
            return vec![self.push(Lane::Signal, &[after], Action::Start); self.problem.ranks];
        }
        let mut gates = vec![after];
        for peers in self.batches(pace) {
            let distances = gates.len()..gates.len() + peers;
            gates[0] = self.signal(&[after], Phase::Open, distances.clone());
            gates.resize(distances.end, gates[0]);
        }
        gates
    }

    /// Reports progress to each peer. `done[d]` is the last step that concerns the peer at distance
    /// `d`, and `done[0]` is the gate. Returns the step after which all peers have got as far.
    pub fn report(&mut self, phase: Phase, done: &[usize], pace: Pace) -> usize {
        let (mut next, mut last) = (1, done[done.len() - 1]);
        for peers in self.batches(pace).into_iter().rev() {
            last = self.signal(&done[..next + peers], phase, next..next + peers);
            next += peers;
        }
        last
    }

    /// How many peers each signal step takes, beginning with the step that cannot be hidden. Each of
    /// the others takes as many as fit in the time of its neighbour's transfers.
    fn batches(&self, pace: Pace) -> Vec<usize> {
        let mut left = if self.signals() {
            self.problem.ranks - 1
        } else {
            0
        };
        let mut batches = Vec::new();
        while left > 0 {
            let peers = match (pace, batches.last()) {
                (Pace::Relaxed, _) => left,
                (Pace::Urgent(_), None) => 1,
                (Pace::Urgent(rows), Some(&neighbours)) => {
                    let each = COPY_US + self.hardware.link_us(rows * self.problem.row_bytes);
                    let fitting =
                        (1..=left).filter(|&it| signal_us(it) <= neighbours as f64 * each);
                    fitting.count().max(2 * neighbours).min(left)
                }
            };
            batches.push(peers);
            left -= peers;
        }
        batches
    }

    /// Joins the lanes, and sorts the steps by when they are expected to start: with one hardware
    /// queue, a step that waits can hold up all that are queued behind it.
    pub fn finish(mut self, schedule: Schedule) -> Plan {
        if self.last(Lane::Copy).is_none() {
            self.push(Lane::Copy, &[START], Action::Start);
        }
        let ends: Vec<usize> = Lane::ALL.iter().filter_map(|&it| self.last(it)).collect();
        self.push(Lane::Main, &ends, Action::Finish);

        let mut plan = Plan {
            problem: *self.problem,
            schedule,
            steps: self.steps,
        };
        let spans = Timeline::of(&plan, self.hardware).spans;
        let mut order: Vec<usize> = (0..spans.len()).collect();
        order.sort_by(|&a, &b| spans[a].start.total_cmp(&spans[b].start));
        let mut place = vec![0; order.len()];
        for (new, &old) in order.iter().enumerate() {
            place[old] = new;
        }
        plan.steps = order.iter().map(|&old| plan.steps[old].clone()).collect();
        for earlier in plan.steps.iter_mut().flat_map(|step| &mut step.after) {
            *earlier = place[*earlier];
        }
        plan
    }

    fn signals(&self) -> bool {
        self.problem.ranks > 1 && self.problem.transport != Transport::Messages
    }

    fn signal(&mut self, after: &[usize], phase: Phase, distances: Range<usize>) -> usize {
        self.push(Lane::Signal, after, Action::Signal { phase, distances })
    }

    fn last(&self, lane: Lane) -> Option<usize> {
        self.steps.iter().rposition(|step| step.lane == lane)
    }
}
