//! Runs the effects of one rank's steps on one object.

use std::collections::VecDeque;

use super::caller::Caller;
use super::clock::Clock;
use super::flags::Flags;
use super::memory::Memory;
use super::messages::Messages;
use super::progress::Progress;
use super::values::{Value, evaluate};
use super::violation::Violation;
use crate::effects::{Effect, Word};
use crate::plan::{Action, Lane, Plan, Step};
use crate::problem::Problem;

/// What the ranks share.
pub(super) struct World {
    memory: Memory,
    messages: Messages,
    /// For each rank.
    progress: Vec<Progress>,
    pub flags: Flags,
}

impl World {
    pub fn new(calls: &[&[Plan]]) -> Self {
        Self {
            memory: Memory::new(calls),
            messages: Messages::default(),
            progress: (calls.iter().take(1).copied().flatten())
                .map(|_| Progress::default())
                .collect(),
            flags: Flags::default(),
        }
    }
}

/// A step that has begun.
struct Running {
    to_do: VecDeque<Effect>,
    /// What it has read since its last write.
    operands: Vec<Vec<Value>>,
}

/// The fused GEMM, while it runs beside later steps.
struct Launched {
    running: Running,
    /// The main lane's clock at its launch.
    launch: Clock,
}

pub(super) struct Rank<'a> {
    /// For each call.
    plans: Vec<&'a Plan>,
    call: usize,
    lanes: [Clock; Lane::ALL.len()],
    /// The clock at the end of each step of this call so far.
    ended: Vec<Clock>,
    /// The next step, if it is waiting for a peer.
    waiting: Option<Running>,
    launched: Option<Launched>,
    /// How many steps have begun and how many effects have happened, in all.
    progress: usize,
}

impl<'a> Rank<'a> {
    pub fn new(rank: usize, ranks: usize, calls: &[&'a [Plan]]) -> Self {
        Self {
            plans: calls.iter().map(|plans| &plans[rank]).collect(),
            call: 0,
            lanes: Lane::ALL.map(|lane| Clock::new(rank, ranks, lane)),
            ended: Vec::new(),
            waiting: None,
            launched: None,
            progress: 0,
        }
    }

    /// Names the next step, if there is one.
    pub fn place(&self) -> Option<String> {
        let (plan, id) = (self.plans.get(self.call)?, self.ended.len());
        let action = &plan.steps.get(id)?.action;
        Some(format!(
            "call {}: rank {}, step {id} ({action})",
            self.call, plan.problem.rank
        ))
    }

    pub fn has_ended(&self) -> bool {
        self.call == self.plans.len()
    }

    pub fn progress(&self) -> usize {
        self.progress
    }

    /// Runs up to a yield or the end of a call. Returns false if it must wait before that.
    pub fn run_to_yield(&mut self, world: &mut World) -> Result<bool, Violation> {
        while let Some(&plan) = self.plans.get(self.call) {
            let Some(step) = plan.steps.get(self.ended.len()) else {
                self.check_joined(plan)?;
                world.progress[plan.problem.rank].check_all_clear()?;
                self.call += 1;
                self.ended.clear();
                break;
            };
            self.run_launched(&plan.problem, world)
                .map_err(|violation| {
                    violation.at(&format!(
                        "call {}: rank {}, the fused GEMM",
                        self.call, plan.problem.rank
                    ))
                })?;
            if self.launched.is_some() && step.lane == Lane::Main {
                return Ok(false);
            }
            self.run(&plan.problem, step, world)
                .map_err(|violation| violation.at(&self.place().unwrap_or_default()))?;
            if self.waiting.is_some() {
                return Ok(false);
            }
            if step.action == Action::Yield {
                break;
            }
        }
        Ok(true)
    }

    /// Graph capture needs every step to follow the start and to precede the finish.
    fn check_joined(&self, plan: &Plan) -> Result<(), Violation> {
        let (start, finish) = (&self.ended[0], &self.ended[self.ended.len() - 1]);
        let inside = |step: &Clock| step.follows(start.now()) && finish.follows(step.now());
        if self.ended.iter().all(inside) {
            return Ok(());
        }
        Err(Violation::Malformed(format!(
            "call {}: rank {}: a step is not between the main lane's start and finish",
            self.call, plan.problem.rank
        )))
    }

    /// Takes a step to its end, or leaves it `waiting`.
    fn run(&mut self, problem: &Problem, step: &Step, world: &mut World) -> Result<(), Violation> {
        let mut running = match self.waiting.take() {
            Some(running) => running,
            None => self.begin(problem, step, world)?,
        };
        let clock = &mut self.lanes[step.lane as usize];
        if let Action::Fused { .. } = step.action {
            let launch = clock.clone();
            self.ended.push(launch.clone());
            self.launched = Some(Launched { running, launch });
            return Ok(());
        }
        while let Some(effect) = running.to_do.front() {
            let operands = &mut running.operands;
            if !apply(effect, operands, problem, self.call, clock, world)? {
                self.waiting = Some(running);
                return Ok(());
            }
            running.to_do.pop_front();
            self.progress += 1;
        }
        self.ended.push(clock.clone());
        Ok(())
    }

    /// Takes the fused GEMM as far as it gets. A tile knows only what its own wait has told it.
    fn run_launched(&mut self, problem: &Problem, world: &mut World) -> Result<(), Violation> {
        let Some(Launched { running, launch }) = &mut self.launched else {
            return Ok(());
        };
        let clock = &mut self.lanes[Lane::Main as usize];
        while let Some(effect) = running.to_do.front() {
            if let Effect::AwaitSet(Word::Arrived(_)) = effect {
                clock.forget_since(launch);
            }
            if !apply(
                effect,
                &mut running.operands,
                problem,
                self.call,
                clock,
                world,
            )? {
                return Ok(());
            }
            running.to_do.pop_front();
            self.progress += 1;
        }
        clock.forget_since(launch);
        self.launched = None;
        Ok(())
    }

    fn begin(
        &mut self,
        problem: &Problem,
        step: &Step,
        world: &mut World,
    ) -> Result<Running, Violation> {
        self.progress += 1;
        let clock = &mut self.lanes[step.lane as usize];
        for &earlier in &step.after {
            clock.learn(&self.ended[earlier]);
        }
        clock.tick();
        let mut caller = Caller {
            problem,
            call: self.call,
            clock,
            memory: &mut world.memory,
        };
        if self.ended.is_empty() {
            caller.prepare()?;
        } else if step.action == Action::Finish {
            caller.conclude()?;
        }
        Ok(Running {
            to_do: step.action.effects(problem).into(),
            operands: Vec::new(),
        })
    }
}

/// Makes an effect happen, unless it must wait for a peer. Tells whether it did.
fn apply(
    effect: &Effect,
    operands: &mut Vec<Vec<Value>>,
    problem: &Problem,
    call: usize,
    clock: &mut Clock,
    world: &mut World,
) -> Result<bool, Violation> {
    world.memory.row_bytes = problem.row_bytes;
    match effect {
        Effect::Read(region) => operands.push(world.memory.read(region, clock)?),
        Effect::Write(region, formula) => {
            let values = evaluate(*formula, &std::mem::take(operands), problem, call);
            world.memory.write(region, &values, clock)?;
        }
        Effect::Raise(flag) => world.flags.raise(*flag, clock)?,
        Effect::Await(flag) => return Ok(world.flags.pass(*flag, clock)),
        Effect::Lower(flag) => world.flags.lower(*flag, clock)?,
        Effect::Set(word) => world.progress[problem.rank].set(*word, clock)?,
        Effect::AwaitSet(word) => return world.progress[problem.rank].pass(*word, clock),
        Effect::Clear(word) => world.progress[problem.rank].clear(*word, clock)?,
        Effect::Post(route) => {
            let values = operands.pop().unwrap_or_default();
            world.messages.post(problem.rank, *route, values, clock);
        }
        Effect::Complete(route) => match world.messages.complete(problem.rank, *route, clock) {
            Some(values) => operands.push(values),
            None => return Ok(false),
        },
    }
    // A peer that learns of this effect learns nothing of the step's later ones.
    clock.tick();
    Ok(true)
}
