//! Runs one rank's steps.

use super::caller::Caller;
use super::clock::Clock;
use super::memory::{Memory, Value};
use super::{Violation, World};
use crate::problem::common;
use crate::{Action, Lane, Plan, Problem, Region, Space, Step};

pub(super) struct Rank<'a> {
    plans: Vec<&'a Plan>,
    call: usize,
    lanes: [Clock; Lane::ALL.len()],
    /// The clock at the end of each step of this call so far.
    ended: Vec<Clock>,
    /// The next step has begun, and may be waiting for a peer.
    begun: bool,
}

impl<'a> Rank<'a> {
    pub fn new(rank: usize, ranks: usize, calls: &[&'a [Plan]]) -> Self {
        Self {
            plans: calls.iter().map(|plans| &plans[rank]).collect(),
            call: 0,
            lanes: Lane::ALL.map(|lane| Clock::new(rank, ranks, lane)),
            ended: Vec::new(),
            begun: false,
        }
    }

    /// Names the next step, if there is one.
    pub fn place(&self) -> Option<String> {
        let (plan, index) = (self.plans.get(self.call)?, self.ended.len());
        let action = &plan.steps.get(index)?.action;
        Some(format!(
            "rank {}, call {}, step {index} ({action})",
            plan.problem.rank, self.call
        ))
    }

    /// Runs until it must wait. Tells whether anything happened.
    pub fn advance(&mut self, world: &mut World) -> Result<bool, Violation> {
        let mut moved = false;
        while let Some(&plan) = self.plans.get(self.call) {
            let Some(step) = plan.steps.get(self.ended.len()) else {
                self.check_form(plan)?;
                self.call += 1;
                self.ended.clear();
                continue;
            };
            moved |= !self.begun;
            let located = |rank: &Self, it: Violation| it.at(&rank.place().unwrap_or_default());
            if !self.begun {
                self.begin(&plan.problem, step, world)
                    .map_err(|it| located(self, it))?;
                self.begun = true;
            }
            if !self
                .end(&plan.problem, step, world)
                .map_err(|it| located(self, it))?
            {
                break;
            }
            self.ended.push(self.lanes[step.lane as usize].clone());
            (self.begun, moved) = (false, true);
        }
        Ok(moved)
    }

    /// Graph capture needs every step to follow the start and to precede the finish.
    fn check_form(&self, plan: &Plan) -> Result<(), Violation> {
        let is = |step: Option<&Step>, action| {
            step.is_some_and(|it| it.lane == Lane::Main && it.action == action)
        };
        let framed = is(plan.steps.first(), Action::Start) && is(plan.steps.last(), Action::Finish);
        let inside = |clock: &Clock| {
            clock.follows(self.ended[0].now())
                && self.ended[plan.steps.len() - 1].follows(clock.now())
        };
        if framed && self.ended.iter().all(inside) {
            return Ok(());
        }
        Err(Violation::Malformed(format!(
            "rank {}, call {}: a step is not between the main lane's start and finish",
            plan.problem.rank, self.call
        )))
    }

    /// Does all of a step that needs no peer.
    fn begin(
        &mut self,
        problem: &Problem,
        step: &Step,
        world: &mut World,
    ) -> Result<(), Violation> {
        let (call, rank) = (self.call, problem.rank);
        let clock = &mut self.lanes[step.lane as usize];
        for &earlier in &step.after {
            let missing = || Violation::Malformed(format!("step {earlier} comes later"));
            clock.learn(self.ended.get(earlier).ok_or_else(missing)?);
        }
        clock.tick();
        let memory = &mut world.memory;
        match &step.action {
            Action::Start if self.ended.is_empty() => Caller {
                problem,
                call,
                clock,
                memory,
            }
            .prepare(),
            Action::Finish => Caller {
                problem,
                call,
                clock,
                memory,
            }
            .conclude(),
            Action::Start | Action::SideGemm => Ok(()),
            Action::Signal {
                phase, distances, ..
            } => distances.clone().try_for_each(|distance| {
                let (peer, _) = phase.peers(rank, problem.ranks, distance);
                world.flags.raise((peer, *phase, distance), clock)
            }),
            Action::Copy { from, to } => {
                let values = memory.read(from, clock)?;
                memory.write(to, &values, clock)
            }
            Action::Batch { copies } => batch(copies, memory, clock),
            Action::Multicast { rows } => {
                let at = |rank| Region {
                    rank,
                    space: Space::Buffer,
                    rows: rows.clone(),
                };
                let values = memory.read(&at(rank), clock)?;
                (1..problem.ranks)
                    .try_for_each(|it| memory.write(&at(problem.ahead(it)), &values, clock))
            }
            Action::Exchange { distance, send, .. } => {
                let message = (clock.clone(), memory.read(send, clock)?);
                let (to, from) = (problem.ahead(*distance), problem.behind(*distance));
                world
                    .messages
                    .entry((rank, to))
                    .or_default()
                    .push_back(message);
                *world.receives.entry((from, rank)).or_default() += 1;
                Ok(())
            }
            Action::Gemm { input, output } => {
                let product = |value| match value {
                    Value::Source { call, row } => Value::Part { call, rank, row },
                    _ => Value::Junk,
                };
                let values: Vec<_> = memory
                    .read(input, clock)?
                    .into_iter()
                    .map(product)
                    .collect();
                memory.write(output, &values, clock)
            }
            Action::Sum {
                own,
                others,
                output,
            } => {
                let values = sum(problem, call, (own, others), memory, clock)?;
                memory.write(output, &values, clock)
            }
        }
    }

    /// Ends a step if the peers that it waits for have got far enough.
    fn end(
        &mut self,
        problem: &Problem,
        step: &Step,
        world: &mut World,
    ) -> Result<bool, Violation> {
        let rank = problem.rank;
        let clock = &mut self.lanes[step.lane as usize];
        match &step.action {
            Action::Signal {
                phase,
                distances,
                lowered,
            } => {
                let flags = distances.clone().map(|distance| (rank, *phase, distance));
                if !flags.clone().all(|flag| world.flags.is_raised(flag)) {
                    return Ok(false);
                }
                clock.tick();
                flags.for_each(|flag| world.flags.pass(flag, clock));
                for distance in lowered.clone() {
                    world.flags.lower((rank, *phase, distance), clock)?;
                }
            }
            Action::Exchange {
                distance, receive, ..
            } => {
                let inbox = world
                    .messages
                    .entry((problem.behind(*distance), rank))
                    .or_default();
                let posted = world
                    .receives
                    .entry((rank, problem.ahead(*distance)))
                    .or_default();
                // A send may wait for its receive, but need not, so it orders nothing.
                let (Some((sender, values)), 1..) = (inbox.front(), *posted) else {
                    return Ok(false);
                };
                clock.learn(sender);
                clock.tick();
                world.memory.write(receive, values, clock)?;
                inbox.pop_front();
                *posted -= 1;
            }
            _ => {}
        }
        Ok(true)
    }
}

/// The copies have no order among them, so none may touch what another writes.
fn batch(copies: &[(Region, Region)], memory: &mut Memory, clock: &Clock) -> Result<(), Violation> {
    for (from, to) in copies {
        let touches = |it: &&Region| {
            (it.rank, it.space) == (to.rank, to.space) && !common(&it.rows, &to.rows).is_empty()
        };
        let regions = copies.iter().flat_map(|it| [&it.0, &it.1]);
        if regions.filter(touches).count() > 1 {
            return Err(Violation::Race(format!("{to} is used twice in a batch")));
        }
        let values = memory.read(from, clock)?;
        memory.write(to, &values, clock)?;
    }
    Ok(())
}

fn sum(
    problem: &Problem,
    call: usize,
    (own, others): (&Region, &Region),
    memory: &mut Memory,
    clock: &Clock,
) -> Result<Vec<Value>, Violation> {
    let total = |value| match value {
        Value::Part { call, row, .. } => Value::Total { call, row },
        _ => Value::Junk,
    };
    let mut totals: Vec<_> = memory.read(own, clock)?.into_iter().map(total).collect();
    for rank in 0..problem.ranks {
        let shift = rank * problem.block();
        let other = Region {
            rows: others.rows.start + shift..others.rows.end + shift,
            ..*others
        };
        let parts = memory.read(if rank == problem.rank { own } else { &other }, clock)?;
        let scale = Region {
            space: Space::Scales,
            rows: rank..rank + 1,
            ..*own
        };
        let scaled =
            !problem.scaled || memory.read(&scale, clock)? == [Value::Scale { call, rank }];
        for (sum, part) in totals.iter_mut().zip(parts) {
            let from_rank = matches!(part, Value::Part { rank: it, .. } if it == rank);
            if !(scaled && from_rank && total(part) == *sum) {
                *sum = Value::Junk;
            }
        }
    }
    Ok(totals)
}
