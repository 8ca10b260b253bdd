//! Reduce-scatter of the buffer, beside a GEMM.
//!
//! ```text
//! main    | GEMM                                                |
//! signal  open |                                       | close
//! copy         | from r+1 | from r+2 | ... | from r+P-1 |
//! sum                                                   | sum
//! ```
//!
//! Every slot of every buffer is taken, so each rank fetches its slot from all others into its
//! staging space. No peer reads the slot in which the sum lands.

use super::sum;
use crate::builder::{Builder, Pace, START};
use crate::{Lane, Phase, Space, Transport};

pub(super) fn plan(builder: &mut Builder) {
    let problem = builder.problem;
    let slot = problem.slot(problem.rank);
    let gates = builder.open(START, Pace::Relaxed);
    let mut done = vec![sum::share_scale(builder, &gates); problem.ranks];
    for (distance, done) in done.iter_mut().enumerate().skip(1) {
        *done = if problem.transport == Transport::Messages {
            let send = builder.own(Space::Buffer, problem.slot(problem.ahead(distance)));
            let receive = sum::part_of(builder, problem.behind(distance), Space::Staging);
            builder.exchange(&[gates[0]], distance, send, receive)
        } else {
            let from = builder.at(distance, Space::Buffer, slot.clone());
            let to = sum::part_of(builder, problem.ahead(distance), Space::Staging);
            builder.copy(&[gates[0]], from, to)
        };
    }
    let closed = builder.report(Phase::Close, &done, Pace::Relaxed, false);
    // Scales are sent, not fetched, so only a peer's signal tells that its scale is here.
    let arrived = if problem.scaled {
        closed
    } else {
        done[problem.ranks - 1]
    };
    let target = if problem.in_place {
        (Space::Buffer, slot.start)
    } else {
        (Space::Output, 0)
    };
    let spaces = (Space::Buffer, Space::Staging);
    sum::plan(builder, Lane::Sum, arrived, spaces, 0..slot.len(), target);
}
