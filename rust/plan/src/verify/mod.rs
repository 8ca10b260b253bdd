//! Checks all ranks' plans together.
//!
//! Each plan's bounds are checked first. Then each rank runs the effects of its steps strictly in
//! order, as with one hardware queue. If that ends, no freer order can deadlock. Each flag has one
//! sender, so which raise a wait sees is fixed, and with it what happens before what. Vector clocks
//! then find every race of any order, and without races the data of this one run is the data of all.
//!
//! Objects share no memory and no flags, so interleaving their calls can add deadlocks, but no races.
//!
//! The fused GEMM is the one step that does not hold up those behind it on other lanes. It is checked
//! as if it never gave up a wait, but no later step learns anything from its waits.

mod bounds;
mod caller;
mod clock;
mod flags;
mod fused_bounds;
mod memory;
mod messages;
mod queue;
mod rank;
mod values;
mod violation;

use crate::cost::Hardware;
use crate::plan::Plan;
use crate::problem::{Grain, Problem};
use crate::schedule::Schedule;
pub use bounds::check_bounds;
use queue::Queue;
use rank::World;
pub use violation::Violation;
use violation::require;

/// Checks consecutive calls on one object, each given as all ranks' plans in rank order.
///
/// Between calls each rank's caller reads the results and overwrites all of its memory. Three calls
/// show whatever one call can do to another.
pub fn verify(calls: &[&[Plan]]) -> Result<(), Violation> {
    let ranks = calls.first().map_or(0, |plans| plans.len());
    verify_interleaved(&[calls], &vec![Vec::new(); ranks])
}

/// Checks calls on several objects, which each rank queues on one hardware queue.
///
/// Each object has its consecutive calls, as for [`verify()`]. `orders` has a list of objects for each
/// rank. For each entry the rank queues that object's next steps, up to a yield or the end of a call.
/// So `[0, 1, 0]` begins a call on object 0, makes a call on object 1, and finishes the first. What
/// the list leaves is queued afterwards, object by object.
pub fn verify_interleaved(objects: &[&[&[Plan]]], orders: &[Vec<usize>]) -> Result<(), Violation> {
    let size = orders.len();
    for (call, plans) in objects.iter().flat_map(|calls| calls.iter().enumerate()) {
        let in_call = |violation: Violation| violation.at(&format!("call {call}"));
        check_group(plans, size).map_err(in_call)?;
        plans.iter().try_for_each(check_bounds).map_err(in_call)?;
    }
    let are_there = orders.iter().flatten().all(|&it| it < objects.len());
    require!(
        are_there,
        Malformed,
        "an order names an object that is not there"
    );
    let mut worlds = Vec::from_iter(objects.iter().map(|calls| World::new(calls)));
    let mut queues = Vec::from_iter((0..size).map(|rank| Queue::new(rank, objects, orders)));
    let progress = |worlds: &[World]| worlds.iter().map(|world| world.progress).sum::<usize>();
    let mut before = None;
    while before.replace(progress(&worlds)) != Some(progress(&worlds)) {
        (queues.iter_mut()).try_for_each(|queue| queue.advance(&mut worlds))?;
    }
    match queues.iter().find_map(Queue::place) {
        Some(place) => Err(Violation::Deadlock(format!("{place} never ends"))),
        None => (worlds.iter()).try_for_each(|world| world.flags.check_lowered(|_| true)),
    }
}

/// Checks one rank's plan, over three calls, among stand-ins for its peers.
///
/// A rank cannot know its peers' plans, as their GEMMs may have other sizes and so other cuts. The
/// stand-ins keep to what all ranks agree on, and do not cut their GEMMs, which needs no search.
pub fn verify_alone(plan: &Plan, hardware: &Hardware) -> Result<(), Violation> {
    let of_rank = |rank| {
        if rank == plan.problem.rank {
            return plan.clone();
        }
        let problem = Problem {
            rank,
            grain: Grain::Whole,
            fusable: None,
            ..plan.problem
        };
        let schedule = Schedule {
            tail: plan.schedule.tail,
            ..Schedule::finest(&problem, hardware)
        };
        Plan::new(&problem, schedule, hardware)
    };
    let plans: Vec<_> = (0..plan.problem.ranks).map(of_rank).collect();
    verify(&[&plans, &plans, &plans])
}

/// A rank takes its peers' shared spaces to be as large as its own, so they must agree on the sizes.
fn check_group(plans: &[Plan], size: usize) -> Result<(), Violation> {
    let places = plans.iter().map(|it| (it.problem.rank, it.problem.ranks));
    require!(
        places.eq((0..size).map(|rank| (rank, size))),
        Malformed,
        "it needs a plan for each of {size} ranks, in rank order"
    );
    let terms = |it: &Problem| (it.operation, it.transport, it.rows, it.row_bytes, it.scales);
    for (rank, plan) in plans.iter().enumerate() {
        require!(
            terms(&plan.problem) == terms(&plans[0].problem),
            Malformed,
            "ranks 0 and {rank} differ in the operation or in what travels"
        );
    }
    Ok(())
}
