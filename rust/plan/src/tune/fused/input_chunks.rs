//! How an all-gather's rows come to the fused GEMM.
//!
//! The rows that each wave is the first to need form a *stage*. Stages that the GEMM is in no hurry
//! for arrive together. One that it waits for arrives in slices of the contracted width, so that
//! its tiles can start sooner. That pays at the start, where a rank's own rows may not fill a wave,
//! and at the end, where the link may be the limit.

use std::ops::Range;

use super::MIN_COPY_WIDTH;
use crate::cost::TileCost;
use crate::fused::{InputChunk, K_BLOCK_BYTES, MAX_FLAGS};

/// With these, and the most slices, there are never too many input chunks.
const MAX_STAGES: usize = 11;
/// No tile is to wait if the link is this much slower, and the peers this much later, than expected.
pub(super) const SLOWER: f64 = 1.15;
pub(super) const LATER_US: f64 = 5.0;
/// About when the first copy starts.
const OPENING_US: f64 = 10.0;
/// As `SLOWER` and `LATER_US`, for stages that travel as one.
const JOINED_SLOWER: f64 = 1.32;
const JOINED_LATER_US: f64 = 20.0;

/// Where a stage that is late ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StageEnds {
    /// With a slot, like the others, which takes a copy less.
    WithSlots,
    /// With the last row block that its wave needs.
    Exact,
}

/// Into how many slices rows are cut.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Slices {
    /// The first stage.
    pub first: usize,
    /// Each other stage that is late.
    pub late: usize,
    /// The rows that arrive last.
    pub last: usize,
}

impl Slices {
    pub const WHOLE: Self = Self {
        first: 1,
        late: 1,
        last: 1,
    };
}

/// When the first tile of a row block starts, if no tile waits.
pub(super) fn need_us(cost: &TileCost, block: usize) -> f64 {
    cost.start_us(block / 2 * cost.columns, cost.best_tile_us)
}

/// Fetching the whole of `blocks`, without the cost of starting.
pub(super) fn rows_us(cost: &TileCost, blocks: &Range<usize>) -> f64 {
    let problem = cost.problem;
    let slot_us = (cost.hardware).link_us(problem.slots().block() * problem.row_bytes);
    slot_us * blocks.len() as f64 / problem.slot_blocks() as f64
}

pub(super) fn slots_in(cost: &TileCost, blocks: &Range<usize>) -> usize {
    let each = cost.problem.slot_blocks();
    blocks.end.div_ceil(each) - blocks.start / each
}

/// Whether a stage's tiles would have to wait for it.
pub(super) fn is_late(cost: &TileCost, stage: &Range<usize>) -> bool {
    let fetched = cost.problem.slot_blocks()..stage.end;
    OPENING_US + rows_us(cost, &fetched) > need_us(cost, stage.start)
}

/// The peers' row blocks, in stages.
pub(super) fn stages(cost: &TileCost, ends: StageEnds) -> Vec<Range<usize>> {
    let (each, all) = (cost.problem.slot_blocks(), cost.problem.row_blocks());
    let wave_blocks = 2 * cost.clusters.div_ceil(cost.columns);
    let least_blocks = (all - each).div_ceil(MAX_STAGES);
    let mut stages: Vec<Range<usize>> = Vec::new();
    let mut start = each;
    while start < all {
        let wave = start / 2 * cost.columns / cost.clusters;
        let needed = 2 * ((wave + 1) * cost.clusters).div_ceil(cost.columns);
        // The first stage may be as short as it likes.
        let end = all.min(needed.max(start + if start == each { 1 } else { least_blocks }));
        let whole = end.next_multiple_of(each);
        let keeps_end = whole - end >= wave_blocks
            || (ends == StageEnds::Exact && is_late(cost, &(start..whole)));
        let end = if keeps_end { end } else { whole };
        // A stage joins the one before if both are still in time together, with room to spare: rows
        // that come early let the tiles go in larger groups.
        let in_time = |earlier: &&mut Range<usize>| {
            let arrives_us = JOINED_SLOWER * rows_us(cost, &(each..end)) + JOINED_LATER_US;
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
fn slice(cost: &TileCost, blocks: Range<usize>, count: usize, input_chunks: &mut Vec<InputChunk>) {
    let (all, least) = (cost.problem.k_blocks(), MIN_COPY_WIDTH / K_BLOCK_BYTES);
    let growth = (cost.best_tile_us / rows_us(cost, &blocks)).clamp(0.4, 2.5);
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
            input_chunks.push(InputChunk { blocks, k_blocks });
            start = end;
        }
    }
}

pub(super) fn input_chunks(
    cost: &TileCost,
    stages: &[Range<usize>],
    slices: Slices,
) -> Vec<InputChunk> {
    let (each, all) = (cost.problem.slot_blocks(), cost.problem.row_blocks());
    // Only rows that arrive within a tile's time of the end hold it up. Starting copies takes some.
    let mut starts = (each..all).step_by(each.min(cost.clusters)).rev();
    let closing = starts.find(|&start| rows_us(cost, &(start..all)) >= 0.7 * cost.best_tile_us);
    let closing = match slices.last {
        1 => all,
        _ => closing.unwrap_or(each).max(stages[stages.len() - 1].start),
    };
    let mut input_chunks = Vec::with_capacity(MAX_FLAGS);
    for (index, stage) in stages.iter().enumerate() {
        let count = match index {
            0 => slices.first,
            _ if is_late(cost, stage) => slices.late,
            _ => 1,
        };
        if stage.start < closing {
            slice(
                cost,
                stage.start..stage.end.min(closing),
                count,
                &mut input_chunks,
            );
        }
    }
    if closing < all {
        slice(cost, closing..all, slices.last, &mut input_chunks);
    }
    input_chunks
}
