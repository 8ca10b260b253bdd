//! The best library GEMMs ahead of a reduce-scatter.
//!
//! A schedule for the first n pieces leaves the SMs idle at one time and the link at another, and either
//! may turn out to matter. So for each n a dynamic programme keeps the Pareto *front*: every schedule
//! that no other beats on both times.

use std::ops::Range;

use super::cuts::Cuts;
use super::price::least_gather_us;
use crate::schedule::Tail;
use crate::slots::common;

/// Two link times count as equal if they differ by less than this, or by less than this fraction of all
/// transfers' time. That keeps the fronts of a long call short.
const RESOLUTION_US: f64 = 1.0;
const RESOLUTION_SHARE: f64 = 0.01;

/// A schedule for the first n pieces.
#[derive(Clone, Copy, Default)]
struct State {
    sms_idle: f64,
    link_idle: f64,
    penalties: f64,
    /// The last GEMM's first piece.
    first_piece: usize,
    /// The index of the schedule before that GEMM, in the front for `first_piece` pieces.
    previous: usize,
}

/// The rows of each GEMM. Each is charged `penalty` microseconds. `None` if the link alone keeps every
/// schedule from getting below `to_beat`.
pub(super) fn search(
    cuts: &Cuts,
    tail: Tail,
    penalty: f64,
    to_beat: f64,
) -> Option<Vec<Range<usize>>> {
    let overheads = &cuts.hardware.overheads;
    let sent = link_time_up_to(cuts, tail);
    let resolution_us = RESOLUTION_US.max(RESOLUTION_SHARE * sent[cuts.pieces.len()]);
    // How many of the first n pieces start a slot that may go in a batch.
    let mut batchable = vec![0_usize];
    for piece in 0..cuts.pieces.len() {
        let may_batch = cuts.problem.may_batch(cuts.distance(piece));
        batchable.push(batchable[piece] + usize::from(may_batch && cuts.starts_slot(piece)));
    }
    let mut fronts = vec![vec![State {
        link_idle: overheads.signal_between_lanes_us(1),
        ..State::default()
    }]];
    // A schedule can beat `to_beat` only if its link has sent the pieces so far by this time.
    let mut latest_us = to_beat - least_without_gemms_us(cuts, tail);
    for last in 0..cuts.pieces.len() {
        if cuts.distance(last) > 0 {
            latest_us += cuts.link_us(cuts.pieces[last].len());
        }
        let mut front = Vec::with_capacity(2 * fronts[last].len());
        for (first, gemm_us) in cuts.gemms_to(last) {
            // The copies of one GEMM's rows go as a batch, which saves most of the cost of starting them.
            let batched = batchable[last + 1] - batchable[first];
            let saving =
                batched.saturating_sub(1) as f64 * (overheads.copy_us - overheads.batched_us);
            let sending = sent[last + 1] - sent[first] - saving;
            let extra_copy = f64::from(!cuts.starts_slot(first)) * overheads.copy_us;
            for (index, state) in fronts[first].iter().enumerate() {
                let sms_idle = state.sms_idle + gemm_us;
                let made = sms_idle + overheads.hop_us;
                let link_idle = match sending > 0.0 {
                    true => state.link_idle.max(made) + sending + extra_copy,
                    false => state.link_idle,
                };
                let next = State {
                    sms_idle,
                    link_idle,
                    penalties: state.penalties + penalty,
                    first_piece: first,
                    previous: index,
                };
                let is_hopeless = sending > 0.0 && link_idle + next.penalties > latest_us;
                if !is_hopeless {
                    admit(&mut front, next, resolution_us);
                }
                // The link waits for this GEMM, so the states whose SMs end later have lost their advantage.
                if sending > 0.0 && state.link_idle <= made {
                    break;
                }
            }
        }
        fronts.push(front);
    }

    // Take the schedule that ends first, and follow it backwards.
    let mut pieces = cuts.pieces.len();
    let sooner = |a: &&State, b: &&State| end(cuts, tail, a).total_cmp(&end(cuts, tail, b));
    let mut state = fronts[pieces].iter().min_by(sooner)?;
    let mut gemms = Vec::new();
    while pieces > 0 {
        gemms.push(cuts.rows(state.first_piece, pieces - 1));
        pieces = state.first_piece;
        state = &fronts[pieces][state.previous];
    }
    gemms.reverse();
    Some(gemms)
}

/// The least that a call takes if its GEMMs take no time.
fn least_without_gemms_us(cuts: &Cuts, tail: Tail) -> f64 {
    let (problem, hardware) = (cuts.problem, cuts.hardware);
    let summed_last = match tail.peers {
        0 => problem.own_slot().len(),
        _ => tail.rows,
    };
    cuts.link_us(problem.rows - problem.own_slot().len())
        + hardware.sum_us(summed_last * problem.row_bytes, problem.ranks)
        + least_gather_us(problem, hardware)
}

/// The link time of the first n pieces, without the tails that are held back.
fn link_time_up_to(cuts: &Cuts, tail: Tail) -> Vec<f64> {
    let overheads = &cuts.hardware.overheads;
    let mut sums = vec![0.0];
    for (index, piece) in cuts.pieces.iter().enumerate() {
        let mut sum = sums[index];
        if let distance @ 1.. = cuts.distance(index) {
            sum += cuts.link_us(common(piece, &tail.sent_first(cuts.problem, distance)).len());
            sum += f64::from(cuts.starts_slot(index)) * overheads.copy_us;
        }
        sums.push(sum);
    }
    sums
}

/// Adds a state to a front unless another beats it, and drops those that it beats. A front is sorted by
/// when the SMs fall idle, and so in reverse by when the link does.
fn admit(front: &mut Vec<State>, state: State, resolution_us: f64) {
    let sms = |state: &State| state.sms_idle + state.penalties;
    let link = |state: &State| state.link_idle + state.penalties;
    let sooner = front.iter().rposition(|other| sms(other) <= sms(&state));
    if sooner.is_some_and(|index| link(&state) >= link(&front[index]) - resolution_us) {
        return;
    }
    let place = sooner.map_or(0, |index| index + 1);
    let is_beaten = |other: &&State| link(other) >= link(&state) - resolution_us;
    match front[place..].iter().take_while(is_beaten).count() {
        0 => front.insert(place, state),
        beaten => {
            front[place] = state;
            front.drain(place + 1..place + beaten);
        }
    }
}

/// When the last sum can start, plus the penalties.
fn end(cuts: &Cuts, tail: Tail, state: &State) -> f64 {
    let (problem, overheads) = (cuts.problem, &cuts.hardware.overheads);
    let signalled = |sent: f64, peers| sent + overheads.signal_us(peers) + 2.0 * overheads.hop_us;
    let (mut sms_idle, mut link_idle) = (state.sms_idle, state.link_idle);
    if tail.rows > 0 && tail.peers == 0 {
        // The signal that closes has to wait for the one that tells of the heads.
        link_idle += overheads.signal_us(problem.ranks - 1);
    } else if tail.rows > 0 {
        let head_bytes = (problem.slots().block() - tail.rows) * problem.row_bytes;
        sms_idle = sms_idle.max(signalled(state.link_idle, problem.ranks - 1));
        sms_idle += cuts.hardware.sum_us(head_bytes, problem.ranks);
    }
    let tails_us = tail.peers as f64 * (overheads.copy_us + cuts.link_us(tail.rows));
    sms_idle.max(signalled(link_idle + tails_us, 1)) + state.penalties
}
