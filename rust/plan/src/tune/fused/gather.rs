//! The fused GEMM behind an all-gather.
//!
//! The rows that each wave is the first to need form a *stage*. Stages that the GEMM is in no hurry
//! for arrive together. One that it waits for arrives in slices of the contracted width, so that
//! its tiles can start sooner. That pays at the start, where a rank's own rows may not fill a wave,
//! and at the end, where the link may be the limit.

use std::ops::Range;

use super::{Effort, LEAST_COPY_WIDTH, MOST_GROUP_PAIRS, Priced, TOLL_US};
use super::{even_groups, gemm_us, link_is_busy, link_us};
use crate::cost::{PITCHED_US, PROGRESS_US, RESUME_US, TileCost};
use crate::fused::{Arrival, FusedGemm, K_BLOCK_BYTES, MOST_PIECES, Sweep};
use crate::schedule::{FusedSchedule, Schedule, Tail};

/// With these, and the most slices, there are never too many arrivals.
const MOST_STAGES: usize = 12;
/// No tile is to wait if the link is this much slower, and the peers this much later, than expected.
const SLOWER: f64 = 1.3;
const LATER_US: f64 = 10.0;

/// Into how many slices the stages are cut.
#[derive(Clone, Copy, PartialEq)]
struct Slices {
    first: usize,
    middle: usize,
    last: usize,
}

pub(super) fn propose(cost: &TileCost, effort: Effort, found: &mut Vec<Priced>) {
    let stages = stages(cost);
    let starts_hungry = need_us(cost, cost.problem.slot_blocks()) < rows_us(cost, &stages[0]);
    let ends_hungry = link_us(cost) + 2.0 * tile_us(cost) > gemm_us(cost);
    let counts = |pays: bool, most: usize| match effort {
        _ if !pays => 1..=1,
        Effort::Quick => 1..=most,
        Effort::Thorough => 1..=most + 1,
    };
    let busy = link_is_busy(cost);
    let mut price = |slices, beside_copies| {
        let priced = lay_out(cost, &stages, slices, beside_copies);
        let price_us = priced.price_us;
        found.push(priced);
        price_us
    };
    // The three choices hardly depend on each other, so each is made in turn.
    let mut best = Slices {
        first: 1,
        middle: 1,
        last: 1,
    };
    let mut best_us = price(best, busy);
    let mut consider = |best: &mut Slices, slices: Slices| {
        let price_us = (slices != *best).then(|| price(slices, busy));
        if let Some(price_us) = price_us.filter(|&price_us| price_us < best_us) {
            (*best, best_us) = (slices, price_us);
        }
    };
    for last in counts(ends_hungry, 3) {
        let slices = Slices { last, ..best };
        consider(&mut best, slices);
    }
    for first in counts(starts_hungry, 3) {
        let slices = Slices { first, ..best };
        consider(&mut best, slices);
    }
    if ends_hungry && stages.len() > 2 {
        let slices = Slices { middle: 2, ..best };
        consider(&mut best, slices);
    }
    if effort == Effort::Thorough {
        price(best, !busy);
    }
}

/// Each slot arrives in two slices, and has a sweep of its own.
pub(super) fn finest(cost: &TileCost) -> Schedule {
    let (problem, k_blocks) = (cost.problem, cost.problem.k_blocks());
    let slot = |place: usize| place * problem.slot_blocks()..(place + 1) * problem.slot_blocks();
    let halves = [0..k_blocks / 2, k_blocks / 2..k_blocks];
    let arrive = |place| {
        let slices = halves.clone().into_iter().filter(|half| !half.is_empty());
        slices.map(move |k_blocks| Arrival {
            blocks: slot(place),
            k_blocks,
        })
    };
    let arrivals = (1..problem.ranks).flat_map(arrive).collect();
    let sweeps = (0..problem.ranks).map(|place| sweep(cost, slot(place), 2));
    schedule(cost, sweeps.collect(), arrivals, problem.rank % 2 == 1).with_tail(Tail::default())
}

fn tile_us(cost: &TileCost) -> f64 {
    cost.tile_us(MOST_GROUP_PAIRS)
}

/// When the first tile of a row block starts, if no tile waits.
fn need_us(cost: &TileCost, block: usize) -> f64 {
    cost.start_us(block / 2 * cost.columns, tile_us(cost))
}

/// Fetching the whole of `blocks`, without the cost of starting.
fn rows_us(cost: &TileCost, blocks: &Range<usize>) -> f64 {
    let problem = cost.problem;
    let slot_us = (cost.hardware).link_us(problem.slots().block() * problem.row_bytes);
    slot_us * blocks.len() as f64 / problem.slot_blocks() as f64
}

fn slots_in(cost: &TileCost, blocks: &Range<usize>) -> usize {
    let each = cost.problem.slot_blocks();
    blocks.end.div_ceil(each) - blocks.start / each
}

/// The peers' row blocks, in stages.
fn stages(cost: &TileCost) -> Vec<Range<usize>> {
    let (each, all) = (cost.problem.slot_blocks(), cost.problem.row_blocks());
    let wave_blocks = 2 * cost.clusters.div_ceil(cost.columns);
    let least_blocks = (all - each).div_ceil(MOST_STAGES);
    let mut stages: Vec<Range<usize>> = Vec::new();
    let mut start = each;
    while start < all {
        let wave = start / 2 * cost.columns / cost.clusters;
        let needed = 2 * ((wave + 1) * cost.clusters).div_ceil(cost.columns);
        let mut end = needed.max(start + least_blocks);
        // A whole slot takes a copy less.
        if end.next_multiple_of(each) - end < wave_blocks {
            end = end.next_multiple_of(each);
        }
        let end = end.min(all);
        // A stage joins the one before if both are still in good time together.
        let in_time = |earlier: &&mut Range<usize>| {
            let arrives_us = SLOWER * rows_us(cost, &(each..end)) + 2.0 * LATER_US;
            arrives_us < need_us(cost, earlier.start)
        };
        match stages.last_mut().filter(in_time) {
            Some(earlier) => earlier.end = end,
            None => stages.push(start..end),
        }
        start = end;
    }
    stages
}

/// Cuts `blocks` so that each slice arrives as the tiles finish the one before.
fn slice(cost: &TileCost, blocks: Range<usize>, count: usize, arrivals: &mut Vec<Arrival>) {
    let (all, least) = (cost.problem.k_blocks(), LEAST_COPY_WIDTH / K_BLOCK_BYTES);
    let growth = (tile_us(cost) / rows_us(cost, &blocks)).clamp(0.4, 2.5);
    let sizes = std::iter::successors(Some(1.0), |size| Some(size * growth)).take(count);
    let (total, mut reached, mut start) = (sizes.clone().sum::<f64>(), 0.0, 0);
    for size in sizes {
        reached += size;
        #[allow(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "it is at most `all`"
        )]
        let end = (all as f64 * reached / total / least as f64).round() as usize * least;
        let end = if end + least > all { all } else { end };
        if end > start {
            let (blocks, k_blocks) = (blocks.clone(), start..end);
            arrivals.push(Arrival { blocks, k_blocks });
            start = end;
        }
    }
}

fn arrivals(cost: &TileCost, stages: &[Range<usize>], slices: Slices) -> Vec<Arrival> {
    let (each, all) = (cost.problem.slot_blocks(), cost.problem.row_blocks());
    // Only rows that arrive within a tile's time of the end hold it up.
    let mut starts = (each..all).step_by(each.min(cost.clusters)).rev();
    let closing = starts.find(|&start| rows_us(cost, &(start..all)) >= tile_us(cost));
    let closing = match slices.last {
        1 => all,
        _ => closing.unwrap_or(each).max(stages[stages.len() - 1].start),
    };
    let mut arrivals = Vec::with_capacity(MOST_PIECES);
    for (index, stage) in stages.iter().enumerate() {
        let count = if index == 0 {
            slices.first
        } else {
            slices.middle
        };
        if stage.start < closing {
            slice(
                cost,
                stage.start..stage.end.min(closing),
                count,
                &mut arrivals,
            );
        }
    }
    if closing < all {
        slice(cost, closing..all, slices.last, &mut arrivals);
    }
    arrivals
}

/// When each arrival's copies end.
fn fetched_us(cost: &TileCost, arrivals: &[Arrival], beside_copies: bool) -> Vec<f64> {
    let (overheads, k_blocks) = (&cost.hardware.overheads, cost.problem.k_blocks());
    let opening = overheads.signal_us(slots_in(cost, &arrivals[0].blocks));
    let mut link_idle = opening + 2.0 * overheads.hop_us;
    let fetch = |arrival: &Arrival| {
        let share = arrival.k_blocks.len() as f64 / k_blocks as f64;
        let further_us = match arrival.k_blocks.len() < k_blocks {
            true => PITCHED_US,
            false => overheads.batched_us,
        };
        let starting_us =
            overheads.copy_us + further_us * (slots_in(cost, &arrival.blocks) - 1) as f64;
        let fetched_us = link_idle + starting_us + share * rows_us(cost, &arrival.blocks);
        link_idle = fetched_us + if beside_copies { 0.0 } else { PROGRESS_US };
        fetched_us
    };
    arrivals.iter().map(fetch).collect()
}

/// Each group takes as many row blocks as will surely be there when it starts.
fn sweeps(cost: &TileCost, arrivals: &[Arrival], fetched_us: &[f64]) -> Vec<Sweep> {
    let (all, k_blocks) = (cost.problem.row_blocks(), cost.problem.k_blocks());
    let (mut there, mut pending) = (cost.problem.slot_blocks(), 0);
    let mut sweeps: Vec<Sweep> = Vec::new();
    let mut start = 0;
    while start < all {
        let is_there = |index: usize| SLOWER * fetched_us[index] + LATER_US < need_us(cost, start);
        while pending < arrivals.len() && is_there(pending) {
            if arrivals[pending].k_blocks.end == k_blocks {
                there = arrivals[pending].blocks.end;
            }
            pending += 1;
        }
        let (end, group_pairs) = if there == all || sweeps.len() + 1 == MOST_PIECES {
            (all, even_groups((all - start).div_ceil(2)))
        } else {
            let pairs = (there.saturating_sub(start) / 2).clamp(1, MOST_GROUP_PAIRS);
            (all.min(start + 2 * pairs), pairs)
        };
        match sweeps.last_mut() {
            Some(last) if last.group_pairs == group_pairs => last.blocks.end = end,
            _ => sweeps.push(sweep(cost, start..end, group_pairs)),
        }
        start = end;
    }
    sweeps
}

fn lay_out(cost: &TileCost, stages: &[Range<usize>], slices: Slices, beside: bool) -> Priced {
    let overheads = &cost.hardware.overheads;
    let arrivals = arrivals(cost, stages, slices);
    let mut times_us = fetched_us(cost, &arrivals, beside);
    let sweeps = sweeps(cost, &arrivals, &times_us);
    let last = arrivals.len() - 1;
    let closing_us = overheads.signal_us(slots_in(cost, &arrivals[last].blocks))
        + overheads.lower_us * (cost.problem.ranks - 1) as f64;
    let closed_us = times_us[last] + closing_us + 2.0 * overheads.hop_us;
    for (index, time_us) in times_us.iter_mut().enumerate() {
        *time_us += PROGRESS_US
            + if beside && index < last {
                overheads.hop_us
            } else {
                0.0
            };
    }
    let tolls_us = TOLL_US * arrivals.len() as f64;
    let needed_us = need_us(cost, cost.problem.slot_blocks());
    let mut fused = schedule(cost, sweeps, arrivals, beside);
    let end_us = cost.end_us(&fused.gemm, &times_us, |_| ()) + RESUME_US;
    fused.hide(needed_us - times_us[0], end_us - closed_us);
    Priced {
        price_us: end_us.max(closed_us) + tolls_us,
        schedule: fused.with_tail(Tail::default()),
    }
}

fn sweep(cost: &TileCost, blocks: Range<usize>, group_pairs: usize) -> Sweep {
    Sweep {
        blocks,
        columns: 0..cost.columns,
        group_pairs,
        urgent: false,
    }
}

fn schedule(
    cost: &TileCost,
    sweeps: Vec<Sweep>,
    arrivals: Vec<Arrival>,
    beside_copies: bool,
) -> FusedSchedule {
    let gemm = FusedGemm {
        width: cost.width,
        clusters: cost.clusters,
        sweeps,
        arrivals,
        sums: false,
    };
    FusedSchedule {
        gemm: gemm.into(),
        beside_copies,
        hidden: &[],
    }
}
