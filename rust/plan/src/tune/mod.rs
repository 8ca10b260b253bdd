//! Chooses schedules.
//!
//! Few large GEMMs are the most efficient, and many small ones let the link start and end soonest.
//! A dynamic programme over the places where the GEMM may be cut finds the best compromise.

mod cuts;
mod gather;
mod scatter;

use std::ops::Range;

use crate::schedule::Tail;
use crate::{Grain, Hardware, Operation, Plan, Problem, Schedule, Timeline, Transport};
use cuts::Cuts;

/// What one more GEMM or tail must save to be worth its CPU time and the model's error.
const TOLL_US: f64 = 2.0;

pub(crate) fn best(problem: &Problem, hardware: &Hardware) -> Schedule {
    // The tail is part of the protocol, so every rank takes the one that suits the last rank.
    let last = Problem {
        rank: problem.ranks - 1,
        ..*problem
    };
    let fastest = |problem: &Problem, tails: Vec<Tail>| {
        let schedules = proposals(problem, hardware, &tails, TOLL_US);
        ranked(problem, hardware, schedules).swap_remove(0)
    };
    let mut tails = tails(problem);
    if tails.len() > 1 {
        let agreed = fastest(&last, tails.clone()).tail.rows;
        tails.retain(|tail| tail.rows == agreed);
    }
    fastest(problem, tails)
}

pub(crate) fn candidates(problem: &Problem, hardware: &Hardware) -> Vec<Schedule> {
    let chosen = best(problem, hardware);
    let mut found = proposals(problem, hardware, &tails(problem), TOLL_US);
    for link in [0.8, 1.0, 1.25] {
        let other = Hardware {
            link_gbps: link * hardware.link_gbps,
            ..*hardware
        };
        for toll in [0.0, 6.0, 20.0] {
            found.extend(proposals(problem, &other, &[chosen.tail], toll));
        }
    }
    let mut distinct = vec![chosen];
    for schedule in ranked(problem, hardware, found) {
        if !distinct.contains(&schedule) {
            distinct.push(schedule);
        }
    }
    distinct
}

fn ranked(problem: &Problem, hardware: &Hardware, schedules: Vec<Schedule>) -> Vec<Schedule> {
    let priced = schedules.into_iter().map(|schedule| {
        let toll = TOLL_US * (schedule.gemms.len() + schedule.tail.peers) as f64;
        let plan = Plan::new(problem, schedule, hardware);
        (Timeline::of(&plan, hardware).total_us + toll, plan.schedule)
    });
    let mut priced: Vec<_> = priced.collect();
    priced.sort_by(|a, b| a.0.total_cmp(&b.0));
    priced.into_iter().map(|(_, schedule)| schedule).collect()
}

/// The tails worth trying, with "none" first.
fn tails(problem: &Problem) -> Vec<Tail> {
    let mut tails = vec![Tail::default()];
    let even = problem.rows.is_multiple_of(problem.ranks);
    if problem.operation.sends_products() && problem.transport != Transport::Messages && even {
        let others = problem.ranks - 1;
        for rows in [problem.block() / 4, problem.block() / 8] {
            tails.extend([others.div_ceil(2), others].map(|peers| Tail { rows, peers }));
        }
        tails.retain(|tail| (tail.rows > 0 && tail.peers > 0) || *tail == Tail::default());
        tails.dedup();
    }
    tails
}

/// The slots that hold any rows, in the order in which their GEMMs run.
fn slots(problem: &Problem) -> Vec<Range<usize>> {
    let slots = (0..problem.ranks).map(|rank| problem.slot(rank));
    let mut slots: Vec<_> = slots.filter(|it| !it.is_empty()).collect();
    slots.rotate_left(problem.first_row() / problem.block());
    slots
}

/// The GEMMs where there is no choice, or else the multiple on which cuts must fall.
fn freedom(problem: &Problem) -> Result<usize, Vec<Range<usize>>> {
    if problem.operation != Operation::GatherGemm && !problem.operation.sends_products() {
        return Err(Vec::new());
    }
    match problem.grain {
        Grain::Slots => Err(slots(problem)),
        Grain::Rows(align) if problem.block().is_multiple_of(align) => Ok(align),
        Grain::Rows(_) | Grain::Whole => Err(whole(problem)),
    }
}

fn whole(problem: &Problem) -> Vec<Range<usize>> {
    std::iter::once(0..problem.rows).collect()
}

/// At least one schedule for each of `tails`.
fn proposals(problem: &Problem, hardware: &Hardware, tails: &[Tail], toll: f64) -> Vec<Schedule> {
    let cuts = freedom(problem).map(|align| Cuts::new(problem, hardware, align));
    let mut schedules = Vec::new();
    for &tail in tails {
        let groupings = match &cuts {
            Ok(cuts) if problem.operation.sends_products() => {
                vec![
                    scatter::search(cuts, tail, toll),
                    whole(problem),
                    slots(problem),
                ]
            }
            Ok(cuts) => vec![gather::search(cuts, toll), whole(problem), slots(problem)],
            Err(gemms) => vec![gemms.clone()],
        };
        schedules.extend(groupings.into_iter().map(|gemms| Schedule { gemms, tail }));
    }
    schedules
}

pub(crate) fn finest(problem: &Problem) -> Schedule {
    let halves = |align| {
        let halve = |slot: Range<usize>| {
            let middle = slot.start + slot.len() / 2 / align * align;
            [slot.start..middle, middle..slot.end]
        };
        let halves = slots(problem).into_iter().flat_map(halve);
        halves.filter(|it| !it.is_empty()).collect()
    };
    Schedule {
        gemms: freedom(problem).map_or_else(|gemms| gemms, halves),
        tail: tails(problem).get(1).copied().unwrap_or_default(),
    }
}
