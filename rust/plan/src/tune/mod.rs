//! Chooses the schedule of a call.
//!
//! Few large GEMMs are the most efficient, and many small ones let the link start and end soonest.
//! [`Plan::best`] finds the compromise in four steps:
//!
//! 1. `tail` settles the one choice that all ranks must share: the tail of a reduce-scatter.
//! 2. `fused` proposes schedules for the fused GEMM, if that applies.
//! 3. `gather` or `scatter` proposes library GEMMs, by a dynamic programme over the `cuts`.
//! 4. `price` builds the proposals' plans, and takes the one with the lowest *price*: its predicted
//!    time, plus a penalty for each launch.

mod break_even;
mod cuts;
mod fused;
mod gather;
mod price;
mod scatter;
mod tail;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::cost::Hardware;
use crate::plan::Plan;
use crate::problem::{Grain, Problem};
use crate::schedule::{Schedule, Tail};
use cuts::Cuts;
use price::{cheapest, price_of, price_us};
use tail::{agreed_tails, every_tail};

/// What one more GEMM, or one more copy of a tail, must save to be worth its CPU time and the model's error.
const LAUNCH_PENALTY_US: f64 = 2.0;

impl Plan {
    /// The plan that the cost model expects to be fastest.
    pub fn best(problem: &Problem, hardware: &Hardware) -> Self {
        let tails = agreed_tails(problem, hardware);
        let proposed = fused::proposals(problem, hardware, &tails);
        let fused = (proposed.into_iter().next()).map(|it| Self::new(problem, it, hardware));
        let to_beat = match fused {
            Some(plan) if fused::is_forced(problem) => return plan,
            Some(ref plan) => price_of(plan, hardware) - fused::spared_us(problem, hardware),
            None => f64::INFINITY,
        };
        best_of_library(problem, hardware, &tails, to_beat)
            .filter(|library| fused.is_none() || price_of(library, hardware) < to_beat)
            .or(fused)
            .expect("there is a schedule")
    }
}

/// The best plan with library GEMMs, or `None` if its price is not below `to_beat`. That bound cuts
/// the search short.
fn best_of_library(
    problem: &Problem,
    hardware: &Hardware,
    tails: &[Tail],
    to_beat: f64,
) -> Option<Plan> {
    let hardware = &mut { *hardware };
    // In a graph each copy of a batch is queued by itself.
    if problem.is_captured {
        hardware.overheads.batched_us = hardware.overheads.copy_us;
    }
    let schedules = proposals(problem, hardware, tails, LAUNCH_PENALTY_US, to_beat);
    cheapest(problem, hardware, schedules, to_beat)
}

impl Schedule {
    /// The schedule that the cost model expects to be fastest.
    pub fn best(problem: &Problem, hardware: &Hardware) -> Self {
        Plan::best(problem, hardware).schedule
    }

    /// A schedule that cuts each slot in two and has a tail, where the problem allows. It takes a
    /// small test through every kind of step that a large problem needs.
    pub fn finest(problem: &Problem, hardware: &Hardware) -> Self {
        let tail = every_tail(problem).get(1).copied().unwrap_or_default();
        if let Some(fused) = fused::finest(problem, hardware, tail) {
            return fused;
        }
        let gemms = match cutting(problem) {
            Cutting::Fixed(gemms) => gemms,
            Cutting::AtMultiplesOf(align) => {
                let halve = |slot: Range<usize>| {
                    let middle = slot.start + slot.len() / 2 / align * align;
                    [slot.start..middle, middle..slot.end]
                };
                let halves = by_slot(problem).into_iter().flat_map(halve);
                halves.filter(|half| !half.is_empty()).collect()
            }
        };
        Self::of_library(gemms, tail)
    }

    /// Schedules worth timing, the best first. For benchmarks: unlike [`best`](Self::best), ranks
    /// that take the same entry of their lists need not agree on the protocol.
    pub fn candidates(problem: &Problem, hardware: &Hardware) -> Vec<Self> {
        let chosen = Self::best(problem, hardware);
        // Other schedules come from other tails, and from misleading the search about the link and the penalty.
        let search = |hardware: &Hardware, tails: &[Tail], penalty| match cutting(problem) {
            Cutting::AtMultiplesOf(_) => {
                proposals(problem, hardware, tails, penalty, f64::INFINITY)
            }
            Cutting::Fixed(_) => Vec::new(),
        };
        let mut found = search(hardware, &every_tail(problem), LAUNCH_PENALTY_US);
        for link in [0.8, 1.0, 1.25] {
            let mut other = *hardware;
            other.link_gbps *= link;
            for penalty in [0.0, 6.0, 20.0] {
                found.extend(search(&other, &[chosen.tail], penalty));
            }
        }
        // Library and fused schedules take turns, so that a short search tries both kinds.
        let fused = fused::proposals(problem, hardware, &agreed_tails(problem, hardware));
        found.retain(|_| fused.is_empty() || !fused::is_forced(problem));
        // Prices are positive, so their bits sort as they do.
        found.sort_by_cached_key(|schedule| price_us(problem, hardware, schedule).to_bits());
        let mut library = found.into_iter();
        let mut both = Vec::new();
        for schedule in fused {
            both.extend(library.next().into_iter().chain([schedule]));
        }
        let mut distinct = vec![chosen];
        for schedule in both.into_iter().chain(library) {
            if !distinct.contains(&schedule) {
                distinct.push(schedule);
            }
        }
        distinct
    }
}

/// How a problem lets its GEMM be cut.
enum Cutting {
    /// In one way only, into GEMMs of these rows.
    Fixed(Vec<Range<usize>>),
    /// Cuts may fall on any multiple of this many rows.
    AtMultiplesOf(usize),
}

fn cutting(problem: &Problem) -> Cutting {
    if problem.operation.is_bulk() {
        return Cutting::Fixed(Vec::new());
    }
    let block = problem.slots().block();
    match problem.grain {
        Grain::Slots => Cutting::Fixed(by_slot(problem)),
        Grain::Rows(align) if block.is_multiple_of(align) => Cutting::AtMultiplesOf(align),
        Grain::Rows(_) | Grain::Whole => Cutting::Fixed(whole(problem)),
    }
}

/// A GEMM for each slot that holds any rows.
fn by_slot(problem: &Problem) -> Vec<Range<usize>> {
    let slots = problem.slots();
    let mut gemms: Vec<_> = slots.all().filter(|slot| !slot.is_empty()).collect();
    gemms.rotate_left(slots.owner(problem.first_row()));
    gemms
}

/// One GEMM for all rows.
fn whole(problem: &Problem) -> Vec<Range<usize>> {
    std::iter::once(0..problem.rows).collect()
}

/// The search's best schedule for each of `tails`, and then two plain ones: the whole GEMM, and a GEMM
/// for each slot. The search may find none below `to_beat`. Fixed cuts leave only the tails to choose.
fn proposals(
    problem: &Problem,
    hardware: &Hardware,
    tails: &[Tail],
    penalty: f64,
    to_beat: f64,
) -> Vec<Schedule> {
    let cuts = &match cutting(problem) {
        Cutting::AtMultiplesOf(align) => Cuts::new(problem, hardware, align),
        Cutting::Fixed(gemms) => {
            let with_tail = |&tail| Schedule::of_library(gemms.clone(), tail);
            return tails.iter().map(with_tail).collect();
        }
    };
    // The number of peers whose tail is held back hardly moves the cuts, so such tails share a search.
    let are_alike = |a: &Tail, b: &Tail| a.rows == b.rows && a.peers.min(b.peers) > 0;
    let mut searched = Vec::new();
    for alike in tails.chunk_by(are_alike) {
        let found = match problem.operation.sends_products() {
            true => scatter::search(cuts, alike[0], penalty, to_beat),
            false => Some(gather::search(cuts, penalty)),
        };
        let with_tail = |&tail| Some(Schedule::of_library(found.clone()?, tail));
        searched.extend(alike.iter().filter_map(with_tail));
    }
    let plain =
        |&tail| [whole(problem), by_slot(problem)].map(|gemms| Schedule::of_library(gemms, tail));
    searched.extend(tails.iter().flat_map(plain));
    searched
}
