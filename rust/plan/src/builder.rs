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
    /// Phases that take one step, as a GEMM hides them.
    hidden: &'a [Phase],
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
    pub fn new(problem: &'a Problem, hardware: &'a Hardware, hidden: &'a [Phase]) -> Self {
        let mut builder = Self {
            problem,
            hardware,
            hidden,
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

    /// Whether `step` comes after `earlier`, directly or not.
    pub fn follows(&self, step: usize, earlier: usize) -> bool {
        self.follows[step][self.steps[earlier].lane as usize] > earlier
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
        let pace = self.pace_of(Phase::Open, pace);
        let (mut gates, batches) = (vec![after], self.batches(pace, |_| true));
        let awaited = matches!(pace, Pace::Urgent(_)) && batches.len() == 1;
        for peers in batches {
            let distances = gates.len()..gates.len() + peers;
            gates[0] = self.signal(&[after], Phase::Open, distances.clone(), awaited);
            gates.resize(distances.end, gates[0]);
        }
        gates
    }

    /// Reports progress to each peer. `done[d]` is the last step that concerns the peer at distance
    /// `d`, and `done[0]` is the gate. Returns the step after which all peers have got as far,
    /// which is `awaited` if the call's end hangs on other work that follows it.
    pub fn report(&mut self, phase: Phase, done: &[usize], pace: Pace, awaited: bool) -> usize {
        let (pace, awaited) = (
            self.pace_of(phase, pace),
            awaited && !self.hidden.contains(&phase),
        );
        let (mut next, mut last) = (1, done[done.len() - 1]);
        // Peers whose rows go in one step hear of it in one step.
        let may_leave = |peers: usize| peers == 0 || done[peers] != done[peers + 1];
        for peers in self.batches(pace, may_leave).into_iter().rev() {
            last = self.signal(&done[..next + peers], phase, next..next + peers, awaited);
            next += peers;
        }
        last
    }

    fn pace_of(&self, phase: Phase, pace: Pace) -> Pace {
        match self.hidden.contains(&phase) {
            true => Pace::Relaxed,
            false => pace,
        }
    }

    /// How many peers each signal step takes, beginning with the step that cannot be hidden. Each of
    /// the others takes as many as fit in the time of its neighbour's transfers, as nearly as it can
    /// while it `may_leave` the rest.
    fn batches(&self, pace: Pace, may_leave: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut left = if self.signals() {
            self.problem.ranks - 1
        } else {
            0
        };
        let mut batches = Vec::new();
        while left > 0 {
            let wanted = match (pace, batches.last()) {
                (Pace::Relaxed, _) => left,
                (Pace::Urgent(_), None) => 1,
                (Pace::Urgent(rows), Some(&neighbours)) => {
                    let each = COPY_US + self.hardware.link_us(rows * self.problem.row_bytes);
                    let fitting =
                        (1..=left).filter(|&it| signal_us(it) <= neighbours as f64 * each);
                    fitting.count().max(2 * neighbours).min(left)
                }
            };
            let mut nearest = (1..=wanted).rev().chain(wanted..=left);
            let peers = nearest.find(|it| may_leave(left - it)).unwrap_or(left);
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
        // A step that only lowers flags gives way to the work that has waited for them.
        let turn = |index: usize| match &plan.steps[index].action {
            Action::Signal { distances, .. } if distances.is_empty() => spans[index].end,
            _ => spans[index].start,
        };
        let mut order: Vec<usize> = (0..spans.len()).collect();
        order.sort_by_key(|&it| plan.steps[it].lane != Lane::Main);
        order.sort_by(|&a, &b| turn(a).total_cmp(&turn(b)));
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

    /// Lowering takes time, so the step for the farthest peer lowers all of a phase's flags. If that
    /// step is `awaited`, they are left to one of their own.
    fn signal(
        &mut self,
        after: &[usize],
        phase: Phase,
        distances: Range<usize>,
        awaited: bool,
    ) -> usize {
        let signal = |distances, lowered| Action::Signal {
            phase,
            distances,
            lowered,
        };
        let (all, last) = (1..self.problem.ranks, distances.end == self.problem.ranks);
        if last && !awaited {
            return self.push(Lane::Signal, after, signal(distances, all));
        }
        let step = self.push(Lane::Signal, after, signal(distances, 0..0));
        if last {
            self.push(Lane::Signal, &[], signal(0..0, all));
        }
        step
    }

    fn last(&self, lane: Lane) -> Option<usize> {
        self.steps.iter().rposition(|step| step.lane == lane)
    }
}
