//! What the reducing planners share: where the parts of a sum lie, and their scales.

use std::ops::Range;

use crate::builder::{Builder, Gates};
use crate::{Action, Lane, Region, Space, Transport};

/// The space and the row at which the sum of a rank's slot starts.
pub(super) type Target = (Space, usize);

/// Where in `space` the part from `rank` lands.
pub(super) fn part_of(builder: &Builder, rank: usize, space: Space) -> Region {
    let problem = builder.problem;
    let start = rank * problem.block();
    builder.own(space, start..start + problem.slot(problem.rank).len())
}

/// Sums `rows` of this rank's slot, counted from its start. `spaces` holds this rank's part and
/// the others'.
pub(super) fn plan(
    builder: &mut Builder,
    lane: Lane,
    after: usize,
    spaces: (Space, Space),
    rows: Range<usize>,
    target: Target,
) -> usize {
    let from = |start: usize| start + rows.start..start + rows.end;
    let slot = builder.problem.slot(builder.problem.rank);
    let sum = Action::Sum {
        own: builder.own(spaces.0, from(slot.start)),
        others: builder.own(spaces.1, from(0)),
        output: builder.own(target.0, from(target.1)),
    };
    builder.push(lane, &[after], sum)
}

/// Gives every rank this rank's scale, if there is one. Returns the step after which it has gone.
pub(super) fn share_scale(builder: &mut Builder, gates: &Gates) -> usize {
    let problem = builder.problem;
    let mut last = gates[0];
    if !problem.scaled {
        return last;
    }
    for distance in 0..problem.ranks {
        let scale = builder.own(Space::Scale, 0..1);
        last = if distance > 0 && problem.transport == Transport::Messages {
            let sender = problem.behind(distance);
            let receive = builder.own(Space::Scales, sender..sender + 1);
            builder.exchange(&[], distance, scale, receive)
        } else {
            let to = builder.at(distance, Space::Scales, problem.rank..problem.rank + 1);
            builder.copy(&[gates[0]], scale, to)
        };
    }
    last
}
