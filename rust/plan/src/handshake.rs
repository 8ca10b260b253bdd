//! The signals that all planners share.
//!
//! A rank opens its buffer to each peer, and each peer closes it again before the call ends. So
//! between calls only the owner touches a buffer. The two signals also protect each other's flags:
//! a rank lowers one before it raises the other, and its peer raises the first again only after
//! that. No counter is needed, and a captured graph can be replayed as it is.

use std::ops::Range;

use crate::builder::Builder;
use crate::cost::Hardware;
use crate::plan::{Action, Lane, Phase, StepId};
use crate::problem::{Problem, Transport};

/// Adds a plan's signal steps.
pub(crate) struct Handshake<'a> {
    pub problem: &'a Problem,
    pub hardware: &'a Hardware,
    /// Phases that end while a GEMM is still running. Nothing waits for them, so each takes one
    /// step whatever the planner asks for.
    pub hidden: &'a [Phase],
}

/// How many steps a phase's signals take. Each further step costs a little CPU time.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// One step for all peers.
    Relaxed,
    /// A GEMM or a sum is waiting. The peer on the critical path gets a step of its own, and the
    /// other steps run beside the transfers.
    Urgent { rows_per_peer: usize },
    /// A step for so many peers on the critical path, and one for the rest.
    Split { urgent_peers: usize },
}

/// Which step lowers a phase's flags, which takes time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lowering {
    /// The phase's last signal step.
    InLastSignal,
    /// A separate step, off the critical path: for when other work waits on the last signal.
    InOwnStep,
    /// That separate step, when the planner [asks for it](Handshake::lower).
    ByCaller,
}

/// The steps after which peers' buffers may be touched.
pub(crate) struct Gates {
    /// From distance 1 on.
    peers: Vec<StepId>,
    /// After this step, all may.
    pub all: StepId,
}

impl Gates {
    pub fn peer(&self, distance: usize) -> StepId {
        self.peers[distance - 1]
    }
}

/// The latest step that concerns each peer, which a signal to that peer must follow.
pub(crate) struct LatestTransfers {
    /// By distance. Entry 0 is for no peer, and keeps the step that all started from.
    steps: Vec<StepId>,
}

impl LatestTransfers {
    /// All peers start from `step`.
    pub fn new(problem: &Problem, step: StepId) -> Self {
        let steps = vec![step; problem.ranks];
        Self { steps }
    }

    pub fn set(&mut self, distance: usize, step: StepId) {
        self.steps[distance] = step;
    }

    /// That of the farthest peer, which is served last.
    pub fn last(&self) -> StepId {
        self.steps[self.steps.len() - 1]
    }
}

impl Handshake<'_> {
    /// Opens this rank's buffer once step `after` has finished.
    ///
    /// The gates lie on the signal lane even where nothing is signalled. That is the stream on which
    /// PyTorch fills the buffer, so whatever follows a gate sees the contents.
    pub fn open(&self, builder: &mut Builder, after: StepId, pace: Pace) -> Gates {
        if self.signalled_peers() == 0 {
            let all = builder.push(Lane::Signal, &[after], Action::Start);
            let peers = vec![all; self.problem.ranks - 1];
            return Gates { peers, all };
        }
        let pace = self.pace_of(Phase::Open, pace);
        let sizes = self.peers_per_step(pace, |_| true);
        let lowering = match (pace, sizes.len()) {
            (Pace::Urgent { .. } | Pace::Split { .. }, 1) => Lowering::InOwnStep,
            (Pace::Urgent { .. } | Pace::Split { .. } | Pace::Relaxed, _) => Lowering::InLastSignal,
        };
        let (mut peers, mut all) = (Vec::new(), after);
        for size in sizes {
            let nearest = peers.len() + 1;
            let distances = nearest..nearest + size;
            all = self.signal(builder, &[after], Phase::Open, distances, lowering);
            peers.resize(peers.len() + size, all);
        }
        Gates { peers, all }
    }

    /// Signals `phase` to each peer once its transfers have finished. Returns the step after which
    /// all peers have signalled the same to this rank.
    pub fn report(
        &self,
        builder: &mut Builder,
        phase: Phase,
        transfers: &LatestTransfers,
        pace: Pace,
        lowering: Lowering,
    ) -> StepId {
        let lowering = match self.hidden.contains(&phase) {
            true => Lowering::InLastSignal,
            false => lowering,
        };
        // Peers whose rows go in one batch hear of it in one step.
        let done = &transfers.steps;
        let may_split = |nearer: usize| nearer == 0 || done[nearer] != done[nearer + 1];
        let sizes = self.peers_per_step(self.pace_of(phase, pace), may_split);
        // Here the farthest peer is the one on the critical path.
        let (mut nearest, mut last) = (1, transfers.last());
        for size in sizes.into_iter().rev() {
            let end = nearest + size;
            last = self.signal(builder, &done[..end], phase, nearest..end, lowering);
            nearest = end;
        }
        last
    }

    /// Lowers the flags of a phase that was reported with [`Lowering::ByCaller`].
    pub fn lower(&self, builder: &mut Builder, phase: Phase) {
        if !self.hidden.contains(&phase) {
            let lower = Action::Signal {
                phase,
                distances: 0..0,
                lowered: self.problem.peers().distances(),
            };
            builder.push(Lane::Signal, &[], lower);
        }
    }

    /// Messages synchronise the ranks by themselves.
    fn signalled_peers(&self) -> usize {
        match self.problem.transport {
            Transport::Copies | Transport::Multicast => self.problem.ranks - 1,
            Transport::Messages => 0,
        }
    }

    fn pace_of(&self, phase: Phase, wanted: Pace) -> Pace {
        match self.hidden.contains(&phase) {
            true => Pace::Relaxed,
            false => wanted,
        }
    }

    /// How many peers each signal step takes, beginning with the step on the critical path.
    ///
    /// Each further step takes as many as it can signal during the transfers to the peers of the
    /// step before, and at least twice as many as that one. `may_split(n)` tells whether a step may
    /// leave `n` peers for the steps that follow; if not, it takes the nearest number that may.
    fn peers_per_step(&self, pace: Pace, may_split: impl Fn(usize) -> bool) -> Vec<usize> {
        let (mut left, mut sizes) = (self.signalled_peers(), Vec::new());
        while left > 0 {
            let wanted = match (pace, sizes.last()) {
                (Pace::Relaxed, _) | (Pace::Split { .. }, Some(_)) => left,
                (Pace::Split { urgent_peers }, None) => urgent_peers.min(left),
                (Pace::Urgent { .. }, None) => 1,
                (Pace::Urgent { rows_per_peer }, Some(&previous)) => {
                    let bytes = rows_per_peer * self.problem.row_bytes;
                    let cover_us = previous as f64
                        * (self.hardware.overheads.copy_us + self.hardware.link_us(bytes));
                    let fitting = (1..=left)
                        .filter(|&peers| self.hardware.overheads.signal_us(peers) <= cover_us);
                    fitting.count().max(2 * previous).min(left)
                }
            };
            let mut choices = (1..=wanted).rev().chain(wanted..=left);
            let size = choices.find(|size| may_split(left - size)).unwrap_or(left);
            sizes.push(size);
            left -= size;
        }
        sizes
    }

    /// Adds a signal step. With the farthest peer the phase ends, and all its flags are lowered.
    fn signal(
        &self,
        builder: &mut Builder,
        after: &[StepId],
        phase: Phase,
        distances: Range<usize>,
        lowering: Lowering,
    ) -> StepId {
        let signal = |distances, lowered| Action::Signal {
            phase,
            distances,
            lowered,
        };
        let all = self.problem.peers().distances();
        let ends_phase = distances.end == all.end;
        if ends_phase && lowering == Lowering::InLastSignal {
            return builder.push(Lane::Signal, after, signal(distances, all));
        }
        let step = builder.push(Lane::Signal, after, signal(distances, 0..0));
        if ends_phase && lowering == Lowering::InOwnStep {
            builder.push(Lane::Signal, &[], signal(0..0, all));
        }
        step
    }
}
