//! The fused GEMM behind an all-gather.
//!
//! Its rows arrive as [`input_chunks`](super::input_chunks) lays out. Here the ways to cut them are priced,
//! and the tiles are put in groups that follow them.

use std::ops::Range;

use super::input_chunks::{LATER_US, SLOWER, Slices, StageEnds, input_chunks, is_late, stages};
use super::input_chunks::{need_us, rows_us, slots_in};
use super::{
    Effort, MAX_SWIZZLE_PAIRS, Priced, even_groups, gemm_us, link_is_busy, link_us,
    piece_penalty_us,
};
use crate::cost::{PROGRESS_US, RETRY_LAUNCH_US, TileCost};
use crate::fused::{FusedGemm, InputChunk, MAX_FLAGS, TileGroup};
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

/// Each slot arrives in two slices, and has a tile group of its own.
pub(super) fn finest(cost: &TileCost) -> Schedule {
    let (problem, k_blocks) = (cost.problem, cost.problem.k_blocks());
    let slot = |place: usize| place * problem.slot_blocks()..(place + 1) * problem.slot_blocks();
    let halves = [0..k_blocks / 2, k_blocks / 2..k_blocks];
    let arrive = |place| {
        let slices = halves.clone().into_iter().filter(|half| !half.is_empty());
        slices.map(move |k_blocks| InputChunk {
            blocks: slot(place),
            k_blocks,
        })
    };
    let input_chunks = (1..problem.ranks).flat_map(arrive).collect();
    let tile_groups = (0..problem.ranks).map(|place| tile_group(cost, slot(place), 2));
    schedule(
        cost,
        tile_groups.collect(),
        input_chunks,
        problem.rank % 2 == 1,
    )
    .with_tail(Tail::default())
}

/// When each input chunk's copies end.
fn fetched_us(cost: &TileCost, input_chunks: &[InputChunk], beside_copies: bool) -> Vec<f64> {
    let (overheads, k_blocks) = (&cost.hardware.overheads, cost.problem.k_blocks());
    let opening = overheads.signal_us(slots_in(cost, &input_chunks[0].blocks));
    let mut link_idle = opening + 2.0 * overheads.hop_us;
    let fetch = |input_chunk: &InputChunk| {
        let share = input_chunk.k_blocks.len() as f64 / k_blocks as f64;
        let further_us = overheads.further_copy_us(input_chunk.k_blocks.len() < k_blocks);
        let starting_us =
            overheads.copy_us + further_us * (slots_in(cost, &input_chunk.blocks) - 1) as f64;
        let fetched_us = link_idle + starting_us + share * rows_us(cost, &input_chunk.blocks);
        link_idle = fetched_us + if beside_copies { 0.0 } else { PROGRESS_US };
        fetched_us
    };
    input_chunks.iter().map(fetch).collect()
}

/// Each group takes as many row blocks as will surely be there when it starts.
fn tile_groups(cost: &TileCost, input_chunks: &[InputChunk], fetched_us: &[f64]) -> Vec<TileGroup> {
    let (all, k_blocks) = (cost.problem.row_blocks(), cost.problem.k_blocks());
    let own_blocks = cost.problem.slot_blocks();
    // A first wave that waits for rows anyway takes all of them as one group.
    let stalled_us = (fetched_us[0] - need_us(cost, own_blocks)).max(0.0);
    let first_wave_waits = own_blocks / 2 * cost.columns < cost.clusters && !link_is_busy(cost);
    let mut arrived_blocks = if first_wave_waits {
        input_chunks[0].blocks.end
    } else {
        own_blocks
    };
    let mut pending = 0;
    let mut tile_groups: Vec<TileGroup> = Vec::new();
    let mut start = 0;
    while start < all {
        let starts_us = need_us(cost, start) + if start > 0 { stalled_us } else { 0.0 };
        let is_there = |index: usize| SLOWER * fetched_us[index] + LATER_US < starts_us;
        while pending < input_chunks.len() && is_there(pending) {
            if input_chunks[pending].k_blocks.end == k_blocks {
                arrived_blocks = arrived_blocks.max(input_chunks[pending].blocks.end);
            }
            pending += 1;
        }
        let (end, swizzle_pairs) = if arrived_blocks == all || tile_groups.len() + 1 == MAX_FLAGS {
            (all, even_groups((all - start).div_ceil(2)))
        } else {
            let pairs = (arrived_blocks.saturating_sub(start) / 2).clamp(1, MAX_SWIZZLE_PAIRS);
            (all.min(start + 2 * pairs), pairs)
        };
        match tile_groups.last_mut() {
            Some(last) if last.swizzle_pairs == swizzle_pairs => last.blocks.end = end,
            _ => tile_groups.push(tile_group(cost, start..end, swizzle_pairs)),
        }
        start = end;
    }
    tile_groups
}

fn lay_out(cost: &TileCost, stages: &[Range<usize>], slices: Slices, beside: bool) -> Priced {
    let overheads = &cost.hardware.overheads;
    let input_chunks = input_chunks(cost, stages, slices);
    let mut times_us = fetched_us(cost, &input_chunks, beside);
    let tile_groups = tile_groups(cost, &input_chunks, &times_us);
    let last = input_chunks.len() - 1;
    let closing_us = overheads.signal_us(slots_in(cost, &input_chunks[last].blocks))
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
    let penalty_us =
        |input_chunk: &InputChunk| piece_penalty_us(slots_in(cost, &input_chunk.blocks));
    let penalties_us: f64 = input_chunks.iter().map(penalty_us).sum();
    let needed_us = need_us(cost, cost.problem.slot_blocks());
    let mut fused = schedule(cost, tile_groups, input_chunks, beside);
    let end_us = cost.end_us(&fused.gemm, &times_us, |_| ()) + RETRY_LAUNCH_US;
    fused.hide(needed_us - times_us[0], end_us - closed_us);
    Priced {
        price_us: end_us.max(closed_us) + penalties_us,
        schedule: fused.with_tail(Tail::default()),
    }
}

fn tile_group(cost: &TileCost, blocks: Range<usize>, swizzle_pairs: usize) -> TileGroup {
    TileGroup {
        blocks,
        columns: 0..cost.columns,
        swizzle_pairs,
        urgent: false,
    }
}

fn schedule(
    cost: &TileCost,
    tile_groups: Vec<TileGroup>,
    input_chunks: Vec<InputChunk>,
    beside_copies: bool,
) -> FusedSchedule {
    let gemm = FusedGemm {
        width: cost.width,
        clusters: cost.clusters,
        tile_groups,
        input_chunks,
        sums: false,
    };
    FusedSchedule {
        gemm: gemm.into(),
        beside_copies,
        hidden: &[],
    }
}
