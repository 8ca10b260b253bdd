//! Runs the effects of one rank's steps on one object.

use std::collections::VecDeque;

use super::caller;
use super::clock::Clock;
use super::flags::Flags;
use super::memory::Memory;
use super::messages::Messages;
use super::values::{Value, evaluate};
use super::violation::{Violation, require};
use crate::effects::{Effect, Flag, FlagKind};
use crate::plan::{Action, Lane, Plan, Step};
use crate::problem::Problem;

/// What the ranks share.
pub(super) struct World {
    memory: Memory,
    messages: Messages,
    pub flags: Flags,
    /// How many steps have begun and how many effects have happened, in all.
    pub progress: usize,
}

impl World {
    pub fn new(calls: &[&[Plan]]) -> Self {
        Self {
            memory: Memory::new(calls),
            messages: Messages::default(),
            flags: Flags::default(),
            progress: 0,
        }
    }
}

/// A step that has begun.
struct Running {
    to_do: VecDeque<Effect>,
    /// What it has read since its last write.
    operands: Vec<Vec<Value>>,
    /// For the fused GEMM, the main lane's clock at its launch.
    launch: Option<Clock>,
}

impl Running {
    /// Makes its effects happen until one must wait. Tells whether it has ended.
    fn advance(
        &mut self,
        problem: &Problem,
        clock: &mut Clock,
        world: &mut World,
    ) -> Result<bool, Violation> {
        world.memory.row_bytes = problem.row_bytes;
        while let Some(effect) = self.to_do.front() {
            match *effect {
                Effect::Read(ref region) => self.operands.push(world.memory.read(region, clock)?),
                Effect::Write(ref region, formula) => {
                    let values = evaluate(formula, &std::mem::take(&mut self.operands), problem);
                    world.memory.write(region, &values, clock)?;
                }
                Effect::Raise(flag) => world.flags.raise(flag, clock)?,
                Effect::Await(flag) => {
                    self.forget_waits(clock);
                    if !world.flags.pass(flag, clock)? {
                        return Ok(false);
                    }
                }
                Effect::Lower(flag) => world.flags.lower(flag, clock)?,
                Effect::Post(distance) => {
                    let values = self.operands.pop().unwrap_or_default();
                    (world.messages).post(problem.peers(), distance, values, clock);
                }
                Effect::Complete(distance) => {
                    match world.messages.complete(problem.peers(), distance, clock) {
                        Some(values) => self.operands.push(values),
                        None => return Ok(false),
                    }
                }
            }
            // A peer that learns of this effect learns nothing of the step's later ones.
            clock.tick();
            self.to_do.pop_front();
            world.progress += 1;
        }
        self.forget_waits(clock);
        Ok(true)
    }

    /// A tile of the fused GEMM knows only what its own wait has told it.
    fn forget_waits(&self, clock: &mut Clock) {
        if let Some(launch) = &self.launch {
            clock.forget_since(launch);
        }
    }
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
    /// The fused GEMM, while it runs beside later steps.
    launched: Option<Running>,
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
        }
    }

    /// Names the next step, if there is one.
    pub fn place(&self) -> Option<String> {
        let (plan, id) = (self.plans.get(self.call)?, self.ended.len());
        let (call, rank, action) = (self.call, plan.problem.rank, &plan.steps.get(id)?.action);
        Some(format!("call {call}: rank {rank}, step {id} ({action})"))
    }

    pub fn has_ended(&self) -> bool {
        self.call == self.plans.len()
    }

    /// Runs up to a yield or the end of a call. Returns false if it must wait before that.
    pub fn run_to_yield(&mut self, world: &mut World) -> Result<bool, Violation> {
        while let Some(Plan { problem, steps, .. }) = self.plans.get(self.call).copied() {
            let (call, rank) = (self.call, problem.rank);
            let Some(step) = steps.get(self.ended.len()) else {
                let ended = self.end_call(rank, world);
                ended.map_err(|it| it.at(&format!("call {call}: rank {rank}")))?;
                break;
            };
            if let Some(mut kernel) = self.launched.take() {
                let has_ended =
                    kernel.advance(problem, &mut self.lanes[Lane::Main as usize], world);
                let place = || format!("call {call}: rank {rank}, the fused GEMM");
                self.launched = (!has_ended.map_err(|it| it.at(&place()))?).then_some(kernel);
            }
            if self.launched.is_some() && step.lane == Lane::Main {
                return Ok(false);
            }
            self.run(problem, step, world)
                .map_err(|violation| violation.at(&self.place().unwrap_or_default()))?;
            if self.waiting.is_some() || step.action == Action::Yield {
                break;
            }
        }
        Ok(self.waiting.is_none())
    }

    fn end_call(&mut self, rank: usize, world: &World) -> Result<(), Violation> {
        // Graph capture needs every step to follow the start and to precede the finish.
        let (start, finish) = (&self.ended[0], &self.ended[self.ended.len() - 1]);
        let inside = |step: &Clock| step.follows(start.now()) && finish.follows(step.now());
        require!(
            self.ended.iter().all(inside),
            Malformed,
            "a step is not between the main lane's start and finish"
        );
        self.call += 1;
        self.ended.clear();
        // Peers may have signalled for the next call already.
        let is_own = |flag: &Flag| flag.owner == rank && !matches!(flag.kind, FlagKind::Signal(_));
        world.flags.check_lowered(is_own)
    }

    /// Takes a step to its end, or leaves it `waiting`.
    fn run(&mut self, problem: &Problem, step: &Step, world: &mut World) -> Result<(), Violation> {
        let clock = &mut self.lanes[step.lane as usize];
        if self.waiting.is_none() {
            world.progress += 1;
            (step.after.iter()).for_each(|&earlier| clock.learn(&self.ended[earlier]));
            clock.call = self.call;
            clock.tick();
            if self.ended.is_empty() {
                caller::prepare(problem, &mut world.memory, clock)?;
            } else if step.action == Action::Finish {
                caller::conclude(problem, &mut world.memory, clock)?;
            }
        }
        let mut running = self.waiting.take().unwrap_or_else(|| Running {
            to_do: step.action.effects(problem).into(),
            operands: Vec::new(),
            launch: matches!(step.action, Action::Fused { .. }).then(|| clock.clone()),
        });
        if running.launch.is_some() {
            self.launched = Some(running);
        } else if !running.advance(problem, clock, world)? {
            self.waiting = Some(running);
            return Ok(());
        }
        self.ended.push(clock.clone());
        Ok(())
    }
}
