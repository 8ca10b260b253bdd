//! Reduce-scatter of the buffer, beside a GEMM.
//!
//! ```text
//! main    | GEMM                                                |
//! signal  open |                                       | close
//! copy         | heads from r+1 ... r+P-1      | tails  |
//! sum                                          | heads  | tails
//! ```
//!
//! Every slot of every buffer is taken, so each rank fetches its slot from all others into its
//! staging space. No peer reads the slot in which the sum lands. Where the GEMM ends before the link does,
//! the tails come last, so that the rest is summed meanwhile. No peer needs to know of that.

use std::ops::Range;

use super::fetches::{Ends, Fetches};
use super::sum::{self, Sum, Target};
use crate::builder::{Builder, START};
use crate::cost::{Hardware, whole_gemm_us};
use crate::handshake::{Handshake, LatestTransfers};
use crate::plan::{Lane, RowCopy, StepId};
use crate::problem::{Problem, Transport};
use crate::slots::shifted;
use crate::spaces::Space;

pub(super) fn plan(builder: &mut Builder, handshake: &Handshake) {
    let problem = builder.problem;
    let (rows, tail_rows) = (
        problem.own_slot().len(),
        tail_rows(problem, handshake.hardware),
    );
    let mut fetches = Fetches::open(builder, handshake, START);
    fetches.transfers = LatestTransfers::new(problem, sum::share_scale(builder, &fetches.gates));
    let sum = Sum {
        lane: Lane::Sum,
        own_part: Space::Buffer,
        other_parts: Space::Staging,
        target: match problem.local.in_place {
            true => Target::own_slot(problem),
            false => Target::start_of(Space::Output),
        },
    };
    let part = |distance, rows: &Range<usize>| RowCopy {
        from: problem.at(
            distance,
            Space::Buffer,
            shifted(rows, problem.own_slot().start),
        ),
        to: problem.own(
            Space::Staging,
            problem
                .slots()
                .in_block(problem.peers().ahead(distance), rows),
        ),
    };
    let (heads, tails) = (0..rows - tail_rows, rows - tail_rows..rows);
    let (fetched, unsummed) = if problem.transport == Transport::Messages {
        (exchange(builder, &mut fetches), heads)
    } else if tails.is_empty() {
        (
            fetches.fetch(builder, Ends::BOTH, |distance| part(distance, &heads)),
            heads,
        )
    } else {
        let fetched = fetches.fetch(builder, Ends::FIRST, |distance| part(distance, &heads));
        sum.plan(builder, fetched, heads);
        (
            fetches.fetch(builder, Ends::NEITHER, |distance| part(distance, &tails)),
            tails,
        )
    };
    let closed = fetches.close(builder, handshake);
    // Scales are sent, not fetched, so only a peer's signal tells that its scale is here.
    sum.plan(
        builder,
        if problem.scales_parts() {
            closed
        } else {
            fetched
        },
        unsummed,
    );
}

/// Returns the last exchange.
fn exchange(builder: &mut Builder, fetches: &mut Fetches) -> StepId {
    let (problem, peers) = (builder.problem, builder.problem.peers());
    for distance in peers.distances() {
        let send = problem.own(Space::Buffer, problem.slot_at(distance));
        let receive = sum::part_from(problem, peers.behind(distance), Space::Staging);
        let step = builder.exchange(&[fetches.gates.all], distance, send, receive);
        fetches.transfers.set(distance, step);
    }
    fetches.transfers.last()
}

/// The least tail whose transfers hide the sum of the rest, or 0 if that would not pay.
fn tail_rows(problem: &Problem, hardware: &Hardware) -> usize {
    let (rows, peers, overheads) = (
        problem.own_slot().len(),
        problem.ranks - 1,
        &hardware.overheads,
    );
    let is_beside_unknown_work = problem.local.side_gemm_rows == 0;
    if problem.scales_parts()
        || problem.transport == Transport::Messages
        || peers == 0
        || is_beside_unknown_work
    {
        return 0;
    }
    let link_us = |rows: usize| hardware.link_us(peers * rows * problem.row_bytes);
    let sum_us = |rows: usize| hardware.sum_us(rows * problem.row_bytes, problem.ranks);
    let mut tails = [16, 12, 8, 6, 4].into_iter().map(|share| rows / share);
    let tail = tails
        .find(|&tail| link_us(tail) >= sum_us(rows - tail))
        .unwrap_or(rows / 4);
    // A sum takes a running GEMM's SMs, and so is hidden only once that has ended.
    let gemm_us = whole_gemm_us(problem, hardware);
    let hidden_us = (link_us(rows) - gemm_us).min(sum_us(rows - tail));
    let further_us = overheads.kernel_us + peers as f64 * overheads.copy_us;
    if hidden_us > further_us { tail } else { 0 }
}
