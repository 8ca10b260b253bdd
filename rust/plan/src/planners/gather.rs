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

use super::fetches::{Ends, Fetches};
use super::pieces::{Piece, cut};
use super::{equal_scales, neighbour_ring};
use crate::builder::Builder;
use crate::handshake::{Handshake, LatestTransfers, Lowering, Pace};
use crate::plan::{Action, Lane, Phase, RowCopy, StepId};
use crate::problem::Transport;
use crate::ring_chunks::RingChunks;
use crate::spaces::{Region, Space};

/// Gathers the peers' slots into `target` once step `after` has finished, in pieces that end where
/// `gemms` do. Returns the pieces.
pub(super) fn plan(
    builder: &mut Builder,
    handshake: &Handshake,
    after: StepId,
    target: Space,
    gemms: &[Range<usize>],
    pace: Pace,
) -> Vec<Piece> {
    let problem = builder.problem;
    let multicasts = problem.transport == Transport::Multicast && !problem.gathers_scales();
    if multicasts && target == Space::Buffer && problem.ranks > 1 {
        return multicast(builder, handshake, after);
    }
    if let Some(ring_chunks) = RingChunks::of(problem, handshake.hardware) {
        return neighbour_ring::plan(builder, &ring_chunks, after, target);
    }
    let are_plain = problem.transport != Transport::Messages && !problem.gathers_scales();
    if problem.gemm_spaces().is_none() && are_plain && !problem.slots().any_is_empty() {
        let mut fetches = Fetches::open(builder, handshake, after);
        fetches.fetch(builder, Ends::BOTH, |distance| RowCopy {
            from: problem.at(distance, Space::Buffer, problem.slot_at(distance)),
            to: problem.own(target, problem.slot_at(distance)),
        });
        fetches.close(builder, handshake);
        return Vec::new();
    }
    let gates = handshake.open(builder, after, pace);
    let mut pieces = Vec::new();
    let mut transfers = LatestTransfers::new(problem, gates.all);
    for distance in problem.peers().distances() {
        let (gate, slot) = ([gates.peer(distance)], problem.slot_at(distance));
        let owner = problem.peers().ahead(distance);
        let mut arrives = |rows, step| {
            transfers.set(distance, step);
            pieces.push(Piece { rows, step });
        };
        if problem.transport == Transport::Messages {
            // An exchange receives from behind, so it goes the other way round the ring.
            let backwards = problem.ranks - distance;
            if problem.gathers_scales() {
                let scales_of = |owner| Region::scales(problem.rank, owner);
                builder.exchange(&gate, backwards, scales_of(problem.rank), scales_of(owner));
            }
            let send = problem.own(Space::Buffer, problem.own_slot());
            let receive = problem.own(target, slot.clone());
            arrives(slot, builder.exchange(&gate, backwards, send, receive));
            continue;
        }
        for rows in cut(&slot, gemms) {
            let from = problem.at(distance, Space::Buffer, rows.clone());
            let to = problem.own(target, rows.clone());
            let step = match rows.start == slot.start {
                true => builder.copy_with_scales(&gate, from, to, owner),
                false => builder.copy(&gate, from, to),
            };
            arrives(rows, step);
        }
    }
    equal_scales::send_to_all(builder, gates.all, &mut transfers);
    let lowering = Lowering::InLastSignal;
    handshake.report(builder, Phase::Close, &transfers, pace, lowering);
    pieces
}

fn multicast(builder: &mut Builder, handshake: &Handshake, after: StepId) -> Vec<Piece> {
    let (problem, pace) = (builder.problem, Pace::Relaxed);
    let gates = handshake.open(builder, after, pace);
    // The multicast follows the scales on their lane.
    equal_scales::send_to_all(
        builder,
        gates.all,
        &mut LatestTransfers::new(problem, after),
    );
    let rows = problem.own_slot();
    let others = [0..rows.start, rows.end..problem.rows];
    let sent = builder.push(Lane::Copy, &[gates.all], Action::Multicast { rows });
    let transfers = LatestTransfers::new(problem, sent);
    let step = handshake.report(builder, Phase::Close, &transfers, pace, Lowering::InOwnStep);
    others.map(|rows| Piece { rows, step }).into()
}
