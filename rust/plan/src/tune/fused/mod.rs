//! Chooses schedules for the fused GEMM.
//!
//! 1. [`tilings`] picks the few tile widths and numbers of clusters that suit the GEMM alone best.
//! 2. For each, [`gather`] or [`scatter`] lays out a handful of schedules by rule.
//! 3. The cost model prices each schedule, and the cheapest wins.

mod bands;
mod gather;
mod input_chunks;
mod scatter;

use std::ops::Range;

use crate::cost::{Hardware, TileCost};
use crate::fused::{TileGroup, Tiling};
use crate::problem::{Operation, Problem, Transport};
use crate::ring_chunks::RingChunks;
use crate::schedule::{Schedule, Tail};

/// With more tiles planning would take too long, and the kernel's indices might not fit.
const MAX_TILES: usize = 1 << 20;
/// A pitched copy, which takes only some columns, has at least this many bytes of each row.
const MIN_COPY_WIDTH: usize = 512;

/// A schedule, and its predicted time with its launch penalties.
struct Priced {
    schedule: Schedule,
    price_us: f64,
}

/// The schedules that have one of `tails`, the cheapest first. Empty if the kernel does not apply.
pub(super) fn proposals(problem: &Problem, hardware: &Hardware, tails: &[Tail]) -> Vec<Schedule> {
    let mut found: Vec<Priced> = Vec::new();
    for cost in tilings(problem, hardware) {
        if found.iter().any(|priced| priced.price_us < cost.gemm_us()) {
            break;
        }
        match problem.operation.sends_products() {
            true => scatter::propose(&cost, tails, &mut found),
            false => gather::propose(&cost, &mut found),
        }
    }
    found.sort_by(|a, b| a.price_us.total_cmp(&b.price_us));
    // In a graph the signal lane and the copy lane hold each other up, so that library GEMMs beat a
    // schedule that needs both to keep its link busy.
    let best = found.first().and_then(|best| best.schedule.fused.as_ref());
    if problem.is_captured && !is_forced(problem) && best.is_some_and(|best| best.beside_copies) {
        found.clear();
    }
    found.into_iter().map(|priced| priced.schedule).collect()
}

pub(super) fn is_forced(problem: &Problem) -> bool {
    problem.fusable.is_some_and(|fusable| fusable.forced)
}

/// The time of the further kernel that library GEMMs need, if the fused GEMM does its work.
pub(super) fn spared_us(problem: &Problem, hardware: &Hardware) -> f64 {
    let bytes = problem.fusable.map_or(0, |fusable| fusable.spared_bytes);
    hardware.memory_us(bytes as f64 * problem.rows as f64 * problem.m as f64)
}

/// A schedule with as many steps as the problem allows, for tests of small problems.
pub(super) fn finest(problem: &Problem, hardware: &Hardware, tail: Tail) -> Option<Schedule> {
    let tiling = narrowest_tiling(problem, hardware).filter(|_| is_forced(problem))?;
    // Few enough clusters that each takes several tiles.
    let few = (tiling.cluster_tiles(tiling.row_blocks()) / 2).max(3);
    let clusters = (hardware.sms / tiling.kernel.cluster_size).clamp(1, few);
    let cost = TileCost::new(problem, hardware, tiling, clusters);
    Some(match problem.operation.sends_products() {
        true => scatter::finest(&cost, tail),
        false => gather::finest(&cost),
    })
}

/// The tiling with the most tiles. `None` unless the kernel takes the GEMM, and copies can feed it.
fn narrowest_tiling(problem: &Problem, hardware: &Hardware) -> Option<Tiling> {
    let fusable = problem.fusable?;
    let is_fed = if problem.operation.sends_products() {
        let travels_as_stored = problem.row_bytes == fusable.result_bytes * problem.m;
        problem.transport != Transport::Messages && travels_as_stored && !problem.scales_parts()
    } else {
        problem.operation == Operation::GatherGemm
            && problem.transport == Transport::Copies
            && RingChunks::of(problem, hardware).is_none()
    };
    let tiling = Tiling::of(problem, fusable.kernel.widths.last()?.0)?;
    let tiles = tiling.row_blocks().saturating_mul(tiling.columns);
    let has_size = problem.k > 0 && (1..=MAX_TILES).contains(&tiles);
    let has_cluster = hardware.sms >= tiling.kernel.cluster_size || fusable.forced;
    (is_fed && has_size && has_cluster).then_some(tiling)
}

/// The widths and numbers of clusters under which the GEMM alone takes the least time, the best first.
fn tilings<'a>(problem: &'a Problem, hardware: &'a Hardware) -> Vec<TileCost<'a>> {
    let Some(Tiling { kernel, .. }) = narrowest_tiling(problem, hardware) else {
        return Vec::new();
    };
    let mut costs = Vec::new();
    for tiling in (kernel.widths.iter()).filter_map(|&(width, _)| Tiling::of(problem, width)) {
        let tiles = tiling.cluster_tiles(tiling.row_blocks());
        let all = (hardware.sms / kernel.cluster_size).clamp(1, tiles);
        // The fewest clusters that need no further wave leave SMs free, and can be in step with the swizzle.
        let fewest = tiles.div_ceil(tiles.div_ceil(all));
        let in_step = fewest.next_multiple_of(kernel.costs.best_swizzle);
        let fewer = if in_step <= all { in_step } else { fewest };
        costs.push(TileCost::new(problem, hardware, tiling, fewer));
        // With all clusters, a reduce-scatter may make its last rows for a peer a wave sooner, and in
        // an all-gather the clusters that have waited can take a tile less.
        if all > fewer {
            costs.push(TileCost::new(problem, hardware, tiling, all));
        }
    }
    costs.sort_by(|a, b| a.gemm_us().total_cmp(&b.gemm_us()));
    // In a call of many waves the choice hardly matters, and planning takes longest.
    let is_long = costs[0].link_us() > 8.0 * costs[0].best_tile_us;
    costs.truncate(if is_long { 2 } else { 4 });
    costs
}

/// What a further batch of so many copies must save to be worth its CPU time and the model's error.
fn batch_penalty_us(copies: usize) -> f64 {
    0.5 * (1 + copies) as f64
}

/// Whether the link has too little time to spare for flag operations between its copies.
fn link_is_busy(cost: &TileCost) -> bool {
    1.3 * cost.link_us() > cost.gemm_us()
}

/// The swizzle that shares `blocks` row blocks out evenly, and is at most the kernel's best.
fn even_swizzle(cost: &TileCost, blocks: usize) -> usize {
    let rows = cost.tiling.cluster_rows(blocks);
    rows.div_ceil(rows.div_ceil(cost.costs.best_swizzle))
}

fn tile_group(blocks: Range<usize>, columns: Range<usize>, swizzle: usize) -> TileGroup {
    TileGroup {
        blocks,
        columns,
        swizzle,
        urgent: false,
    }
}

/// Those of the two halves of `0..count` that are not empty.
fn halves(count: usize) -> impl Iterator<Item = Range<usize>> {
    let both = [0..count / 2, count / 2..count];
    both.into_iter().filter(|half| !half.is_empty())
}
