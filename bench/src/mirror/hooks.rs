//! Gives each object modelled peers in place of set-up, and lets the benchmark try other schedules.

use std::ffi::CString;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use te_overlap::bench_hooks::BenchHooks;
use te_overlap::{Device, Result, Settings};
use te_overlap_plan::{Hardware, Plan, Schedule};
use te_overlap_userbuffers::{Group, Window};

use super::device::{LinkedDevice, PEERS};
use super::link::pacer;

pub static MIRROR: Mirror = Mirror(Mutex::new(State {
    forced: 0,
    candidates: Vec::new(),
    latest_plan: None,
    latest_buffer: 0..0,
    description: None,
}));

pub struct Mirror(Mutex<State>);

pub struct State {
    /// The index among the planner's candidates of the schedule that calls take. 0 is its choice.
    pub forced: usize,
    /// The plans for the latest problem for which one was forced, and the hardware of each.
    candidates: Vec<(Arc<Plan>, Hardware)>,
    pub latest_plan: Option<(Arc<Plan>, Hardware)>,
    /// That of the latest call of `comm_gemm.h` or `matmul.h`, which show it to no caller.
    pub latest_buffer: Range<usize>,
    /// Keeps alive the string that the worker was last given.
    pub description: Option<CString>,
}

impl Mirror {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn forced_plan(&mut self, planned: &Plan, hardware: &Hardware) -> Arc<Plan> {
        let problem = &planned.problem;
        let is_for_this =
            |(plan, its): &(Arc<Plan>, _)| (&plan.problem, its) == (problem, hardware);
        if !self.candidates.first().is_some_and(is_for_this) {
            let plan = |schedule| (Arc::new(Plan::new(problem, schedule, hardware)), *hardware);
            let schedules = Schedule::candidates(problem, hardware).into_iter();
            self.candidates = schedules.map(plan).collect();
        }
        // A captured call may have fewer candidates than the eager one before it.
        let index = self.forced.min(self.candidates.len() - 1);
        self.candidates[index].0.clone()
    }
}

// SAFETY: its plans are the planners' own for the problem, and its windows have the size given.
unsafe impl BenchHooks for Mirror {
    fn surround(
        &self,
        device: Arc<dyn Device>,
        settings: &mut Settings,
    ) -> Result<Arc<dyn Device>> {
        settings.link_gbps = Some(pacer().link().gbps);
        Ok(Arc::new(LinkedDevice { device }))
    }

    fn window(&self, group: &Arc<Group>, bytes: usize) -> Result<Window> {
        // A new object may make only calls that are too small to need a buffer.
        self.state().latest_buffer = 0..0;
        // SAFETY: `surround` has given the group a device that intercepts these addresses.
        unsafe { Window::mirrored(group, bytes, PEERS) }
    }

    fn note_buffer(&self, addresses: Range<usize>) {
        self.state().latest_buffer = addresses;
    }

    fn plan(&self, planned: Arc<Plan>, hardware: &Hardware) -> Arc<Plan> {
        let mut state = self.state();
        let plan = match state.forced {
            0 => planned,
            _ => state.forced_plan(&planned, hardware),
        };
        pacer().follow(&plan);
        state.latest_plan = Some((plan.clone(), *hardware));
        plan
    }
}
