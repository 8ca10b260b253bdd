//! The fused GEMM behind an all-gather.
//!
//! Its rows arrive as [`arrivals`](super::arrivals) lays out. Here the ways to cut them are priced,
//! and the tiles are put in groups that follow them.

use std::ops::Range;

use super::arrivals::{LATER_US, SLOWER, Slices, StageEnds, arrivals, is_late, stages};
use super::arrivals::{need_us, rows_us, slots_in};
use super::{
    Effort, MOST_GROUP_PAIRS, Priced, even_groups, gemm_us, link_is_busy, link_us, piece_toll_us,
};
use crate::cost::{PROGRESS_US, RESUME_US, TileCost};
use crate::fused::{Arrival, FusedGemm, MOST_PIECES, Sweep};
use crate::schedule::{FusedSchedule, Schedule, Tail};

pub(super) fn propose(cost: &TileCost, effort: Effort, found: &mut Vec<Priced>) {
    let (by_slots, exact) = (
        stages(cost, StageEnds::WithSlots),
        stages(cost, StageEnds::Exact),
    );
    search_slices(cost, &by_slots, effort, found);
    if exact != by_slots {
        search_slices(cost, &exact, effort, found);
    }
}

/// Chooses in turn how finely to slice the last rows, the first stage and the other late ones.
fn search_slices(
    cost: &TileCost,
    stages: &[Range<usize>],
    effort: Effort,
    found: &mut Vec<Priced>,
) {
    let late_stages = stages.iter().filter(|stage| is_late(cost, stage)).count();
    let ends_late = link_us(cost) + 2.0 * cost.best_tile_us > gemm_us(cost);
    let may_slice = cost.hardware.has_fast_pitched_copies();
    let most = |may_pay: bool| match effort {
        _ if !(may_pay && may_slice) => 1,
        Effort::Quick => 3,
        Effort::Thorough => 4,
    };
    let (busy, mut tried) = (link_is_busy(cost), Vec::new());
    let (mut best, mut best_us) = (Slices::WHOLE, f64::INFINITY);
    // Returns the best so far.
    let mut consider = |slices: Slices| {
        if !tried.contains(&slices) {
            let priced = lay_out(cost, stages, slices, busy);
            if priced.price_us < best_us {
                (best, best_us) = (slices, priced.price_us);
            }
            tried.push(slices);
            found.push(priced);
        }
        best
    };

    let mut best = consider(Slices::WHOLE);
    // Where several stages are late, slicing one alone gains nothing.
    if late_stages > 1 && may_slice {
        let (first, late, last) = (2, 2, most(ends_late).min(2));
        best = consider(Slices { first, late, last });
    }
    for last in 1..=most(ends_late) {
        best = consider(Slices { last, ..best });
    }
    for first in 1..=most(late_stages > 0) {
        best = consider(Slices { first, ..best });
    }
    for late in 1..=most(late_stages > 1).min(2) {
        best = consider(Slices { late, ..best });
    }
    if effort == Effort::Thorough {
        found.push(lay_out(cost, stages, best, !busy));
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

/// When each arrival's copies end.
fn fetched_us(cost: &TileCost, arrivals: &[Arrival], beside_copies: bool) -> Vec<f64> {
    let (overheads, k_blocks) = (&cost.hardware.overheads, cost.problem.k_blocks());
    let opening = overheads.signal_us(slots_in(cost, &arrivals[0].blocks));
    let mut link_idle = opening + 2.0 * overheads.hop_us;
    let fetch = |arrival: &Arrival| {
        let share = arrival.k_blocks.len() as f64 / k_blocks as f64;
        let further_us = overheads.further_copy_us(arrival.k_blocks.len() < k_blocks);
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
    let own_blocks = cost.problem.slot_blocks();
    // A first wave that waits for rows anyway takes all of them as one group.
    let stalled_us = (fetched_us[0] - need_us(cost, own_blocks)).max(0.0);
    let first_wave_waits = own_blocks / 2 * cost.columns < cost.clusters && !link_is_busy(cost);
    let mut arrived_blocks = if first_wave_waits {
        arrivals[0].blocks.end
    } else {
        own_blocks
    };
    let mut pending = 0;
    let mut sweeps: Vec<Sweep> = Vec::new();
    let mut start = 0;
    while start < all {
        let starts_us = need_us(cost, start) + if start > 0 { stalled_us } else { 0.0 };
        let is_there = |index: usize| SLOWER * fetched_us[index] + LATER_US < starts_us;
        while pending < arrivals.len() && is_there(pending) {
            if arrivals[pending].k_blocks.end == k_blocks {
                arrived_blocks = arrived_blocks.max(arrivals[pending].blocks.end);
            }
            pending += 1;
        }
        let (end, group_pairs) = if arrived_blocks == all || sweeps.len() + 1 == MOST_PIECES {
            (all, even_groups((all - start).div_ceil(2)))
        } else {
            let pairs = (arrived_blocks.saturating_sub(start) / 2).clamp(1, MOST_GROUP_PAIRS);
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
    let toll_us = |arrival: &Arrival| piece_toll_us(slots_in(cost, &arrival.blocks));
    let tolls_us: f64 = arrivals.iter().map(toll_us).sum();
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
