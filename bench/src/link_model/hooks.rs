//! Gives each object modelled peers in place of set-up, and lets the benchmark try other schedules.

use std::ffi::CString;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use te_overlap::bench_hooks::BenchHooks;
use te_overlap::{Device, Result, Settings};
use te_overlap_plan::{Hardware, Plan, Schedule, Timeline};
use te_overlap_userbuffers::{Group, Window};

use super::device::{LinkedDevice, PEERS, Sink, pacer};

/// More than a whole layer has.
const MAX_PROBLEMS: usize = 16;

pub static LINK_MODEL: LinkModel = LinkModel(Mutex::new(State {
    forced: 0,
    planned: Vec::new(),
    schedule_text: None,
    sink: None,
    latest_buffer: 0..0,
}));

pub struct LinkModel(Mutex<State>);

pub struct State {
    /// The index of the candidate that calls take.
    pub forced: usize,
    /// The plans for recent calls' problems, with the latest call's last.
    planned: Vec<Candidates>,
    /// Keeps alive the string that the worker was last given.
    pub schedule_text: Option<CString>,
    sink: Option<Arc<Sink>>,
    /// That of the latest call through the C entry, for a worker that has no other way to fill it.
    pub latest_buffer: Range<usize>,
}

/// The plans for one problem. The first is the planner's choice.
pub struct Candidates {
    pub plans: Vec<Arc<Plan>>,
    hardware: Hardware,
    /// The index of the plan that the latest call took.
    taken: usize,
}

impl Candidates {
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plans[self.taken]
    }

    pub fn predicted_us(&self) -> f64 {
        Timeline::of(self.plan(), &self.hardware).total_us
    }
}

impl State {
    pub fn latest(&self) -> Option<&Candidates> {
        self.planned.last()
    }
}

impl LinkModel {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: its plans are the planners' own for the problem, and its windows have the size given.
unsafe impl BenchHooks for LinkModel {
    fn surround(
        &self,
        device: Arc<dyn Device>,
        settings: &mut Settings,
    ) -> Result<Arc<dyn Device>> {
        let mut state = self.state();
        settings.link_gbps = Some(pacer().pace.link_gbps);
        let sink = state
            .sink
            .take()
            .map_or_else(|| Sink::new(&*device).map(Arc::new), Ok)?;
        state.sink = Some(sink.clone());
        Ok(Arc::new(LinkedDevice { device, sink }))
    }

    fn window(&self, group: &Arc<Group>, bytes: usize) -> Result<Window> {
        // SAFETY: `surround` has given the group a device that intercepts these addresses.
        unsafe { Window::mirrored(group, bytes, PEERS) }
    }

    fn note_buffer(&self, addresses: Range<usize>) {
        self.state().latest_buffer = addresses;
    }

    fn plan(&self, planned: Arc<Plan>, hardware: &Hardware) -> Arc<Plan> {
        let problem = &planned.problem;
        let state = &mut *self.state();
        let mut planned = state.planned.iter();
        let known =
            planned.position(|it| (&it.plan().problem, &it.hardware) == (problem, hardware));
        let known = known.map(|index| state.planned.remove(index));
        let mut candidates = known.unwrap_or_else(|| {
            let schedules = Schedule::candidates(problem, hardware).into_iter();
            let plans = schedules
                .map(|schedule| Arc::new(Plan::new(problem, schedule, hardware)))
                .collect();
            Candidates {
                plans,
                hardware: *hardware,
                taken: 0,
            }
        });
        candidates.taken = state.forced.min(candidates.plans.len() - 1);
        let plan = candidates.plan().clone();
        if state.planned.len() == MAX_PROBLEMS {
            state.planned.remove(0);
        }
        state.planned.push(candidates);
        pacer().follow(&plan);
        plan
    }
}
