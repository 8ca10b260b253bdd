//! The signals that all planners share.
//!
//! A rank opens its buffer to each peer, and each peer closes it again before the call ends. So
//! between calls only the owner touches a buffer. The two signals also protect each other's flags:
//! a rank lowers one before it raises the other, and its peer raises the first again only after
//! that. No counter is needed, and a captured graph can be replayed as it is.

use std::ops::Range;

use crate::builder::Builder;
use crate::plan::{Action, Lane, Phase, StepId};
use crate::problem::Transport;

/// How many steps a phase's signals take. Each further step costs a little CPU time.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// One step for all peers.
    Relaxed,
    /// A GEMM or a sum is waiting. The peer on the critical path gets a step of its own, and the
    /// other steps run beside the transfers, which take so many rows to each peer.
    Urgent(usize),
    /// A step for so many peers on the critical path, and one for the rest.
    Split(usize),
}

/// Which step lowers a phase's flags, which takes time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lowering {
    /// The phase's last signal step.
    InLastSignal,
    /// A separate step, off the critical path: for when other work waits on the last signal.
    InOwnStep,
    /// That separate step, when the planner [asks for it](Builder::lower).
    ByCaller,
}

impl Builder<'_> {
    /// Opens this rank's buffer once step `after` has finished, and sets the peers' gates.
    ///
    /// The gates lie on the signal lane even where nothing is signalled. That is the stream on which
    /// PyTorch fills the buffer, so whatever follows a gate sees the contents.
    pub fn open(&mut self, after: StepId, pace: Pace) {
        let pace = self.pace_of(Phase::Open, pace);
        let sizes = self.peers_per_step(pace, |_| true);
        let lowering = match sizes.len() == 1 && !matches!(pace, Pace::Relaxed) {
            true => Lowering::InOwnStep,
            false => Lowering::InLastSignal,
        };
        if sizes.is_empty() {
            let gate = self.push(Lane::Signal, &[after], Action::Start);
            self.gates.fill(gate);
        }
        let mut nearest = 1;
        for size in sizes {
            let gate = self.signal_peers(&[after], Phase::Open, nearest..nearest + size, lowering);
            self.gates[nearest..].fill(gate);
            nearest += size;
        }
        let all_open = self.all_open();
        self.latest.fill(all_open);
    }

    /// Signals `phase` to each peer once its transfers have finished. Returns the step after which
    /// all peers have signalled the same to this rank.
    pub fn report(&mut self, phase: Phase, pace: Pace, lowering: Lowering) -> StepId {
        let lowering = match self.hidden.contains(&phase) {
            true => Lowering::InLastSignal,
            false => lowering,
        };
        // Peers whose rows go in one batch hear of it in one step.
        let done = self.latest.clone();
        let may_split = |nearer: usize| nearer == 0 || done[nearer] != done[nearer + 1];
        let sizes = self.peers_per_step(self.pace_of(phase, pace), may_split);
        // Here the farthest peer is the one on the critical path.
        let (mut nearest, mut last) = (1, self.last_transfer());
        for size in sizes.into_iter().rev() {
            let end = nearest + size;
            last = self.signal_peers(&done[..end], phase, nearest..end, lowering);
            nearest = end;
        }
        last
    }

    /// Lowers the flags of a phase that was reported with [`Lowering::ByCaller`].
    pub fn lower(&mut self, phase: Phase) {
        if !self.hidden.contains(&phase) {
            self.signal(&[], phase, 0..0, self.problem.peers().distances());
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
        // Messages synchronise the ranks by themselves.
        if self.problem.transport == Transport::Messages {
            return Vec::new();
        }
        let (mut left, mut sizes) = (self.problem.ranks - 1, Vec::new());
        while left > 0 {
            let wanted = match (pace, sizes.last()) {
                (Pace::Relaxed, _) | (Pace::Split(_), Some(_)) => left,
                (Pace::Split(urgent_peers), None) => urgent_peers.min(left),
                (Pace::Urgent(_), None) => 1,
                (Pace::Urgent(rows_per_peer), Some(&previous)) => {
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
    fn signal_peers(
        &mut self,
        after: &[StepId],
        phase: Phase,
        distances: Range<usize>,
        lowering: Lowering,
    ) -> StepId {
        let all = self.problem.peers().distances();
        let ends_phase = distances.end == all.end;
        if ends_phase && lowering == Lowering::InLastSignal {
            return self.signal(after, phase, distances, all);
        }
        let step = self.signal(after, phase, distances, 0..0);
        if ends_phase && lowering == Lowering::InOwnStep {
            self.signal(&[], phase, 0..0, all);
        }
        step
    }

    /// Adds an [`Action::Signal`].
    pub fn signal(
        &mut self,
        after: &[StepId],
        phase: Phase,
        distances: Range<usize>,
        lowered: Range<usize>,
    ) -> StepId {
        let action = Action::Signal {
            phase,
            distances,
            lowered,
        };
        self.push(Lane::Signal, after, action)
    }
}
