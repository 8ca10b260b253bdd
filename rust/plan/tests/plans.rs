//! The planners' plans pass the verifier, and damaged plans do not.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use te_overlap_plan::{
    Action, Grain, Hardware, Operation, Phase, Plan, Problem, Schedule, Timeline, Transport,
    Violation, verify,
};

const TRANSPORTS: [Transport; 3] = [Transport::Copies, Transport::Multicast, Transport::Messages];

fn plans(problem: Problem, hardware: &Hardware) -> Vec<Plan> {
    let of_rank = |rank| Plan::best(&Problem { rank, ..problem }, hardware);
    (0..problem.ranks).map(of_rank).collect()
}

fn thrice(plans: &[Plan]) -> Result<(), Violation> {
    verify(&[plans, plans, plans])
}

fn layer(operation: Operation, ranks: usize) -> Problem {
    Problem::bf16(operation, 0, ranks, 1024 * ranks, 8192, 1024)
}

#[test]
fn every_operation_passes_for_1_to_16_ranks() {
    for operation in Operation::ALL {
        for ranks in 1..=16 {
            for transport in TRANSPORTS {
                let problem = Problem {
                    transport,
                    ..layer(operation, ranks)
                };
                assert_eq!(
                    thrice(&plans(problem, &Hardware::H100)),
                    Ok(()),
                    "{problem:?}"
                );
            }
        }
    }
}

#[test]
fn operations_can_follow_each_other_on_one_object() {
    let all = Operation::ALL.map(|operation| plans(layer(operation, 4), &Hardware::H100));
    for first in &all {
        for second in &all {
            assert_eq!(verify(&[first, second, first]), Ok(()));
        }
    }
}

#[test]
fn every_wait_between_lanes_is_needed() {
    for operation in Operation::ALL {
        let good = plans(layer(operation, 4), &Hardware::H100);
        let mut removed = 0;
        for (index, step) in good[1].steps.iter().enumerate() {
            for wait in 0..step.after.len() {
                let mut bad = good.clone();
                bad[1].steps[index].after.remove(wait);
                assert!(thrice(&bad).is_err(), "step {index} of\n{}", good[1]);
                removed += 1;
            }
        }
        assert!(removed >= 4);
    }
}

/// Plans in which every rank has only the signals that `keep` accepts.
fn with_signals(operation: Operation, keep: impl Fn(Phase) -> bool) -> Vec<Plan> {
    let mut plans = plans(layer(operation, 3), &Hardware::H100);
    for step in plans.iter_mut().flat_map(|plan| &mut plan.steps) {
        if matches!(step.action, Action::Signal { phase, .. } if !keep(phase)) {
            step.action = Action::Start;
        }
    }
    plans
}

#[test]
fn half_a_handshake_is_a_race() {
    for operation in Operation::ALL {
        for dropped in [Phase::Open, Phase::Close] {
            let verdict = thrice(&with_signals(operation, |phase| phase != dropped));
            let caught = matches!(verdict, Err(Violation::Race(_) | Violation::WrongData(_)));
            assert!(caught, "{operation} without {dropped}: {verdict:?}");
        }
    }
}

#[test]
fn a_rank_that_never_opens_is_a_deadlock() {
    let mut bad = plans(layer(Operation::Gather, 2), &Hardware::H100);
    let is_open = |action: &Action| {
        matches!(
            action,
            Action::Signal {
                phase: Phase::Open,
                ..
            }
        )
    };
    let open = bad[1]
        .steps
        .iter_mut()
        .find(|it| is_open(&it.action))
        .unwrap();
    open.action = Action::Signal {
        phase: Phase::Head,
        distances: 1..2,
        lowered: 1..2,
    };
    assert!(matches!(thrice(&bad), Err(Violation::Deadlock(_))));
}

#[test]
fn a_flag_that_stays_raised_is_a_race() {
    let mut bad = plans(layer(Operation::GemmScatter, 3), &Hardware::H100);
    for step in &mut bad[1].steps {
        if let Action::Signal { lowered, .. } = &mut step.action {
            lowered.end = lowered.end.min(2);
        }
    }
    assert!(thrice(&bad).is_err());
}

#[test]
fn copies_that_clash_in_a_batch_are_a_race() {
    let mut bad = plans(layer(Operation::GemmScatter, 8), &Hardware::H100);
    assert_eq!(thrice(&bad), Ok(()));
    for step in bad.iter_mut().flat_map(|plan| &mut plan.steps) {
        if let Action::Batch { copies } = &mut step.action {
            copies[1] = copies[0].clone();
        }
    }
    assert!(matches!(thrice(&bad), Err(Violation::Race(it)) if it.contains("batch")));
}

#[test]
fn a_row_in_the_wrong_place_is_wrong_data() {
    let mut bad = plans(layer(Operation::BulkScatter, 2), &Hardware::H100);
    for step in &mut bad[0].steps {
        if let Action::Sum { own, .. } = &mut step.action {
            own.rows = 1024..2048;
        }
    }
    assert!(matches!(thrice(&bad), Err(Violation::WrongData(_))));
}

#[test]
fn the_link_decides_how_finely_the_gemm_is_cut() {
    let gemms = |link_gbps| {
        let problem = Problem::bf16(Operation::GatherGemm, 0, 8, 8192, 4096, 8192);
        let plan = Plan::best(
            &problem,
            &Hardware {
                link_gbps,
                ..Hardware::H100
            },
        );
        let is_gemm = |action: &Action| matches!(action, Action::Gemm { .. });
        plan.steps.iter().filter(|it| is_gemm(&it.action)).count()
    };
    assert!(gemms(160.0) > gemms(750.0));
}

#[test]
fn plans_print() {
    let problem = Problem::bf16(Operation::GemmScatter, 1, 3, 3072, 8192, 1024);
    insta::assert_snapshot!(Plan::best(&problem, &Hardware::H100));
}

prop_compose! {
    fn problems()(
        operation in proptest::sample::select(&Operation::ALL[..]),
        transport in proptest::sample::select(&TRANSPORTS[..]),
        grain in proptest::sample::select(&[Grain::Rows(1), Grain::Rows(128), Grain::Slots, Grain::Whole][..]),
        ranks in 1..10_usize,
        block in prop_oneof![1..40_usize, (1..12_usize).prop_map(|it| it * 128)],
        short in prop_oneof![Just(0), 0..40_usize],
        (m, k) in (1..16384_usize, 1..16384_usize),
        (scaled, keep_copy, in_place) in any::<(bool, bool, bool)>(),
    ) -> Problem {
        let rows = (ranks * block).saturating_sub(short).max(1);
        let plain = Problem::bf16(operation, 0, ranks, rows, m, k);
        Problem { transport, grain, scaled, keep_copy, in_place, ..plain }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(300) })]

    #[test]
    fn drawn_problems_pass(problem in problems(), link_gbps in 20.0..900.0) {
        let plans = plans(problem, &Hardware { link_gbps, ..Hardware::H100 });
        let finest = |it: &Plan| Plan::new(&it.problem, Schedule::finest(&it.problem), &Hardware::H100);
        let finest: Vec<_> = plans.iter().map(finest).collect();
        prop_assert_eq!(verify(&[&plans, &plans, &finest, &finest, &plans]), Ok(()));
        for step in plans.iter().chain(&finest).flat_map(|plan| &plan.steps) {
            let Action::Gemm { input, .. } = &step.action else { continue };
            match problem.grain {
                Grain::Rows(align) => prop_assert_eq!(input.rows.start % align, 0),
                Grain::Slots => prop_assert_eq!(&input.rows, &problem.slot(input.rows.start / problem.block())),
                Grain::Whole => prop_assert_eq!(&input.rows, &(0..problem.rows)),
            }
        }
    }

    #[test]
    fn the_chosen_schedule_leads_the_candidates(problem in problems()) {
        let hardware = Hardware::H100;
        let chosen = Plan::best(&problem, &hardware);
        prop_assert_eq!(&Schedule::candidates(&problem, &hardware)[0], &chosen.schedule);
        let timeline = Timeline::of(&chosen, &hardware);
        prop_assert!(timeline.total_us >= timeline.gemm_us);
    }
}
