//! What the reducing planners share: where the parts of a sum lie, and their scales.

use std::ops::Range;

use crate::builder::Builder;
use crate::handshake::Gates;
use crate::plan::{Action, Lane, StepId};
use crate::problem::{Problem, Transport};
use crate::slots::shifted;
use crate::spaces::{Region, Space};

/// Where the sum of a rank's slot starts.
#[derive(Clone, Copy)]
pub(super) struct Target {
    space: Space,
    row: usize,
}

impl Target {
    pub fn start_of(space: Space) -> Self {
        Self { space, row: 0 }
    }

    /// The rank's slot of its buffer.
    pub fn own_slot(problem: &Problem) -> Self {
        Self {
            space: Space::Buffer,
            row: problem.own_slot().start,
        }
    }

    /// Where the sum of `rows` of the slot goes.
    pub fn region(self, problem: &Problem, rows: &Range<usize>) -> Region {
        problem.own(self.space, shifted(rows, self.row))
    }
}

/// The sum of this rank's slot over all ranks.
pub(super) struct Sum {
    pub lane: Lane,
    /// Holds this rank's part, in its slot.
    pub own_part: Space,
    /// Holds each peer's part, at [`part_from`].
    pub other_parts: Space,
    pub target: Target,
}

impl Sum {
    /// Sums `rows` of the slot, counted from its start.
    pub fn plan(&self, builder: &mut Builder, after: StepId, rows: Range<usize>) -> StepId {
        let problem = builder.problem;
        let sum = Action::Sum {
            own: problem.own(self.own_part, shifted(&rows, problem.own_slot().start)),
            output: self.target.region(problem, &rows),
            others: problem.own(self.other_parts, rows),
        };
        builder.push(self.lane, &[after], sum)
    }
}

/// Where in `space` the part from `sender` lands.
pub(super) fn part_from(problem: &Problem, sender: usize, space: Space) -> Region {
    let rows = 0..problem.own_slot().len();
    problem.own(space, problem.slots().in_block(sender, &rows))
}

/// Gives every rank this rank's scale, if there is one. Returns the step after which it has gone.
pub(super) fn share_scale(builder: &mut Builder, gates: &Gates) -> StepId {
    let problem = builder.problem;
    let mut last = gates.all;
    if !problem.scales_parts() {
        return last;
    }
    for distance in 0..problem.ranks {
        let scale = problem.own(Space::Scale, 0..1);
        last = if distance > 0 && problem.transport == Transport::Messages {
            let sender = problem.peers().behind(distance);
            let receive = problem.own(Space::Scales, sender..sender + 1);
            builder.exchange(&[], distance, scale, receive)
        } else {
            let to = problem.at(distance, Space::Scales, problem.rank..problem.rank + 1);
            builder.copy(&[gates.all], scale, to)
        };
    }
    last
}
