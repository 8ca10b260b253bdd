//! What the reducing planners share: where the parts of a sum lie, and their scales.

use std::ops::Range;

use crate::builder::Builder;
use crate::plan::{Action, Lane, RowCopy, StepId};
use crate::problem::{Problem, Transport};
use crate::slots::shifted;
use crate::spaces::{Region, Space};

/// Sums `rows` of this rank's slot over all ranks. They count from the start of the slot.
pub(super) fn plan(builder: &mut Builder, after: StepId, rows: Range<usize>) -> StepId {
    let problem = builder.problem;
    let (lane, own_part) = match problem.operation.is_bulk() {
        true => (Lane::Sum, Space::Buffer),
        false => (Lane::Main, Space::Staging),
    };
    let sum = Action::Sum {
        own: problem.own(own_part, shifted(&rows, problem.own_slot().start)),
        others: part_from(problem, 0, &rows),
        output: problem.sum_target(&rows),
    };
    builder.push(lane, &[after], sum)
}

/// Where `rows` of the part from `sender` land. A bulk call's buffer has no room for them.
pub(super) fn part_from(problem: &Problem, sender: usize, rows: &Range<usize>) -> Region {
    let space = match problem.operation.is_bulk() {
        true => Space::Staging,
        false => Space::Buffer,
    };
    problem.own(space, problem.slots().in_block(sender, rows))
}

/// Gives every rank this rank's scale, if there is one. Signals to any peer then follow all of that.
pub(super) fn share_scale(builder: &mut Builder) {
    let (problem, peers) = (builder.problem, builder.problem.peers());
    for distance in (0..peers.ranks).filter(|_| problem.scales_parts()) {
        let from = problem.own(Space::Scale, 0..1);
        let sent = if distance > 0 && problem.transport == Transport::Messages {
            let receive = Region::scales(peers.rank, peers.behind(distance));
            builder.exchange(&[], distance, [from, receive])
        } else {
            let to = Region::scales(peers.ahead(distance), peers.rank);
            builder.copy(&[builder.all_open()], vec![RowCopy { from, to }])
        };
        builder.latest.fill(sent);
    }
}
