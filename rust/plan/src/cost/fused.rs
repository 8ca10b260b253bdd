//! How long the fused GEMM takes. Its clusters go through the cluster tiles in waves, and a tile takes
//! as long as its MMAs or its loads.

use std::collections::VecDeque;
use std::ops::Range;

use super::hardware::{Hardware, smooth_max, tile_work};
use crate::fused::{FusedGemm, InputChunk, TileGroup, Tiling};
use crate::fused_kernel::KernelCosts;
use crate::problem::Problem;
use crate::slots::common;

/// A stream's write to a ready flag, or its wait for a tile counter.
pub(crate) const PROGRESS_US: f64 = 2.0;

/// The times of one tiling on some number of clusters.
#[derive(Clone, Copy)]
pub(crate) struct TileCost<'a> {
    pub problem: &'a Problem,
    pub hardware: &'a Hardware,
    pub tiling: Tiling,
    pub costs: &'static KernelCosts,
    pub clusters: usize,
    /// A tile's time at the best swizzle.
    pub best_tile_us: f64,
    /// A tile's MMAs, with its operands in L2.
    mma_us: f64,
}

impl<'a> TileCost<'a> {
    pub fn new(
        problem: &'a Problem,
        hardware: &'a Hardware,
        tiling: Tiling,
        clusters: usize,
    ) -> Self {
        let (kernel, overheads) = (tiling.kernel, &hardware.overheads);
        let (costs, tiles) = (&kernel.costs, tiling.cluster_tiles(tiling.row_blocks()));
        let of_width = kernel.widths.iter().find(|it| it.0 == tiling.width);
        let is_in_step = tiles <= clusters || clusters.is_multiple_of(costs.best_swizzle);
        let factor = costs.mma_share
            * if is_in_step { 1.0 } else { costs.out_of_step }
            * of_width.map_or(1.0, |&(_, factor)| factor);
        // Part of an idle SM's time comes back as power for the others.
        let sm_waves = tiles.div_ceil(clusters) * hardware.sms.max(kernel.cluster_size);
        let busy = (kernel.cluster_size * tiles) as f64 / sm_waves as f64;
        let power = busy + overheads.idle_loss * (1.0 - busy);
        let work = tile_work(kernel.tile_rows, tiling.width, overheads.tile_edge)
            * (problem.k_bytes() as f64 + overheads.tile_bytes);
        let mut cost = Self {
            problem,
            hardware,
            tiling,
            costs,
            clusters,
            best_tile_us: 0.0,
            mma_us: factor * power * work / (hardware.sm_gflops * 1e3),
        };
        cost.best_tile_us = cost.tile_us(costs.best_swizzle);
        cost
    }

    /// A tile's time at a [swizzle](TileGroup::swizzle), which decides what a wave reads from memory.
    pub fn tile_us(&self, swizzle: usize) -> f64 {
        let (tiling, clusters) = (&self.tiling, self.clusters as f64);
        let k_bytes = self.problem.k_bytes();
        let wave_height = (swizzle as f64).clamp(clusters / tiling.columns as f64, clusters);
        let x_rows = (tiling.kernel.cluster_size * tiling.kernel.tile_rows) as f64 * wave_height;
        let weight_rows = match self.problem.m * k_bytes <= self.costs.cached_bytes {
            true => 0.0,
            false => tiling.width as f64 * clusters / wave_height,
        };
        let memory_us = (self.hardware).memory_us((x_rows + weight_rows) * k_bytes as f64);
        smooth_max(self.mma_us, memory_us) + self.costs.traffic_share * memory_us
    }

    /// The kernel's work with this tiling on these clusters.
    pub fn gemm(&self, groups: Vec<TileGroup>, chunks: Vec<InputChunk>, sums: bool) -> FusedGemm {
        FusedGemm {
            tiling: self.tiling,
            clusters: self.clusters,
            tile_groups: groups,
            input_chunks: chunks,
            sums,
        }
    }

    /// When the wave that has cluster tile `number` starts, if no tile waits.
    pub fn start_us(&self, number: usize) -> f64 {
        self.costs.start_us + (number / self.clusters) as f64 * self.best_tile_us
    }

    /// The whole GEMM, if no tile waits.
    pub fn gemm_us(&self) -> f64 {
        let tiles = self.tiling.cluster_tiles(self.tiling.row_blocks());
        tiles.div_ceil(self.clusters) as f64 * self.best_tile_us
    }

    /// All of a rank's transfers, back to back.
    pub fn link_us(&self) -> f64 {
        let rows = self.problem.rows - self.tiling.slot_rows;
        self.hardware.link_us(rows * self.problem.row_bytes)
    }

    /// What the reduction adds to a tile, if `tiles` cluster tiles are summed in all.
    fn sum_us(&self, tiles: usize) -> f64 {
        let (kernel, parts) = (self.tiling.kernel, self.problem.ranks as f64);
        let wave_rows = tiles.min(self.clusters) * kernel.cluster_size * kernel.tile_rows;
        let memory_us =
            (self.hardware).memory_us((wave_rows * self.tiling.tile_row_bytes) as f64 * parts);
        self.costs.sum_share * memory_us.max(self.costs.sum_part_us * parts)
    }

    /// From the start of a rank's first own tile until its reduction needs the peers' parts.
    pub fn sum_starts_us(&self, tile_us: f64) -> f64 {
        let tiling = &self.tiling;
        if tiling.cluster_tiles(tiling.slot_blocks) <= self.clusters {
            return tile_us;
        }
        // The cluster has a next tile, and the reduction runs beside that tile's last k blocks.
        let k_blocks = tiling.width / self.costs.sum_columns_per_k_block;
        tile_us * (2.0 - (k_blocks as f64 / tiling.k_blocks as f64).min(1.0))
    }

    /// From a tile group's last MMA until it has been counted.
    pub fn store_us(&self, group: &TileGroup) -> f64 {
        match group.urgent {
            true => self.costs.urgent_store_us,
            false => self.costs.store_us,
        }
    }

    /// When the kernel ends, if it sees each ready flag at `ready_us`. `counted` is told in turn when
    /// each tile group has been counted.
    pub fn end_us(&self, gemm: &FusedGemm, ready_us: &[f64], mut counted: impl FnMut(f64)) -> f64 {
        let (tiling, mut waves) = (&self.tiling, Waves::new(self.clusters, self.costs.start_us));
        for group in &gemm.tile_groups {
            let tile_us = self.tile_us(group.swizzle.min(tiling.cluster_rows(group.blocks.len())));
            let tiles = tiling.cluster_tiles_in(group);
            if gemm.sums && group.blocks.start >= tiling.own_blocks().start {
                // Each cluster sums a tile during the next tile's MMAs, and its last tile afterwards.
                let (last, sum_us) = (tiles.min(self.clusters), self.sum_us(tiles));
                let own_us = tiles.div_ceil(last) as f64 * tile_us;
                let parts_us = ready_us.first().unwrap_or(&0.0);
                let earliest_us = parts_us + own_us - self.sum_starts_us(tile_us) + sum_us;
                let exposed_us = self.costs.overlapped_sum_share * sum_us;
                waves.run(tiles - last, tile_us + exposed_us, 0.0);
                waves.run(last, tile_us + sum_us, earliest_us);
            } else if gemm.input_chunks.is_empty() {
                waves.run(tiles, tile_us, 0.0);
            } else {
                let mut first = group.blocks.start;
                while first < group.blocks.end {
                    let blocks = self.blocks_that_wait_alike(first, group, &gemm.input_chunks);
                    let earliest_us = self.earliest_end_us(&blocks, tile_us, gemm, ready_us);
                    waves.run(tiling.cluster_tiles(blocks.len()), tile_us, earliest_us);
                    first = blocks.end;
                }
            }
            counted(waves.end_us + self.store_us(group));
        }
        waves.end_us + self.costs.end_us
    }

    /// The row blocks from `first` on that wait for the same input chunks, in whole swizzles.
    fn blocks_that_wait_alike(
        &self,
        first: usize,
        group: &TileGroup,
        chunks: &[InputChunk],
    ) -> Range<usize> {
        let edges = (chunks.iter()).flat_map(|chunk| [chunk.blocks.start, chunk.blocks.end]);
        let next_edge = edges.filter(|&edge| edge > first).min().unwrap_or(first);
        let swizzle_blocks = self.tiling.kernel.cluster_size * group.swizzle;
        let swizzles = ((next_edge - first) / swizzle_blocks).max(1);
        first..group.blocks.end.min(first + swizzles * swizzle_blocks)
    }

    /// How soon a tile of `blocks` can end: after each of its input chunks it has the k blocks from
    /// there on still to do.
    fn earliest_end_us(
        &self,
        blocks: &Range<usize>,
        tile_us: f64,
        gemm: &FusedGemm,
        ready_us: &[f64],
    ) -> f64 {
        let left =
            |chunk: &InputChunk| 1.0 - chunk.k_blocks.start as f64 / self.tiling.k_blocks as f64;
        (gemm.input_chunks.iter().zip(ready_us))
            .filter(|(chunk, _)| !common(&chunk.blocks, blocks).is_empty())
            .map(|(chunk, at_us)| at_us + tile_us * left(chunk))
            .fold(0.0, f64::max)
    }
}

/// Simulates the kernel's scheduler, which gives the next cluster tile to the next cluster to be free.
struct Waves {
    /// How many clusters become free together, and when, in the order in which they take tiles.
    free: VecDeque<(usize, f64)>,
    end_us: f64,
}

impl Waves {
    fn new(clusters: usize, start_us: f64) -> Self {
        Self {
            free: [(clusters, start_us)].into(),
            end_us: start_us,
        }
    }

    /// Runs `tiles` cluster tiles that take `tile_us` each, and cannot end before `earliest_us`.
    fn run(&mut self, mut tiles: usize, tile_us: f64, earliest_us: f64) {
        while let Some((idle, since_us)) = self.free.front_mut().filter(|_| tiles > 0) {
            let (started, end_us) = (tiles.min(*idle), (*since_us + tile_us).max(earliest_us));
            (tiles, *idle) = (tiles - started, *idle - started);
            if *idle == 0 {
                self.free.pop_front();
            }
            match self.free.back_mut() {
                // The model is no finer than a microsecond, and a long queue would slow planning down.
                Some((clusters, at_us)) if (*at_us - end_us).abs() < 1.0 => *clusters += started,
                _ => self.free.push_back((started, end_us)),
            }
            self.end_us = self.end_us.max(end_us);
        }
    }
}
