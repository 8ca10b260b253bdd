//! Schedules for the fused GEMM behind an all-gather.
//!
//! This prices the ways in which [`input_chunks`](mod@super::input_chunks) can slice the rows, and for
//! each way orders the tiles so that they follow the rows.

use std::ops::Range;

use super::input_chunks::{LateEnd, Slices, fetch_us, fetches, input_chunks, is_late, needed_us};
use super::{Priced, batch_penalty_us, even_swizzle, halves, link_is_busy, tile_group};
use crate::cost::{PROGRESS_US, TileCost};
use crate::fused::{InputChunk, TileGroup};
use crate::schedule::{FusedSchedule, Schedule, Tail};

/// Tiles are ordered so that none waits if the link is slower by this factor, and the peers are this
/// much later, than expected.
const SLOWER: f64 = 1.15;
const LATER_US: f64 = 5.0;

pub(super) fn propose(cost: &TileCost, found: &mut Vec<Priced>) {
    let [by_slots, by_waves] = [LateEnd::WithSlot, LateEnd::WithWave].map(|end| fetches(cost, end));
    search_slices(cost, &by_slots, found);
    if by_waves != by_slots {
        search_slices(cost, &by_waves, found);
    }
}

/// A coordinate descent: chooses in turn the slices of the last rows, of the first fetch and of the
/// other late fetches.
fn search_slices(cost: &TileCost, fetches: &[Range<usize>], found: &mut Vec<Priced>) {
    let (first, late, last) = (1, 1, 1);
    let whole = Slices { first, late, last };
    let (mut tried, mut best) = (Vec::new(), (whole, f64::INFINITY));
    // Returns the best so far.
    let mut consider = |slices: Slices| {
        if !tried.contains(&slices) {
            let priced = lay_out(cost, input_chunks(cost, fetches, slices));
            if priced.price_us < best.1 {
                best = (slices, priced.price_us);
            }
            tried.push(slices);
            found.push(priced);
        }
        best.0
    };

    let mut best = consider(whole);
    if !cost.hardware.has_fast_pitched_copies() {
        return;
    }
    let late_fetches = fetches.iter().filter(|fetch| is_late(cost, fetch)).count();
    let ends_late = cost.link_us() + 2.0 * cost.best_tile_us > cost.gemm_us();
    let up_to = |max: usize, may_pay: bool| if may_pay { max } else { 1 };
    // Where several fetches are late, slicing one alone gains nothing.
    if late_fetches > 1 {
        let (first, late, last) = (2, 2, up_to(2, ends_late));
        best = consider(Slices { first, late, last });
    }
    for last in 1..=up_to(3, ends_late) {
        best = consider(Slices { last, ..best });
    }
    for first in 1..=up_to(3, late_fetches > 0) {
        best = consider(Slices { first, ..best });
    }
    for late in 1..=up_to(2, late_fetches > 1) {
        best = consider(Slices { late, ..best });
    }
}

/// Each slot arrives in two slices, and has a tile group of its own.
pub(super) fn finest(cost: &TileCost) -> Schedule {
    let (tiling, mut groups, mut chunks) = (&cost.tiling, Vec::new(), Vec::new());
    for place in 0..cost.problem.ranks {
        let blocks = place * tiling.slot_blocks..(place + 1) * tiling.slot_blocks;
        for k_blocks in halves(tiling.k_blocks).filter(|_| place > 0) {
            let blocks = blocks.clone();
            chunks.push(InputChunk { blocks, k_blocks });
        }
        groups.push(tile_group(blocks, 0..tiling.columns, 2));
    }
    let beside_copies = cost.problem.rank % 2 == 1;
    FusedSchedule::new(cost.gemm(groups, chunks, false), beside_copies).with_tail(Tail::default())
}

/// The schedule that has these input chunks, and its price.
fn lay_out(cost: &TileCost, chunks: Vec<InputChunk>) -> Priced {
    let (overheads, beside_copies) = (&cost.hardware.overheads, link_is_busy(cost));
    let mut times_us = fetched_us(cost, &chunks, beside_copies);
    let groups = tile_groups(cost, &chunks, &times_us);
    let last = chunks.len() - 1;
    let closing_us = overheads.signal_us(copies_in(cost, &chunks[last]))
        + overheads.lower_us * (cost.problem.ranks - 1) as f64;
    let closed_us = times_us[last] + closing_us + 2.0 * overheads.hop_us;
    // From here on the times are those of the ready flags. The last is always set on the copy lane.
    for (index, time_us) in times_us.iter_mut().enumerate() {
        let hops = beside_copies && index < last;
        *time_us += PROGRESS_US + if hops { overheads.hop_us } else { 0.0 };
    }
    let penalty_us = |chunk| batch_penalty_us(copies_in(cost, chunk));
    let penalties_us: f64 = chunks.iter().map(penalty_us).sum();
    let mut fused = FusedSchedule::new(cost.gemm(groups, chunks, false), beside_copies);
    let end_us = cost.end_us(&fused.gemm, &times_us, |_| ()) + cost.costs.retry_launch_us;
    let first_needed_us = needed_us(cost, cost.tiling.slot_blocks);
    fused.hide(first_needed_us - times_us[0], end_us - closed_us);
    Priced {
        price_us: end_us.max(closed_us) + penalties_us,
        schedule: fused.with_tail(Tail::default()),
    }
}

/// An input chunk takes one copy from each slot that it has rows of.
fn copies_in(cost: &TileCost, chunk: &InputChunk) -> usize {
    let each = cost.tiling.slot_blocks;
    chunk.blocks.end.div_ceil(each) - chunk.blocks.start / each
}

/// When each input chunk's copies end.
fn fetched_us(cost: &TileCost, chunks: &[InputChunk], beside_copies: bool) -> Vec<f64> {
    let (overheads, k_blocks) = (&cost.hardware.overheads, cost.tiling.k_blocks);
    let mut link_idle = overheads.signal_between_lanes_us(copies_in(cost, &chunks[0]));
    let fetch = |chunk: &InputChunk| {
        let share = chunk.k_blocks.len() as f64 / k_blocks as f64;
        let further_us = overheads.further_copy_us(chunk.k_blocks.len() < k_blocks);
        let starting_us = overheads.copy_us + further_us * (copies_in(cost, chunk) - 1) as f64;
        let fetched_us = link_idle + starting_us + share * fetch_us(cost, &chunk.blocks);
        link_idle = fetched_us + if beside_copies { 0.0 } else { PROGRESS_US };
        fetched_us
    };
    chunks.iter().map(fetch).collect()
}

/// Orders the tiles. Each swizzle takes as many row blocks as will surely be there when it starts, and
/// neighbours of equal size share a tile group.
fn tile_groups(cost: &TileCost, chunks: &[InputChunk], fetched_us: &[f64]) -> Vec<TileGroup> {
    let (tiling, cluster_size) = (&cost.tiling, cost.tiling.kernel.cluster_size);
    let (own, all) = (tiling.slot_blocks, tiling.row_blocks());
    let stalled_us = (fetched_us[0] - needed_us(cost, own)).max(0.0);
    // A first wave that waits for the first input chunk anyway may use all of that chunk's rows.
    let first_wave_waits = own / cluster_size * tiling.columns < cost.clusters;
    let mut arrived = match first_wave_waits && !link_is_busy(cost) {
        true => chunks[0].blocks.end,
        false => own,
    };
    let mut pending = chunks.iter().zip(fetched_us).peekable();
    let mut groups: Vec<TileGroup> = Vec::new();
    let mut start = 0;
    while start < all {
        let starts_us = needed_us(cost, start) + if start > 0 { stalled_us } else { 0.0 };
        while let Some((chunk, _)) = pending.next_if(|&(_, us)| SLOWER * us + LATER_US < starts_us)
        {
            if chunk.k_blocks.end == tiling.k_blocks {
                arrived = arrived.max(chunk.blocks.end);
            }
        }
        let (end, swizzle) = if arrived == all || groups.len() + 1 == tiling.kernel.max_flags {
            (all, even_swizzle(cost, all - start))
        } else {
            let swizzle =
                (arrived.saturating_sub(start) / cluster_size).clamp(1, cost.costs.best_swizzle);
            (all.min(start + cluster_size * swizzle), swizzle)
        };
        match groups.last_mut() {
            Some(last) if last.swizzle == swizzle => last.blocks.end = end,
            _ => groups.push(tile_group(start..end, 0..tiling.columns, swizzle)),
        }
        start = end;
    }
    groups
}
