//! All-gather.
//!
//! ```text
//! signal  open |                                          | close
//! copy         | slot r+1 | slot r+2 | ... | slot r+P-1   |
//! ```
//!
//! Each rank fetches every slot straight from its owner, so it knows of an arrival without a signal.
//! At any time the ranks read from different peers. With multicast each rank instead writes its slot
//! to all others at once, and the slots have arrived when all have closed. Where the peers'
//! transfers would share a link, the slots go round the [`neighbour_ring`] instead.
//!
//! Block scales go in one batch with the first rows of their slot, and never by multicast.

use std::ops::Range;

use super::fetches::{self, Ends};
use super::ready_rows::{ReadyRows, cut};
use super::{equal_scales, neighbour_ring};
use crate::builder::Builder;
use crate::handshake::{Lowering, Pace};
use crate::plan::{Action, Lane, Phase, RowCopy, StepId};
use crate::problem::{Problem, Transport};
use crate::ring_chunks::RingChunks;
use crate::spaces::{Region, Space};

/// Gathers the peers' slots into `target` once step `after` has finished, in chunks that end where
/// `gemms` do.
pub(super) fn plan(
    builder: &mut Builder,
    after: StepId,
    target: Space,
    gemms: &[Range<usize>],
    pace: Pace,
) -> ReadyRows {
    let (problem, mut arrivals) = (builder.problem, ReadyRows::default());
    let multicasts = problem.transport == Transport::Multicast && !problem.gathers_scales();
    if multicasts && target == Space::Buffer && problem.ranks > 1 {
        return multicast(builder, after);
    }
    if let Some(ring_chunks) = RingChunks::of(problem, builder.hardware) {
        return neighbour_ring::plan(builder, &ring_chunks, after, target);
    }
    let fetch = |distance, rows: Range<usize>| RowCopy {
        from: problem.at(distance, Space::Buffer, rows.clone()),
        to: problem.own(target, rows),
    };
    let are_plain = problem.transport != Transport::Messages && !problem.gathers_scales();
    if problem.operation.is_bulk() && are_plain && !problem.slots().any_is_empty() {
        let whole_slot = |distance| fetch(distance, problem.slot_at(distance));
        fetches::open(builder, after);
        fetches::fetch(builder, Ends::Both, whole_slot);
        fetches::close(builder);
        return arrivals;
    }
    builder.open(after, pace);
    for distance in problem.peers().distances() {
        let (slot, owner) = (problem.slot_at(distance), problem.peers().ahead(distance));
        if problem.transport == Transport::Messages {
            // An exchange receives from behind, so it goes the other way round the ring.
            let backwards = problem.ranks - distance;
            if problem.gathers_scales() {
                let scales = [problem.rank, owner].map(|owner| Region::scales(problem.rank, owner));
                builder.exchange(&[], backwards, scales);
            }
            let send = problem.own(Space::Buffer, problem.own_slot());
            let receive = problem.own(target, slot.clone());
            arrivals.add(slot, builder.exchange(&[], backwards, [send, receive]));
            continue;
        }
        for rows in cut(&slot, gemms) {
            let mut copies = vec![fetch(distance, rows.clone())];
            copies.extend(scales_with(problem, &rows));
            arrivals.add(rows, builder.copy(&[], copies));
        }
    }
    equal_scales::send_to_all(builder);
    builder.report(Phase::Close, pace, Lowering::InLastSignal);
    arrivals
}

/// The fetch of a slot's block scales, if `rows` are its first.
pub(super) fn scales_with(problem: &Problem, rows: &Range<usize>) -> Option<RowCopy> {
    let starts_slot = rows.start.is_multiple_of(problem.slots().block());
    (problem.gathers_scales() && starts_slot).then(|| {
        let owner = problem.slots().owner(rows.start);
        let [from, to] = [owner, problem.rank].map(|rank| Region::scales(rank, owner));
        RowCopy { from, to }
    })
}

fn multicast(builder: &mut Builder, after: StepId) -> ReadyRows {
    builder.open(after, Pace::Relaxed);
    // The multicast follows the scales on their lane.
    equal_scales::send_to_all(builder);
    let (rows, others) = (builder.problem.own_slot(), builder.problem.peers_rows());
    let sent = builder.push(
        Lane::Copy,
        &[builder.all_open()],
        Action::Multicast { rows },
    );
    builder.latest.fill(sent);
    let closed = builder.report(Phase::Close, Pace::Relaxed, Lowering::InOwnStep);
    ReadyRows(others.map(|rows| (rows, closed)).into())
}
