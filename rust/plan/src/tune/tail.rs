//! Whether a reduce-scatter has a [`Tail`].
//!
//! All ranks must choose the same rows for it. So those follow only from what travels, the group's
//! hardware and the [`TailBasis`]. A rank's own GEMM may have any width, type and layout, and decides
//! only for how many peers the rank holds the tail back.

use super::LAUNCH_PENALTY_US;
use crate::cost::Hardware;
use crate::problem::{Problem, TailBasis, Transport};
use crate::schedule::Tail;

/// A GEMM that takes this many times as long as the link leaves a tail nothing to hide.
const LONG_GEMM: f64 = 1.4;

/// The tails that the problem can have, with "none" first.
pub(super) fn every_tail(problem: &Problem) -> Vec<Tail> {
    let (mut tails, slots) = (vec![Tail::default()], problem.slots());
    let copies = problem.transport != Transport::Messages;
    if problem.operation.sends_products() && copies && slots.are_equal() {
        let others = problem.ranks - 1;
        for rows in [slots.block() / 4, slots.block() / 8] {
            tails.extend([others.div_ceil(2), others].map(|peers| Tail { rows, peers }));
        }
        tails.retain(|tail| (tail.rows > 0 && tail.peers > 0) || *tail == Tail::default());
        tails.dedup();
    }
    tails
}

/// The tails that this rank may choose from. All have the rows that gain most if the link is the
/// bottleneck. They are held back for half of the peers, for all, or last of all for none.
pub(super) fn agreed_tails(problem: &Problem, hardware: &Hardware) -> Vec<Tail> {
    let gain = |tail: &&Tail| gain_us(problem, hardware, **tail);
    let mut tails = every_tail(problem);
    let may_pay = tails.len() > 1 && may_be_link_bound(problem, hardware);
    let paying = tails.iter().filter(|tail| may_pay && gain(tail) > 0.0);
    let Some(&agreed) = paying.max_by(|a, b| gain(a).total_cmp(&gain(b))) else {
        return vec![Tail::default()];
    };
    tails.retain(|tail| tail.rows == agreed.rows);
    tails.push(Tail { peers: 0, ..agreed });
    tails
}

fn may_be_link_bound(problem: &Problem, hardware: &Hardware) -> bool {
    let k_bytes = match problem.tail_basis {
        TailBasis::OwnGemm => problem.k_bytes(),
        TailBasis::KBytes(agreed) => agreed,
        TailBasis::AssumeLinkBound => 0,
    };
    let sent_rows = problem.rows - problem.slots().block();
    let link_us = hardware.link_us(sent_rows * problem.row_bytes);
    k_bytes == 0 || hardware.gemm_us(problem.rows, problem.m, k_bytes, 1) < LONG_GEMM * link_us
}

/// How much sooner a call ends with the tail, if the link is its bottleneck.
fn gain_us(problem: &Problem, hardware: &Hardware, tail: Tail) -> f64 {
    let (overheads, peers) = (&hardware.overheads, tail.peers as f64);
    let bytes = |rows: usize| rows * problem.row_bytes;
    // The heads are summed while the tails travel, once all peers have signalled.
    let sum_us = hardware.sum_us(bytes(problem.slots().block() - tail.rows), problem.ranks);
    // Tails go in batches.
    let starting_us = 2.0 * overheads.copy_us + peers * overheads.batched_us;
    let sending_us = starting_us + peers * hardware.link_us(bytes(tail.rows));
    let signalling_us = overheads.signal_between_lanes_us(1);
    let hidden_us = sum_us.min(sending_us - signalling_us);
    hidden_us - overheads.kernel_us - starting_us - peers * LAUNCH_PENALTY_US / 2.0
}
