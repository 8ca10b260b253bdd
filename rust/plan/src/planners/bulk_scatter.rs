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

use super::fetches::{self, Ends};
use super::sum;
use crate::builder::{Builder, START};
use crate::cost::{Hardware, whole_gemm_us};
use crate::plan::RowCopy;
use crate::problem::{Problem, Transport};
use crate::slots::shifted;
use crate::spaces::Space;

pub(super) fn plan(builder: &mut Builder) {
    let (problem, peers) = (builder.problem, builder.problem.peers());
    let fetch = |builder: &mut Builder, ends, rows: &Range<usize>| {
        let in_slot = shifted(rows, problem.own_slot().start);
        fetches::fetch(builder, ends, |distance| RowCopy {
            from: problem.at(distance, Space::Buffer, in_slot.clone()),
            to: sum::part_from(problem, peers.ahead(distance), rows),
        });
    };
    fetches::open(builder, START);
    sum::share_scale(builder);
    let mut unsummed = 0..problem.own_slot().len();
    if problem.transport == Transport::Messages {
        for distance in peers.distances() {
            let send = problem.own(Space::Buffer, problem.slot_at(distance));
            let receive = sum::part_from(problem, peers.behind(distance), &unsummed);
            builder.exchange(&[], distance, [send, receive]);
        }
    } else if let tail @ 1.. = tail_rows(problem, builder.hardware) {
        unsummed.start = unsummed.end - tail;
        fetch(builder, Ends::First, &(0..unsummed.start));
        sum::plan(builder, builder.last_transfer(), 0..unsummed.start);
        fetch(builder, Ends::Neither, &unsummed);
    } else {
        fetch(builder, Ends::Both, &unsummed);
    }
    let (fetched, closed) = (builder.last_transfer(), fetches::close(builder));
    // Scales are sent, not fetched, so only a peer's signal tells that its scale is here.
    let needs_signals = problem.scales_parts();
    sum::plan(
        builder,
        if needs_signals { closed } else { fetched },
        unsummed,
    );
}

/// The least tail whose transfers hide the sum of the rest, or 0 if that would not pay.
fn tail_rows(problem: &Problem, hardware: &Hardware) -> usize {
    let (rows, peers) = (problem.own_slot().len(), problem.ranks - 1);
    let is_beside_unknown_work = problem.local.side_gemm_rows == 0;
    if problem.scales_parts() || peers == 0 || is_beside_unknown_work {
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
    let further_us = hardware.overheads.kernel_us + peers as f64 * hardware.overheads.copy_us;
    if hidden_us > further_us { tail } else { 0 }
}
