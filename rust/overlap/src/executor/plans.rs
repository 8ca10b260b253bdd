//! Makes, checks and remembers an object's plans.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use te_overlap_device::Result;
use te_overlap_plan::{Hardware, Plan, Problem, Schedule, Violation, check_bounds, verify_alone};
use te_overlap_userbuffers::Window;

use crate::bench_hooks::BenchHooks;
use crate::group::Group;
use crate::request::GemmKind;

/// A caller whose shapes never repeat must not fill memory with plans.
const MAX_PLANS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Verifying takes time that grows faster than the square of the group's size, and tests run all
/// ranks on one machine. So in a group larger than this only the first and the last rank do it.
const MAX_VERIFYING_RANKS: usize = 32;

struct Made {
    plan: Arc<Plan>,
    /// The kinds of GEMM that have run it, whose kernels are thus loaded.
    kinds: Vec<GemmKind>,
}

/// The only source of the plans that the executor runs.
pub(crate) struct Plans {
    made: LruCache<Problem, Made>,
    hardware: Hardware,
    finest_cuts: bool,
    bench_hooks: Option<&'static dyn BenchHooks>,
}

impl Plans {
    pub fn new(hardware: Hardware, group: &Group) -> Self {
        Self {
            made: LruCache::new(MAX_PLANS),
            hardware,
            finest_cuts: group.settings().finest_cuts,
            bench_hooks: group.bench_hooks,
        }
    }

    /// The plan for a call on `window`. One that is wrong fails the group.
    pub fn get(
        &mut self,
        problem: &Problem,
        kind: Option<GemmKind>,
        window: &Window,
    ) -> Result<Arc<Plan>> {
        let fail = |violation: Violation| {
            let place = format!("{}, {}", window.name(), problem.operation);
            window.fail(format!("{place}: the plan is wrong: {violation}"))
        };
        let hardware = &self.hardware;
        let make = || {
            let plan = Arc::new(match self.finest_cuts {
                true => Plan::new(problem, Schedule::finest(problem, hardware), hardware),
                false => Plan::best(problem, hardware),
            });
            log::debug!("{}: {plan}", window.name());
            let kinds = Vec::new();
            check(&plan, hardware).map(|()| Made { plan, kinds })
        };
        let made = (self.made.try_get_or_insert_mut(*problem, make)).map_err(fail)?;
        let is_new = |kind: &GemmKind| !problem.is_captured && !made.kinds.contains(kind);
        let plan = match kind.filter(is_new) {
            Some(kind) => {
                made.kinds.push(kind);
                Arc::new(made.plan.with_gemms_last())
            }
            None => made.plan.clone(),
        };
        Ok(match self.bench_hooks {
            Some(hooks) => hooks.plan(plan, hardware),
            None => plan,
        })
    }
}

/// Every build checks the bounds. A debug build runs the whole verifier, which includes that.
fn check(plan: &Plan, hardware: &Hardware) -> std::result::Result<(), Violation> {
    let Problem { rank, ranks, .. } = plan.problem;
    let affordable = ranks <= MAX_VERIFYING_RANKS || rank == 0 || rank == ranks - 1;
    match cfg!(debug_assertions) && affordable {
        true => verify_alone(plan, hardware),
        false => check_bounds(plan),
    }
}

#[cfg(test)]
mod tests {
    use te_overlap_plan::{Action, Operation};

    use super::*;

    #[test]
    fn every_build_checks_bounds_and_a_debug_build_finds_races() {
        let problem = Problem::bf16(Operation::GemmScatter, 1, 4, 64, 16, 16);
        let good = Plan::best(&problem, &Hardware::H100);
        let (mut overrunning, mut racing) = (good.clone(), good.clone());
        for (overrun, race) in overrunning.steps.iter_mut().zip(&mut racing.steps) {
            if let Action::Sum { output, .. } = &mut overrun.action {
                output.rows = output.rows.start + 1..output.rows.end + 1;
                race.after.clear();
            }
        }
        let verdict = |plan| check(plan, &Hardware::H100);
        assert_eq!(verdict(&good), Ok(()));
        assert!(matches!(
            verdict(&overrunning),
            Err(Violation::OutOfBounds(_))
        ));
        assert_eq!(verdict(&racing).is_err(), cfg!(debug_assertions));
    }
}
