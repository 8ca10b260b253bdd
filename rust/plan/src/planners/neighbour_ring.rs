//! All-gather from neighbour to neighbour, for links that fetching from every peer would share.
//!
//! ```text
//! signal  open |            | close, open    | close, open ...       | close
//! copy         | send slot r | send slot r+1  | ... | send slot r+P-2 |
//! ```
//!
//! Each rank sends to the rank behind it: first its own slot, then each that it has received. So the
//! slots arrive in the same order as when they are fetched, and only one transfer crosses any cut
//! between neighbours. They are sent and not fetched because a PCIe write needs no answer.
//!
//! Each ring chunk gets the usual handshake, with that one neighbour. `Close` announces it. The next
//! `Open` tells that the flag has been lowered, and runs while the next ring chunk is on the link. So two
//! flags serve any number of ring chunks, and nothing counts.

use std::ops::Range;

use super::equal_scales;
use super::ready_rows::ReadyRows;
use crate::builder::Builder;
use crate::handshake::Pace;
use crate::plan::{Phase, RowCopy, StepId};
use crate::problem::{Problem, Transport};
use crate::ring_chunks::RingChunks;
use crate::spaces::{Region, Space};

/// Gathers the peers' slots into `target` once step `after` has finished.
pub(super) fn plan(
    builder: &mut Builder,
    ring: &RingChunks,
    after: StepId,
    target: Space,
) -> ReadyRows {
    let problem = builder.problem;
    let arrivals = match problem.transport {
        Transport::Messages => by_messages(builder, ring, after),
        Transport::Copies | Transport::Multicast => by_copies(builder, ring, after),
    };
    if target == Space::Buffer {
        return arrivals;
    }
    // A peer reaches only the buffer, so any other target is filled from there.
    let copy_out = |rows: Range<usize>| {
        let [from, to] = [Space::Buffer, target].map(|space| problem.own(space, rows.clone()));
        let step = builder.copy(&arrivals.providers(&rows), vec![RowCopy { from, to }]);
        (rows, step)
    };
    ReadyRows(problem.peers_rows().map(copy_out).into())
}

fn by_copies(builder: &mut Builder, ring: &RingChunks, after: StepId) -> ReadyRows {
    let (problem, mut arrivals) = (builder.problem, ReadyRows::default());
    let behind = problem.ranks - 1;
    // Only the first `Open` guards memory: every ring chunk lands on rows of its own.
    builder.gates[behind] = signal_then_lower(builder, Phase::Open, after);
    for (index, chunk) in ring.all().enumerate() {
        if index > 0 {
            // Lets the sender announce its next ring chunk, and waits for the same leave.
            builder.signal(&[], Phase::Open, behind..behind + 1, behind..behind + 1);
        }
        let from = problem.own(Space::Buffer, chunk.sent.clone());
        let to = problem.at(behind, Space::Buffer, chunk.sent.clone());
        let scales =
            scales_with(problem, &chunk.sent).map(|owner| match problem.compares_scales() {
                true => equal_scales::copy(problem, owner, to.rank),
                false => RowCopy {
                    from: Region::scales(problem.rank, owner),
                    to: Region::scales(to.rank, owner),
                },
            });
        let copies = [RowCopy { from, to }].into_iter().chain(scales);
        let sent = builder.copy(&arrivals.providers(&chunk.sent), copies.collect());
        arrivals.add(
            chunk.received,
            signal_then_lower(builder, Phase::Close, sent),
        );
    }
    arrivals
}

/// The rank whose scale or block scales go with a ring chunk, if that is the first of its slot.
fn scales_with(problem: &Problem, rows: &Range<usize>) -> Option<usize> {
    let starts_slot = rows.start.is_multiple_of(problem.slots().block());
    let has_scales = problem.gathers_scales() || problem.compares_scales();
    let carries_scales = has_scales && starts_slot && !rows.is_empty();
    carries_scales.then(|| problem.slots().owner(rows.start))
}

/// Returns the step that waits. Lowering the flag is left to another, off the critical path.
fn signal_then_lower(builder: &mut Builder, phase: Phase, after: StepId) -> StepId {
    let neighbour = builder.problem.ranks - 1..builder.problem.ranks;
    let step = builder.signal(&[after], phase, neighbour.clone(), 0..0);
    builder.signal(&[], phase, 0..0, neighbour);
    step
}

/// Messages synchronise the ranks by themselves.
fn by_messages(builder: &mut Builder, ring: &RingChunks, after: StepId) -> ReadyRows {
    let (problem, mut arrivals) = (builder.problem, ReadyRows::default());
    let (peers, behind) = (problem.peers(), problem.ranks - 1);
    builder.open(after, Pace::Relaxed);
    for chunk in ring.all() {
        if let Some(owner) = scales_with(problem, &chunk.sent).filter(|_| problem.gathers_scales())
        {
            let scales_of = |owner| Region::scales(peers.rank, owner % peers.ranks);
            builder.exchange(&[], behind, [owner, owner + 1].map(scales_of));
        }
        let rows =
            [chunk.sent, chunk.received.clone()].map(|rows| problem.own(Space::Buffer, rows));
        arrivals.add(chunk.received, builder.exchange(&[], behind, rows));
    }
    for hop in (0..behind).filter(|_| problem.compares_scales()) {
        let scales = equal_scales::message(problem, peers.ahead(hop), peers.ahead(hop + 1));
        builder.exchange(&[], behind, scales);
    }
    arrivals
}
