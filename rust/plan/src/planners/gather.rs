//! All-gather.
//!
//! ```text
//! signal  open |                                          | close
//! copy         | slot r+1 | slot r+2 | ... | slot r+P-1   |
//! ```
//!
//! Each rank fetches every slot straight from its owner, so it knows of an arrival without a signal.
//! At any time the ranks read from different peers. With multicast each rank instead writes its slot
//! to all others at once, and the slots have arrived when all have closed.

use std::ops::Range;

use super::{Piece, cut};
use crate::builder::{Builder, Pace};
use crate::{Action, Lane, Phase, Space, Transport};

/// Gathers the buffers' slots into `target` once step `after` has finished, in pieces that end where
/// `gemms` do. Returns the pieces.
pub(super) fn plan(
    builder: &mut Builder,
    after: usize,
    target: Space,
    gemms: &[Range<usize>],
    pace: Pace,
) -> Vec<Piece> {
    let problem = builder.problem;
    if problem.transport == Transport::Multicast && target == Space::Buffer && problem.ranks > 1 {
        return multicast(builder, after);
    }
    let gates = builder.open(after, pace);
    let mut pieces = Vec::new();
    let mut done = vec![gates[0]; problem.ranks];
    for (distance, done) in done.iter_mut().enumerate().skip(1) {
        let gate = [gates[distance]];
        let slot = problem.slot(problem.ahead(distance));
        if problem.transport == Transport::Messages {
            let send = builder.own(Space::Buffer, problem.slot(problem.rank));
            let receive = builder.own(target, slot.clone());
            *done = builder.exchange(&gate, problem.ranks - distance, send, receive);
            pieces.push((slot, *done));
            continue;
        }
        for rows in cut(&slot, gemms) {
            let from = builder.at(distance, Space::Buffer, rows.clone());
            *done = builder.copy(&gate, from, builder.own(target, rows.clone()));
            pieces.push((rows, *done));
        }
    }
    builder.report(Phase::Close, &done, pace, false);
    pieces
}

fn multicast(builder: &mut Builder, after: usize) -> Vec<Piece> {
    let problem = builder.problem;
    let gates = builder.open(after, Pace::Relaxed);
    let rows = problem.slot(problem.rank);
    let others = [0..rows.start, rows.end..problem.rows];
    let sent = builder.push(Lane::Copy, &[gates[0]], Action::Multicast { rows });
    let closed = builder.report(
        Phase::Close,
        &vec![sent; problem.ranks],
        Pace::Relaxed,
        true,
    );
    others.map(|rows| (rows, closed)).into()
}
