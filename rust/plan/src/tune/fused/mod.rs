//! Chooses schedules for the fused GEMM.
//!
//! There are few tile widths and numbers of clusters. For the most promising of those, rules lay out
//! a handful of schedules, and the cost model prices each.

mod bands;
mod gather;
mod input_chunks;
mod scatter;

use crate::cost::{Hardware, MAX_SWIZZLE_PAIRS, TileCost};
use crate::fused::MAX_FUSED_RANKS;
use crate::problem::{Fusable, Operation, Problem, Transport};
use crate::ring_chunks::RingChunks;
use crate::schedule::{Schedule, Tail};

/// Beyond this, planning would take too long, and the kernel's indices might not fit.
const MAX_TILES: usize = 1 << 20;
/// A copy that takes only some columns has at least so many bytes of each row.
const MIN_COPY_WIDTH: usize = 512;
/// A schedule, and what it is expected to cost.
pub(super) struct Priced {
    pub schedule: Schedule,
    pub price_us: f64,
}

/// How many schedules to lay out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    /// Only those that are likely to be the best.
    Quick,
    /// Any that a benchmark might find faster.
    Thorough,
}

/// `None` unless the kernel takes the call's GEMM, and the plan can feed it.
pub(super) fn applicable(problem: &Problem, hardware: &Hardware) -> Option<Fusable> {
    let is_fed = match problem.operation {
        Operation::GatherGemm => {
            let is_direct = RingChunks::of(problem, hardware).is_none();
            problem.transport == Transport::Copies && is_direct && !problem.gathers_scales()
        }
        Operation::GemmScatter | Operation::GemmAllReduce => {
            let travels_as_made = !problem.scales_parts() && problem.row_bytes == 2 * problem.m;
            problem.transport != Transport::Messages && travels_as_made
        }
        Operation::BulkGather | Operation::BulkScatter => false,
    };
    let tiles = problem.row_blocks().saturating_mul(problem.m.div_ceil(128));
    let has_size = problem.k > 0 && (1..=MAX_TILES).contains(&tiles);
    let has_peers = (2..=MAX_FUSED_RANKS).contains(&problem.ranks);
    let is_regular = has_size && has_peers && problem.slots().are_equal();
    let has_cluster = |fusable: &Fusable| hardware.sms >= 2 || fusable.forced;
    (problem.fusable.filter(has_cluster)).filter(|_| is_fed && is_regular)
}

/// The schedules that have one of `tails`, the cheapest first. Empty if the kernel does not apply.
pub(super) fn proposals(
    problem: &Problem,
    hardware: &Hardware,
    tails: &[Tail],
    effort: Effort,
) -> Vec<Priced> {
    let mut found: Vec<Priced> = Vec::new();
    for cost in tilings(problem, hardware, effort) {
        let is_beaten = found.iter().any(|priced| priced.price_us < gemm_us(&cost));
        if is_beaten && effort == Effort::Quick {
            break;
        }
        match problem.operation.sends_products() {
            true => scatter::propose(&cost, tails, effort, &mut found),
            false => gather::propose(&cost, effort, &mut found),
        }
    }
    found.sort_by(|a, b| a.price_us.total_cmp(&b.price_us));
    let is_forced = problem.fusable.is_some_and(|fusable| fusable.forced);
    if problem.is_captured && !is_forced && !found.first().is_some_and(suits_a_graph) {
        found.clear();
    }
    found
}

/// Streams that talk to the kernel beside the copies hold each other up in a graph, so that library
/// GEMMs do better.
fn suits_a_graph(priced: &Priced) -> bool {
    (priced.schedule.fused.as_ref()).is_some_and(|fused| !fused.beside_copies)
}

/// A schedule with as many pieces as the problem allows, for tests of small problems.
pub(super) fn finest(problem: &Problem, hardware: &Hardware, tail: Tail) -> Option<Schedule> {
    let fusable = applicable(problem, hardware).filter(|fusable| fusable.forced)?;
    let width = *fusable.form.widths().last()?;
    // Few enough that each takes several tiles.
    let pairs = problem.row_blocks().div_ceil(2) * problem.m.div_ceil(width);
    let clusters = (hardware.sms / 2).clamp(1, (pairs / 2).max(3));
    let cost = TileCost::new(problem, hardware, width, clusters);
    Some(match problem.operation.sends_products() {
        // Every other rank's kernel sums.
        true => scatter::finest(&cost, tail, problem.rank.is_multiple_of(2)),
        false => gather::finest(&cost),
    })
}

impl Schedule {
    /// As [`finest`](Self::finest) with no tail, for tests of the kernel alone. `sums` is for a
    /// reduce-scatter.
    pub fn finest_fused(problem: &Problem, width: usize, sums: bool) -> Self {
        let cost = TileCost::new(problem, &Hardware::H100, width, 1);
        match problem.operation.sends_products() {
            true => scatter::finest(&cost, Tail::default(), sums),
            false => gather::finest(&cost),
        }
    }
}

/// The widths and numbers of clusters under which a plain GEMM would take the least time.
fn tilings<'a>(problem: &'a Problem, hardware: &'a Hardware, effort: Effort) -> Vec<TileCost<'a>> {
    let Some(fusable) = applicable(problem, hardware) else {
        return Vec::new();
    };
    let pairs = |width| problem.row_blocks().div_ceil(2) * problem.m.div_ceil(width);
    let mut tilings = Vec::new();
    for &width in fusable.form.widths() {
        let all = (hardware.sms / 2).clamp(1, pairs(width));
        // Fewer clusters that take as many waves keep in step with the groups, and leave SMs free.
        let fewest = pairs(width).div_ceil(pairs(width).div_ceil(all));
        let whole_groups = fewest.next_multiple_of(MAX_SWIZZLE_PAIRS);
        let even = if whole_groups <= all {
            whole_groups
        } else {
            fewest
        };
        tilings.push(TileCost::new(problem, hardware, width, even));
        // With more, a reduce-scatter may make its last rows for a peer a wave sooner, and in an
        // all-gather the clusters that have waited can take a tile less.
        if all > even {
            tilings.push(TileCost::new(problem, hardware, width, all));
        }
    }
    tilings.sort_by(|a, b| gemm_us(a).total_cmp(&gemm_us(b)));
    // Where a call is long, which of the best it takes hardly matters, and planning takes longest.
    tilings.truncate(match effort {
        Effort::Quick if link_us(&tilings[0]) > 8.0 * tilings[0].best_tile_us => 2,
        Effort::Quick => 4,
        Effort::Thorough => 6,
    });
    tilings
}

/// What a piece of so many copies must save to be worth its CPU time and the model's error.
fn piece_penalty_us(copies: usize) -> f64 {
    0.5 * (1 + copies) as f64
}

/// The size of the groups into which `row_pairs` are best shared out.
fn even_groups(row_pairs: usize) -> usize {
    row_pairs.div_ceil(row_pairs.div_ceil(MAX_SWIZZLE_PAIRS))
}

/// All of a rank's transfers, back to back.
fn link_us(cost: &TileCost) -> f64 {
    let problem = cost.problem;
    let rows = problem.rows - problem.slots().block();
    cost.hardware.link_us(rows * problem.row_bytes)
}

/// The GEMM where no tile waits.
fn gemm_us(cost: &TileCost) -> f64 {
    let pairs = cost.problem.row_blocks().div_ceil(2) * cost.columns;
    pairs.div_ceil(cost.clusters) as f64 * cost.best_tile_us
}

/// Whether the link has too little time to spare for a stream to talk to the kernel between copies.
fn link_is_busy(cost: &TileCost) -> bool {
    1.3 * link_us(cost) > gemm_us(cost)
}
