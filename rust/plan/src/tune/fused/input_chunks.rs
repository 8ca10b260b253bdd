//! Cuts an all-gather's rows into the fused GEMM's input chunks.
//!
//! The row blocks that a wave is the first to need form a *fetch*. Fetches that arrive long before
//! they are needed are joined. A fetch that is *late*, so that tiles would wait for it, is cut into
//! *slices* of the contracted width, and its tiles start on the first. That pays at the start, where a
//! rank's own rows may not fill a wave, and at the end, where the link may be the bottleneck.

use std::ops::Range;

use super::MIN_COPY_WIDTH;
use crate::cost::TileCost;
use crate::fused::InputChunk;

/// About when the first copy starts.
const FIRST_COPY_US: f64 = 10.0;
/// Fetches are joined only if they are still in time on a link that is slower by this factor, with
/// peers that are this much later than expected.
const JOINED_SLOWER: f64 = 1.32;
const JOINED_LATER_US: f64 = 20.0;

/// Where a late fetch ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LateEnd {
    /// With a slot, like the other fetches, which saves a copy.
    WithSlot,
    /// With the last row block that its wave needs.
    WithWave,
}

/// Into how many slices rows are cut.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Slices {
    /// The first fetch: at most 3.
    pub first: usize,
    /// Each other late fetch: at most 2.
    pub late: usize,
    /// The rows that arrive last: at most 3.
    pub last: usize,
}

/// When the first tile of a row block starts, if no tile waits.
pub(super) fn needed_us(cost: &TileCost, block: usize) -> f64 {
    cost.start_us(block / cost.tiling.kernel.cluster_size * cost.tiling.columns)
}

/// The link's time for the whole of `blocks`, without the cost of starting copies.
pub(super) fn fetch_us(cost: &TileCost, blocks: &Range<usize>) -> f64 {
    let slot_us = (cost.hardware).link_us(cost.tiling.slot_rows * cost.problem.row_bytes);
    slot_us * blocks.len() as f64 / cost.tiling.slot_blocks as f64
}

/// Whether a fetch's tiles would have to wait for it.
pub(super) fn is_late(cost: &TileCost, fetch: &Range<usize>) -> bool {
    let so_far = cost.tiling.slot_blocks..fetch.end;
    FIRST_COPY_US + fetch_us(cost, &so_far) > needed_us(cost, fetch.start)
}

/// The peers' row blocks, in fetches.
pub(super) fn fetches(cost: &TileCost, late_end: LateEnd) -> Vec<Range<usize>> {
    let (tiling, clusters) = (&cost.tiling, cost.clusters);
    let (own, all) = (tiling.slot_blocks, tiling.row_blocks());
    let cluster_size = tiling.kernel.cluster_size;
    let blocks_of_waves = |waves: usize| cluster_size * (waves * clusters).div_ceil(tiling.columns);
    // Caps the fetches after the first so that, with the most slices, all fit the kernel's ready flags.
    let min_blocks = (all - own).div_ceil(tiling.kernel.max_flags / 2 - 5);
    let mut fetches: Vec<Range<usize>> = Vec::new();
    let mut start = own;
    while start < all {
        let wave = start / cluster_size * tiling.columns / clusters;
        let min_end = start + if start == own { 1 } else { min_blocks };
        let wave_end = all.min(blocks_of_waves(wave + 1).max(min_end));
        let slot_end = wave_end.next_multiple_of(tiling.slot_blocks);
        let ends_with_wave = slot_end - wave_end >= blocks_of_waves(1)
            || (late_end == LateEnd::WithWave && is_late(cost, &(start..slot_end)));
        let end = if ends_with_wave { wave_end } else { slot_end };
        // Joining needs much time to spare, because rows that are ready early allow a larger swizzle.
        let arrives_us = JOINED_SLOWER * fetch_us(cost, &(own..end)) + JOINED_LATER_US;
        match fetches.last_mut() {
            Some(earlier) if arrives_us < needed_us(cost, earlier.start) => earlier.end = end,
            _ => fetches.push(start..end),
        }
        start = end;
    }
    fetches
}

/// The fetches, cut into slices.
pub(super) fn input_chunks(
    cost: &TileCost,
    fetches: &[Range<usize>],
    slices: Slices,
) -> Vec<InputChunk> {
    let (own, all) = (cost.tiling.slot_blocks, cost.tiling.row_blocks());
    // Only rows that arrive within about a tile's time of the end hold the last wave up.
    let mut starts = (own..all).step_by(own.min(cost.clusters)).rev();
    let last_rows = starts.find(|&start| fetch_us(cost, &(start..all)) >= 0.7 * cost.best_tile_us);
    let last_rows = match slices.last {
        1 => all,
        _ => last_rows
            .unwrap_or(own)
            .max(fetches[fetches.len() - 1].start),
    };
    let mut chunks = Vec::with_capacity(cost.tiling.kernel.max_flags);
    for (index, fetch) in fetches.iter().enumerate() {
        let count = match index {
            0 => slices.first,
            _ if is_late(cost, fetch) => slices.late,
            _ => 1,
        };
        let blocks = fetch.start..fetch.end.min(last_rows);
        slice(cost, blocks, count, &mut chunks);
    }
    slice(cost, last_rows..all, slices.last, &mut chunks);
    chunks
}

/// Cuts `blocks` into up to `count` slices. They grow geometrically, so that each arrives as the tiles
/// finish the slice before.
#[allow(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "it counts k blocks"
)]
fn slice(cost: &TileCost, blocks: Range<usize>, count: usize, chunks: &mut Vec<InputChunk>) {
    let all = cost.tiling.k_blocks;
    let unit = MIN_COPY_WIDTH.div_ceil(cost.tiling.kernel.k_block_bytes);
    let growth = (cost.best_tile_us / fetch_us(cost, &blocks)).clamp(0.4, 2.5);
    let sizes = std::iter::successors(Some(1.0), |size| Some(size * growth)).take(count);
    let (total, mut reached, mut start) = (sizes.clone().sum::<f64>(), 0.0, 0);
    for size in sizes {
        reached += size;
        let end = (all as f64 * reached / total / unit as f64).round() as usize * unit;
        let end = if end + unit > all { all } else { end };
        if end > start && !blocks.is_empty() {
            let (blocks, k_blocks) = (blocks.clone(), start..end);
            chunks.push(InputChunk { blocks, k_blocks });
            start = end;
        }
    }
}
