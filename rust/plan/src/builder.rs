//! Collects a planner's steps, and puts them in the order in which they are queued.

use crate::cost::{Hardware, Timeline};
use crate::plan::{Action, Lane, Phase, Plan, RowCopy, Step, StepId};
use crate::problem::Problem;
use crate::schedule::Schedule;
use crate::spaces::Region;

/// The main lane's first step.
pub(crate) const START: StepId = 0;

/// For each lane, one more than the latest of its steps that a step follows; 0 for none.
type Predecessors = [usize; Lane::ALL.len()];

/// A plan in the making. [`handshake`](crate::handshake) has the methods that add signals.
pub(crate) struct Builder<'a> {
    pub problem: &'a Problem,
    pub hardware: &'a Hardware,
    /// Phases that end while a GEMM is still running. Nothing waits for them, so each takes one
    /// step whatever the planner asks for.
    pub hidden: &'a [Phase],
    /// By distance, the step after which that peer's buffer may be touched.
    pub gates: Vec<StepId>,
    /// By distance, the latest step that concerns that peer, which a signal to it must follow.
    pub latest: Vec<StepId>,
    steps: Vec<Step>,
    predecessors: Vec<Predecessors>,
}

impl<'a> Builder<'a> {
    pub fn new(problem: &'a Problem, hardware: &'a Hardware, hidden: &'a [Phase]) -> Self {
        let usual_steps = 16 + 3 * problem.ranks;
        let mut builder = Self {
            problem,
            hardware,
            hidden,
            gates: vec![START; problem.ranks],
            latest: vec![START; problem.ranks],
            steps: Vec::with_capacity(usual_steps),
            predecessors: Vec::with_capacity(usual_steps),
        };
        builder.push(Lane::Main, &[], Action::Start);
        builder
    }

    /// Adds a step that waits for those of `after` that it would not follow anyway.
    pub fn push(&mut self, lane: Lane, after: &[StepId], action: Action) -> StepId {
        let mut known = (self.last(lane)).map_or([0; _], |previous| self.predecessors[previous]);
        // The latest first, as waiting for it may cover the earlier ones.
        let mut after = after.to_vec();
        after.sort_unstable_by(|a, b| b.cmp(a));
        after.retain(|&step| {
            let needed = known[self.steps[step].lane as usize] <= step;
            known = std::array::from_fn(|lane| known[lane].max(self.predecessors[step][lane]));
            needed
        });
        let id = self.steps.len();
        known[lane as usize] = id + 1;
        self.predecessors.push(known);
        self.steps.push(Step {
            lane,
            after,
            action,
        });
        id
    }

    /// Whether `step` comes after `earlier`, directly or not.
    pub fn follows(&self, step: StepId, earlier: StepId) -> bool {
        self.predecessors[step][self.steps[earlier].lane as usize] > earlier
    }

    /// The step after which all peers' buffers may be touched.
    pub fn all_open(&self) -> StepId {
        self.gates[self.problem.ranks - 1]
    }

    /// The latest step that concerns the farthest peer, which is served last.
    pub fn last_transfer(&self) -> StepId {
        self.latest[self.problem.ranks - 1]
    }

    /// Adds one copy, or a batch, on the copy lane. It also waits for the gate of each peer that it touches.
    pub fn copy(&mut self, after: &[StepId], copies: Vec<RowCopy>) -> StepId {
        let (peers, mut after) = (self.problem.peers(), after.to_vec());
        let ranks = copies
            .iter()
            .flat_map(|copy| [copy.from.rank, copy.to.rank]);
        for peer in ranks.filter(|&rank| rank != peers.rank) {
            after.push(self.gates[peers.distance_to(peer)]);
            self.latest[peers.distance_to(peer)] = self.steps.len();
        }
        self.push(Lane::Copy, &after, Action::Copy { copies })
    }

    /// Adds an [`Action::Exchange`] on the copy lane, once the buffer is open.
    pub fn exchange(
        &mut self,
        after: &[StepId],
        distance: usize,
        [send, receive]: [Region; 2],
    ) -> StepId {
        let action = Action::Exchange {
            distance,
            send,
            receive,
        };
        self.latest[distance] =
            self.push(Lane::Copy, &[after, &[self.all_open()]].concat(), action);
        self.latest[distance]
    }

    /// Joins the lanes, and sorts the steps by when they are expected to start: with one hardware
    /// queue, a step that waits can hold up all that are queued behind it.
    pub fn finish(mut self, schedule: Schedule) -> Plan {
        if self.last(Lane::Copy).is_none() {
            self.push(Lane::Copy, &[START], Action::Start);
        }
        let ends = Lane::ALL.iter().filter_map(|&lane| self.last(lane));
        self.push(Lane::Main, &Vec::from_iter(ends), Action::Finish);

        let plan = Plan {
            problem: *self.problem,
            schedule,
            steps: self.steps,
        };
        let spans = Timeline::of(&plan, self.hardware).spans;
        // A step that only lowers flags goes behind the work that has waited for them.
        let turn = |step: StepId| match plan.steps[step].action.only_lowers_flags() {
            true => spans[step].end,
            false => spans[step].start,
        };
        // Where times are huge a hop can be lost to rounding, and no step may pass one that it follows.
        let (mut turns, mut lane_turns) = (Vec::<f64>::new(), [0.0; Lane::ALL.len()]);
        for (id, step) in plan.steps.iter().enumerate() {
            let follows = step.after.iter().map(|&earlier| turns[earlier].next_up());
            let own = &mut lane_turns[step.lane as usize];
            *own = follows.fold(turn(id).max(*own), f64::max);
            turns.push(*own);
        }
        // Of steps that start together, kernels go first: a launch holds up nothing behind it.
        let mut order: Vec<StepId> = (0..spans.len()).collect();
        order.sort_by_key(|&step| !matches!(plan.steps[step].lane, Lane::Main | Lane::Sum));
        order.sort_by(|&a, &b| turns[a].total_cmp(&turns[b]));
        plan.reordered(&order)
    }

    /// The latest step on a lane.
    pub fn last(&self, lane: Lane) -> Option<StepId> {
        self.steps.iter().rposition(|step| step.lane == lane)
    }
}
