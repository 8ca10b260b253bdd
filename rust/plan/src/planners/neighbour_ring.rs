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
use super::pieces::{Piece, providers};
use crate::builder::Builder;
use crate::plan::{Action, Lane, Phase, RowCopy, StepId};
use crate::problem::{Problem, Transport};
use crate::ring_chunks::RingChunks;
use crate::spaces::{Region, Space};

/// Gathers the peers' slots into `target` once step `after` has finished. Returns the pieces.
pub(super) fn plan(
    builder: &mut Builder,
    ring_chunks: &RingChunks,
    after: StepId,
    target: Space,
) -> Vec<Piece> {
    let problem = builder.problem;
    let pieces = match problem.transport {
        Transport::Messages => by_messages(builder, ring_chunks, after),
        Transport::Copies | Transport::Multicast => by_copies(builder, ring_chunks, after),
    };
    if target == Space::Buffer {
        return pieces;
    }
    // A peer reaches only the buffer, so any other target is filled from there.
    let own = problem.own_slot();
    let copy_out = |rows: Range<usize>| {
        let [from, to] = [Space::Buffer, target].map(|space| problem.own(space, rows.clone()));
        let step = builder.copy(&providers(&pieces, &rows), from, to);
        Piece { rows, step }
    };
    [0..own.start, own.end..problem.rows].map(copy_out).into()
}

fn by_copies(builder: &mut Builder, ring_chunks: &RingChunks, after: StepId) -> Vec<Piece> {
    let problem = builder.problem;
    let behind = problem.ranks - 1;
    let mut pieces = Vec::new();
    let mut gate = None;
    for ring_chunk in ring_chunks.all() {
        // Only the first `Open` guards memory: every ring chunk lands on rows of its own.
        let gate = match gate {
            None => *gate.insert(signal_then_lower(builder, Phase::Open, after)),
            Some(gate) => {
                acknowledge(builder);
                gate
            }
        };
        let rows = ring_chunk.sent(problem);
        let ready = [vec![gate], providers(&pieces, &rows)].concat();
        let from = problem.own(Space::Buffer, rows.clone());
        let to = problem.at(behind, Space::Buffer, rows.clone());
        let sent = match scales_with(problem, &rows) {
            Some(owner) if problem.compares_scales() => {
                let scale = equal_scales::copy(problem, owner, to.rank);
                builder.copy_all(&ready, vec![RowCopy { from, to }, scale])
            }
            Some(owner) => builder.copy_with_scales(&ready, from, to, owner),
            None => builder.copy(&ready, from, to),
        };
        pieces.push(Piece {
            rows: ring_chunk.received(problem),
            step: signal_then_lower(builder, Phase::Close, sent),
        });
    }
    pieces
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
    let signal = |distances, lowered| Action::Signal {
        phase,
        distances,
        lowered,
    };
    let step = builder.push(Lane::Signal, &[after], signal(neighbour.clone(), 0..0));
    builder.push(Lane::Signal, &[], signal(0..0, neighbour));
    step
}

/// Lets the sender announce its next ring chunk, and waits for the same leave.
fn acknowledge(builder: &mut Builder) {
    let neighbour = builder.problem.ranks - 1..builder.problem.ranks;
    let open = Action::Signal {
        phase: Phase::Open,
        distances: neighbour.clone(),
        lowered: neighbour,
    };
    builder.push(Lane::Signal, &[], open);
}

/// Messages synchronise the ranks by themselves.
fn by_messages(builder: &mut Builder, ring_chunks: &RingChunks, after: StepId) -> Vec<Piece> {
    let problem = builder.problem;
    // PyTorch fills the buffer on the signal lane's stream.
    let gate = builder.push(Lane::Signal, &[after], Action::Start);
    let mut pieces = Vec::new();
    for ring_chunk in ring_chunks.all() {
        let rows = ring_chunk.received(problem);
        let owner = scales_with(problem, &ring_chunk.sent(problem));
        if let Some(owner) = owner.filter(|_| problem.gathers_scales()) {
            let scales_of = |owner| Region::scales(problem.rank, owner % problem.ranks);
            builder.exchange(
                &[gate],
                problem.ranks - 1,
                scales_of(owner),
                scales_of(owner + 1),
            );
        }
        let send = problem.own(Space::Buffer, ring_chunk.sent(problem));
        let receive = problem.own(Space::Buffer, rows.clone());
        let step = builder.exchange(&[gate], problem.ranks - 1, send, receive);
        pieces.push(Piece { rows, step });
    }
    let peers = problem.peers();
    for hop in (0..peers.ranks - 1).filter(|_| problem.compares_scales()) {
        let (send, receive) =
            equal_scales::message(problem, peers.ahead(hop), peers.ahead(hop + 1));
        builder.exchange(&[gate], peers.ranks - 1, send, receive);
    }
    pieces
}
