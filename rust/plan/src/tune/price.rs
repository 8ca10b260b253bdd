//! A schedule's price, which is its predicted time plus penalties, and the choice among several.

use std::ops::Range;

use super::LAUNCH_PENALTY_US;
use crate::cost::{Hardware, Timeline};
use crate::plan::Plan;
use crate::problem::{Operation, Problem, Transport};
use crate::schedule::Schedule;
use crate::slots::common;

/// In a graph, the sum of the heads starts about this much later if the last GEMM still has rows to send.
const LATE_HEADS_US: f64 = 25.0;
/// The fused GEMM's two launches and its flag operations count as three launches.
const FUSED_LAUNCH_PENALTY_US: f64 = 3.0 * LAUNCH_PENALTY_US;
/// The fused GEMM holds its SMs while it waits, and is charged this fraction of that time. So it is never
/// chosen where a wait would last long enough to give up.
const HOLDING_SHARE: f64 = 0.02;

fn penalties_us(problem: &Problem, schedule: &Schedule) -> f64 {
    let is_sent = |rows: &Range<usize>| common(rows, &problem.own_slot()) != *rows;
    let has_late_heads = problem.is_captured
        && schedule.tail.peers > 0
        && schedule.gemms.last().is_some_and(is_sent);
    LAUNCH_PENALTY_US * (schedule.gemms.len() + schedule.tail.peers) as f64
        + if has_late_heads { LATE_HEADS_US } else { 0.0 }
}

/// A plan's predicted time and its penalties.
pub(super) fn price_of(plan: &Plan, hardware: &Hardware) -> f64 {
    let timeline = Timeline::of(plan, hardware);
    let penalties_us = match plan.schedule.fused {
        Some(_) => {
            FUSED_LAUNCH_PENALTY_US
                + HOLDING_SHARE * (timeline.total_us - timeline.gemm_us).max(0.0)
        }
        None => penalties_us(&plan.problem, &plan.schedule),
    };
    timeline.total_us + penalties_us
}

pub(super) fn price_us(problem: &Problem, hardware: &Hardware, schedule: &Schedule) -> f64 {
    price_of(&Plan::new(problem, schedule.clone(), hardware), hardware)
}

/// A lower bound on the price of a schedule of library GEMMs. It is much quicker to work out than the plan.
pub(super) fn lower_bound_us(problem: &Problem, hardware: &Hardware, schedule: &Schedule) -> f64 {
    let (own, overheads) = (problem.own_slot(), &hardware.overheads);
    let link_us = |rows: &Range<usize>| {
        hardware.link_us((rows.len() - common(rows, &own).len()) * problem.row_bytes)
    };
    let is_fetched = problem.operation == Operation::GatherGemm
        && problem.transport == Transport::Copies
        && hardware.ring_gbps.is_none();
    let (mut sms_idle, mut link_idle) = (0.0_f64, 0.0_f64);
    for rows in &schedule.gemms {
        if is_fetched && link_us(rows) > 0.0 {
            link_idle += overheads.copy_us + link_us(rows);
            sms_idle = sms_idle.max(link_idle);
        }
        sms_idle += hardware.gemm_us(rows.len(), problem.m, problem.k, problem.operand_bytes);
        if problem.operation.sends_products() && link_us(rows) > 0.0 {
            link_idle = link_idle.max(sms_idle) + overheads.copy_us + link_us(rows);
        }
    }
    link_idle += least_signalling_us(problem, hardware);
    let sum_us = |rows| hardware.sum_us(rows * problem.row_bytes, problem.ranks);
    let end_us = match (problem.operation.sends_products(), schedule.tail.peers) {
        (false, _) => sms_idle,
        (true, 0) => link_idle.max(sms_idle) + sum_us(own.len()),
        (true, _) => (link_idle + sum_us(schedule.tail.rows)).max(sms_idle + sum_us(own.len())),
    };
    end_us + least_gather_us(problem, hardware) + penalties_us(problem, schedule)
}

/// The least delay that the handshake puts between the last copy of a sum and the sum itself.
fn least_signalling_us(problem: &Problem, hardware: &Hardware) -> f64 {
    match problem.transport != Transport::Messages && problem.ranks > 1 {
        true => hardware.overheads.signal_between_lanes_us(1),
        false => 0.0,
    }
}

/// The least time that an all-reduce takes after its sum: it opens, fetches each peer's slot and closes.
pub(super) fn least_gather_us(problem: &Problem, hardware: &Hardware) -> f64 {
    match (problem.operation, hardware.ring_gbps) {
        (Operation::GemmAllReduce, None) => {
            let slots = problem.slots().all().filter(|slot| !slot.is_empty());
            hardware.link_us((problem.rows - problem.own_slot().len()) * problem.row_bytes)
                + slots.skip(1).count() as f64 * hardware.overheads.copy_us
                + 2.0 * least_signalling_us(problem, hardware)
        }
        _ => 0.0,
    }
}

/// The plan with the lowest price, if that is below `to_beat`. It builds only the plans whose lower
/// bound is below the best price so far.
pub(super) fn cheapest(
    problem: &Problem,
    hardware: &Hardware,
    schedules: Vec<Schedule>,
    mut to_beat: f64,
) -> Option<Plan> {
    let mut best = None;
    for (index, schedule) in schedules.iter().enumerate() {
        let is_new = !schedules[..index].contains(schedule);
        if is_new && lower_bound_us(problem, hardware, schedule) < to_beat {
            let plan = Plan::new(problem, schedule.clone(), hardware);
            let price = price_of(&plan, hardware);
            if price < to_beat {
                (best, to_beat) = (Some(plan), price);
            }
        }
    }
    best
}
