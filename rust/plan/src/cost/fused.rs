//! How long the fused GEMM takes: its clusters go through the pairs of tiles in waves.

use std::collections::VecDeque;
use std::ops::Range;

use super::hardware::{Hardware, tile_work};
use crate::fused::{FusedGemm, InputChunk, TILE_ROWS, TileGroup};
use crate::problem::{FusedForm, Problem};
use crate::slots::common;

/// The most pairs of row blocks in a group. A wave is then about square, and reads the least.
pub(crate) const MAX_SWIZZLE_PAIRS: usize = 8;
/// From the start of the call to the first products, and from the last to the kernel's end.
const START_US: f64 = 4.0;
const END_US: f64 = 2.0;
/// The second launch, when it has nothing to make again.
pub(crate) const RETRY_LAUNCH_US: f64 = 2.5;
/// A stream's write to the kernel, or its wait for it.
pub(crate) const PROGRESS_US: f64 = 2.0;
/// How much later than its products a tile is counted, if it is urgent and if not.
const URGENT_STORE_US: f64 = 2.0;
const STORE_US: f64 = 5.0;
/// A tile's time as a share of a library's, less what `TRAFFIC_SHARE` adds.
const TILE_SHARE: f64 = 0.933;
const SPLIT_ACCUMULATION_SHARE: f64 = 0.99;
/// What a tile of 128 columns loses beyond what a library's does. One of 256 loses nothing.
const NARROW_LOSS: f64 = 0.1;
/// How much longer tiles take if waves and groups do not end together, so that L2 serves less.
const OUT_OF_STEP: f64 = 1.003;
/// The GPU is at its power limit, so traffic to memory costs this share of the time that it takes.
const TRAFFIC_SHARE: f64 = 0.1;
/// While tiles are summed the tensor cores rest, and all but this share comes back as power.
const IDLE_SHARE: f64 = 0.8;
/// The share of that which a sum still costs where it runs beside products.
const HIDDEN_SUM_SHARE: f64 = 0.4;
/// A weight of up to this size stays in L2.
const CACHED_BYTES: usize = 24 << 20;

/// The times of one width of tile on some number of clusters.
#[derive(Clone, Copy)]
pub(crate) struct TileCost<'a> {
    pub problem: &'a Problem,
    pub hardware: &'a Hardware,
    pub width: usize,
    pub clusters: usize,
    /// Columns of tiles.
    pub columns: usize,
    /// A tile's time in groups of the best size.
    pub best_tile_us: f64,
    /// A tile's products, with its operands in L2.
    products_us: f64,
}

impl<'a> TileCost<'a> {
    pub fn new(
        problem: &'a Problem,
        hardware: &'a Hardware,
        width: usize,
        clusters: usize,
    ) -> Self {
        let (overheads, columns) = (&hardware.overheads, problem.m.div_ceil(width));
        let pairs = problem.row_blocks().div_ceil(2) * columns;
        let busy = 2.0 * pairs as f64 / (pairs.div_ceil(clusters) * hardware.sms.max(2)) as f64;
        let form = problem.fusable.map(|fusable| fusable.form);
        let share = match form == Some(FusedForm::SplitAccumulation) {
            true => SPLIT_ACCUMULATION_SHARE,
            false => TILE_SHARE,
        };
        let in_step = clusters.is_multiple_of(8) || pairs <= clusters;
        let share = share * if in_step { 1.0 } else { OUT_OF_STEP };
        let narrowness = 2.0 - width as f64 / 128.0;
        let share = share * (1.0 + NARROW_LOSS * narrowness * narrowness * narrowness);
        let work = tile_work(TILE_ROWS, width, overheads.tile_edge)
            * (problem.k_bytes() as f64 + overheads.tile_bytes);
        // Part of an idle SM's time comes back as power for the others.
        let power = busy + overheads.idle_loss * (1.0 - busy);
        let mut cost = Self {
            problem,
            hardware,
            width,
            clusters,
            columns,
            best_tile_us: 0.0,
            products_us: share * power * work / (hardware.sm_gflops * 1e3),
        };
        cost.best_tile_us = cost.tile_us(MAX_SWIZZLE_PAIRS);
        cost
    }

    pub fn of(problem: &'a Problem, hardware: &'a Hardware, gemm: &FusedGemm) -> Self {
        Self::new(problem, hardware, gemm.width, gemm.clusters)
    }

    /// A tile's time where `swizzle_pairs` pairs of row blocks go through the columns together.
    pub fn tile_us(&self, swizzle_pairs: usize) -> f64 {
        let (clusters, k_bytes) = (self.clusters as f64, self.problem.k_bytes());
        let row_pairs = (swizzle_pairs as f64).clamp(clusters / self.columns as f64, clusters);
        let weight_rows = match self.problem.m * k_bytes <= CACHED_BYTES {
            true => 0.0,
            false => self.width as f64 * clusters / row_pairs,
        };
        let rows = (2 * TILE_ROWS) as f64 * row_pairs + weight_rows;
        let memory_us = self.hardware.memory_us(rows * k_bytes as f64);
        // A smooth maximum, as for a library's GEMM.
        let fourth = |x: f64| (x * x) * (x * x);
        let longer_us = (fourth(self.products_us) + fourth(memory_us)).sqrt().sqrt();
        longer_us + TRAFFIC_SHARE * memory_us
    }

    /// What summing adds to a tile, if `pairs` of them are summed in all.
    pub fn sum_us(&self, pairs: usize) -> f64 {
        let bytes = 2 * pairs.min(self.clusters) * TILE_ROWS * self.width * 2;
        let parts = self.problem.ranks as f64;
        // Each part costs two trips to memory, one for each half of the tile.
        IDLE_SHARE * (self.hardware.memory_us(bytes as f64 * parts)).max(1.2 * parts)
    }

    /// From the start of a rank's first own tile to when that needs the peers' parts.
    pub fn sum_starts_us(&self, tile_us: f64) -> f64 {
        let own_pairs = self.problem.slot_blocks().div_ceil(2) * self.columns;
        // Beside the next tile's products it takes about a k block for every eight columns.
        let share = (self.width / 8) as f64 / self.problem.k_blocks() as f64;
        match own_pairs > self.clusters {
            true => tile_us * (2.0 - share.min(1.0)),
            false => tile_us,
        }
    }

    /// From the end of a tile group's products to when it has been counted.
    pub fn store_us(tile_group: &TileGroup) -> f64 {
        match tile_group.urgent {
            true => URGENT_STORE_US,
            false => STORE_US,
        }
    }

    /// When the kernel ends, where it learns of each input chunk at `ready_us`. For each tile group,
    /// `swept` is told when its products end.
    pub fn end_us(&self, gemm: &FusedGemm, ready_us: &[f64], mut swept: impl FnMut(f64)) -> f64 {
        let mut waves = Waves::new(self.clusters);
        let own = self.problem.own_blocks();
        for tile_group in &gemm.tile_groups {
            let tile_us = self.tile_us(tile_group.swizzle_pairs.min(tile_group.row_pairs()));
            if gemm.sums && tile_group.blocks.start >= own.start {
                // Each cluster sums a tile during the next one's products, and its last afterwards.
                let (pairs, sum_us) = (tile_group.pairs(), self.sum_us(tile_group.pairs()));
                let (last, parts_us) = (pairs.min(self.clusters), ready_us.first().unwrap_or(&0.0));
                let earlier_waves = pairs.div_ceil(last) - 1;
                let own_us = (earlier_waves + 1) as f64 * tile_us;
                let earliest_us = parts_us + own_us - self.sum_starts_us(tile_us) + sum_us;
                waves.run(pairs - last, tile_us + HIDDEN_SUM_SHARE * sum_us, 0.0);
                waves.run(last, tile_us + sum_us, earliest_us);
            } else if gemm.input_chunks.is_empty() {
                waves.run(tile_group.pairs(), tile_us, 0.0);
            } else {
                let mut first = tile_group.blocks.start;
                while first < tile_group.blocks.end {
                    let groups = first..alike_groups_end(first, tile_group, &gemm.input_chunks);
                    let earliest_us = self.earliest_end_us(&groups, tile_us, gemm, ready_us);
                    let pairs = groups.len().div_ceil(2) * self.columns;
                    waves.run(pairs, tile_us, earliest_us);
                    first = groups.end;
                }
            }
            swept(waves.end_us);
        }
        waves.end_us + END_US
    }

    /// How soon the input chunks let a tile of `blocks` end.
    fn earliest_end_us(
        &self,
        blocks: &Range<usize>,
        tile_us: f64,
        gemm: &FusedGemm,
        ready_us: &[f64],
    ) -> f64 {
        let k_blocks = self.problem.k_blocks() as f64;
        let is_needed =
            |(input_chunk, _): &(&InputChunk, _)| !common(&input_chunk.blocks, blocks).is_empty();
        let needed = gemm.input_chunks.iter().zip(ready_us).filter(is_needed);
        needed
            .map(|(input_chunk, at_us)| {
                at_us + tile_us * (1.0 - input_chunk.k_blocks.start as f64 / k_blocks)
            })
            .fold(0.0, f64::max)
    }

    /// When the wave that has pair `number` starts, if no tile waits.
    pub fn start_us(&self, number: usize, tile_us: f64) -> f64 {
        START_US + (number / self.clusters) as f64 * tile_us
    }
}

/// The end of the group that starts at row block `first`, and of those after it that wait for the same.
fn alike_groups_end(first: usize, tile_group: &TileGroup, input_chunks: &[InputChunk]) -> usize {
    let edges = input_chunks
        .iter()
        .flat_map(|input_chunk| [input_chunk.blocks.start, input_chunk.blocks.end]);
    let next_edge = edges.filter(|&edge| edge > first).min().unwrap_or(first);
    let group_blocks = 2 * tile_group.swizzle_pairs;
    let groups = ((next_edge - first) / group_blocks).max(1);
    tile_group.blocks.end.min(first + groups * group_blocks)
}

/// Clusters that become free together.
struct Batch {
    clusters: usize,
    free_us: f64,
}

/// The clusters, in the order in which they draw their next tickets.
struct Waves {
    batches: VecDeque<Batch>,
    end_us: f64,
}

impl Waves {
    fn new(clusters: usize) -> Self {
        let free_us = START_US;
        Self {
            batches: [Batch { clusters, free_us }].into(),
            end_us: free_us,
        }
    }

    /// Runs `pairs` that take `pair_us` each, and cannot end before `earliest_us`.
    fn run(&mut self, mut pairs: usize, pair_us: f64, earliest_us: f64) {
        while let Some(next) = self.batches.front_mut().filter(|_| pairs > 0) {
            let clusters = pairs.min(next.clusters);
            let free_us = (next.free_us + pair_us).max(earliest_us);
            (pairs, next.clusters) = (pairs - clusters, next.clusters - clusters);
            if next.clusters == 0 {
                self.batches.pop_front();
            }
            match self.batches.back_mut() {
                // The model is no finer than this, and long queues would slow planning down.
                Some(last) if (last.free_us - free_us).abs() < 1.0 => last.clusters += clusters,
                _ => self.batches.push_back(Batch { clusters, free_us }),
            }
            self.end_us = self.end_us.max(free_us);
        }
    }
}
