//! The planners' plans pass the verifier, and damaged plans do not.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use te_overlap_fused::{Form, SM90};
use te_overlap_plan::{
    Action, Fusable, Grain, Hardware, LocalWork, Operation, Phase, Plan, Problem, Region, Scales,
    Schedule, Space, TailBasis, Timeline, Transport, Violation, verify, verify_alone,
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

/// A bulk all-gather beside work that the planner does not know.
fn gather_alone(ranks: usize) -> Problem {
    Problem {
        local: LocalWork::default(),
        ..layer(Operation::BulkGather, ranks)
    }
}

#[test]
fn a_rank_that_never_opens_is_a_deadlock() {
    let mut bad = plans(gather_alone(2), &Hardware::H100);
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
        if let Action::Copy { copies } = &mut step.action
            && copies.len() > 1
        {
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

/// The verdict after `damage` has been offered each of rank 1's actions.
fn damaged(problem: Problem, damage: impl Fn(&mut Action)) -> Result<(), Violation> {
    let mut plans = plans(problem, &Hardware::H100);
    assert_eq!(thrice(&plans), Ok(()));
    for step in &mut plans[1].steps {
        damage(&mut step.action);
    }
    thrice(&plans)
}

#[track_caller]
fn out_of_bounds(verdict: Result<(), Violation>, words: &str) {
    let caught = matches!(&verdict, Err(Violation::OutOfBounds(text)) if text.contains(words));
    assert!(caught, "{verdict:?}");
}

const ALL_LOCAL_WORK: LocalWork = LocalWork {
    fill_slot: true,
    keep_copy: true,
    keep_scales: true,
    in_place: true,
    side_gemm_rows: 0,
    accumulate: true,
    activate: true,
};

#[test]
fn a_row_past_the_end_of_any_space_is_out_of_bounds() {
    // Of 10 rows, four ranks own 3, 3, 3 and 1.
    let sizes = [
        (Operation::GatherGemm, Space::Buffer, 10),
        (Operation::GatherGemm, Space::Input, 3),
        (Operation::GatherGemm, Space::Output, 10),
        (Operation::GatherGemm, Space::Copy, 10),
        (Operation::GatherGemm, Space::Staging, 0),
        (Operation::GemmScatter, Space::Buffer, 12),
        (Operation::GemmScatter, Space::Staging, 10),
        (Operation::GemmScatter, Space::Input, 10),
        (Operation::GemmScatter, Space::Output, 3),
        (Operation::GemmScatter, Space::Addend, 3),
        (Operation::GemmScatter, Space::Scale, 1),
        (Operation::GemmScatter, Space::Scales, 4),
        (Operation::GemmAllReduce, Space::Addend, 10),
        (Operation::BulkScatter, Space::Staging, 12),
        (Operation::BulkScatter, Space::Output, 0),
        (Operation::BulkGather, Space::Scales, 0),
    ];
    for (operation, space, size) in sizes {
        let problem = Problem {
            scales: operation.per_tensor_scales(),
            local: ALL_LOCAL_WORK,
            ..Problem::bf16(operation, 0, 4, 10, 64, 64)
        };
        // A copy of rows onto themselves does no harm, if they are there.
        let with_copy_of = |rows: std::ops::Range<usize>| {
            let mut plans = plans(problem, &Hardware::H100);
            let (rank, steps) = (1, &mut plans[1].steps);
            let from = Region::new(rank, space, rows);
            let to = from.clone();
            steps.push(steps[steps.len() - 1].clone());
            let before_finish = steps.len() - 2;
            steps[before_finish].action = Action::copy(from, to);
            thrice(&plans)
        };
        assert_eq!(with_copy_of(0..size), Ok(()), "{operation}, {space:?}");
        out_of_bounds(with_copy_of(0..size + 1), &format!("the {size} rows"));
    }
}

#[test]
fn a_sum_is_out_of_bounds_if_its_last_part_is() {
    let verdict = damaged(layer(Operation::BulkScatter, 3), |action| {
        if let Action::Sum { others, .. } = action {
            others.rows = 1..1025;
        }
    });
    out_of_bounds(verdict, "staging@1[2049..3073] is not within");
}

#[test]
fn a_copy_that_overruns_its_target_is_out_of_bounds() {
    let verdict = damaged(gather_alone(3), |action| {
        if let Action::Copy { copies } = action
            && copies.len() > 1
        {
            copies[1].to.rows.end -= 1;
        }
    });
    out_of_bounds(verdict, "differ in size");
}

#[test]
fn only_the_shared_memory_of_mapped_peers_is_in_reach() {
    let fetch_from = |transport, rank, space| {
        let problem = Problem {
            transport,
            ..layer(Operation::BulkScatter, 3)
        };
        damaged(problem, |action| {
            if let Action::Sum { own, .. } = action {
                (own.rank, own.space) = (rank, space);
            }
        })
    };
    out_of_bounds(fetch_from(Transport::Copies, 0, Space::Staging), "reach");
    out_of_bounds(fetch_from(Transport::Copies, 3, Space::Buffer), "reach");
    out_of_bounds(fetch_from(Transport::Messages, 0, Space::Buffer), "reach");
}

#[test]
fn a_flag_or_a_message_for_no_peer_is_out_of_bounds() {
    let gather = gather_alone(3);
    for (raised, reset, bad) in [(1..4, 1..3, 3), (0..3, 1..3, 0), (1..3, 1..4, 3)] {
        let verdict = damaged(gather, |action| {
            if let Action::Signal {
                distances, lowered, ..
            } = action
            {
                (*distances, *lowered) = (raised.clone(), reset.clone());
            }
        });
        out_of_bounds(verdict, &format!("no flag at distance {bad}"));
    }
    let transport = Transport::Messages;
    let verdict = damaged(
        Problem {
            transport,
            ..gather
        },
        |action| {
            if let Action::Exchange { distance, .. } = action {
                *distance += 3;
            }
        },
    );
    out_of_bounds(verdict, "no peer at distance");
}

#[test]
fn a_gemm_that_is_cut_against_the_grain_is_malformed() {
    for grain in [Grain::Rows(1024), Grain::Slots, Grain::Whole] {
        let problem = layer(Operation::GatherGemm, 3);
        let halves = Schedule::finest(&problem, &Hardware::H100);
        let plan = Plan::new(&Problem { grain, ..problem }, halves, &Hardware::H100);
        let verdict = verify_alone(&plan, &Hardware::H100);
        let caught = matches!(&verdict, Err(Violation::Malformed(text)) if text.contains("cut"));
        assert!(caught, "{grain:?}: {verdict:?}");
    }
}

#[test]
fn block_scales_that_are_left_behind_or_misplaced_are_wrong_data() {
    for operation in [Operation::GatherGemm, Operation::BulkGather] {
        let problem = Problem {
            scales: Scales::Blocks(32768),
            ..layer(operation, 3)
        };
        let left_behind = damaged(problem, |action| {
            if let Action::Copy { copies } = action
                && copies.len() > 1
            {
                copies.truncate(1);
            }
        });
        let misplaced = damaged(problem, |action| {
            if let Action::Copy { copies } = action
                && copies.len() > 1
            {
                let row = 2 - copies[1].to.rows.start;
                copies[1].to.rows = row..row + 1;
            }
        });
        assert!(matches!(left_behind, Err(Violation::WrongData(_))));
        assert!(misplaced.is_err());
    }
}

#[test]
fn comparing_scales_takes_no_time_from_a_layer_and_cannot_be_left_out() {
    for (ranks, m) in [(2, 14336), (4, 2560), (8, 1280), (8, 7168)] {
        let plain = Problem {
            row_bytes: 8192,
            operand_bytes: 1,
            ..Problem::bf16(Operation::GatherGemm, 1, ranks, 16384, m, 8192)
        };
        let scaled = Problem {
            scales: Scales::Equal,
            ..plain
        };
        let [without, with] = [plain, scaled].map(|problem| {
            Timeline::of(&Plan::best(&problem, &Hardware::H100), &Hardware::H100).total_us
        });
        assert_eq!(with, without, "{scaled:?}");
        let verdict = damaged(scaled, |action| {
            if *action == Action::CompareScales {
                *action = Action::Start;
            }
        });
        assert!(matches!(verdict, Err(Violation::WrongData(_))));
    }
}

#[test]
fn local_work_that_is_left_out_is_wrong_data() {
    let without = |operation, word: &str| {
        let problem = Problem {
            local: ALL_LOCAL_WORK,
            ..layer(operation, 3)
        };
        let verdict = damaged(problem, |action| {
            if action.to_string().starts_with(word) {
                *action = Action::Start;
            }
        });
        let caught = matches!(verdict, Err(Violation::WrongData(_)));
        assert!(caught, "{operation} without {word}: {verdict:?}");
    };
    without(Operation::GatherGemm, "copy input");
    for operation in [Operation::GemmScatter, Operation::GemmAllReduce] {
        without(operation, "add");
        without(operation, "gelu");
    }
}

#[test]
fn a_plan_is_verified_alone_whatever_the_sizes_of_its_peers_gemms() {
    let with_k = |k| {
        let problem = Problem::bf16(Operation::GemmScatter, 1, 3, 3072, 8192, k);
        Plan::best(&problem, &Hardware::H100)
    };
    let (mut narrow, wide) = (with_k(1024), with_k(65536));
    assert_ne!(narrow.schedule, wide.schedule);
    assert_eq!(verify_alone(&narrow, &Hardware::H100), Ok(()));
    assert_eq!(verify_alone(&wide, &Hardware::H100), Ok(()));

    for step in &mut narrow.steps {
        if let Action::Sum { .. } = step.action {
            step.after.clear();
        }
    }
    assert!(verify_alone(&narrow, &Hardware::H100).is_err());
}

#[test]
fn the_link_decides_how_finely_the_gemm_is_cut() {
    let gemms = |link_gbps| {
        let problem = Problem::bf16(Operation::GatherGemm, 0, 8, 8192, 4096, 8192);
        let plan = Plan::best(&problem, &Hardware::H100.with_link_gbps(link_gbps));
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

/// A change of plan changes a job's speed, and can change its bits, so none may go unnoticed.
#[test]
fn each_planner_keeps_its_plans() {
    let mut problems = vec![
        Problem::bf16(Operation::GatherGemm, 5, 8, 8192, 3584, 8192),
        Problem::bf16(Operation::GemmScatter, 5, 8, 8192, 8192, 3584),
    ];
    let (kernel, result_bytes, forced) = ((SM90.kernel)(Form::KMajor), 2, false);
    let fusable = Some(Fusable {
        kernel,
        result_bytes,
        spared_bytes: 0,
        forced,
    });
    let link_bound = [
        Problem::bf16(Operation::GatherGemm, 5, 8, 8192, 1280, 8192),
        Problem::bf16(Operation::GemmScatter, 5, 8, 8192, 8192, 1024),
    ];
    for problem in problems.clone().into_iter().chain(link_bound) {
        problems.push(Problem { fusable, ..problem });
    }
    for operation in Operation::ALL {
        problems.extend(TRANSPORTS.map(|transport| Problem {
            transport,
            scales: if operation == Operation::BulkScatter {
                Scales::PerRank
            } else {
                Scales::None
            },
            ..Problem::bf16(operation, 1, 3, 1536, 4096, 4096)
        }));
    }
    let text = |problem| format!("{}\n", Plan::best(problem, &Hardware::H100));
    let mut texts: Vec<_> = problems.iter().map(text).collect();
    texts.dedup();
    insta::assert_snapshot!(texts.concat());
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
        [scaled, keep_copy, in_place, has_side_gemm] in any::<[bool; 4]>(),
        (fill_slot, accumulate, activate, block_scales) in any::<(bool, bool, bool, bool)>(),
    ) -> Problem {
        let rows = (ranks * block).saturating_sub(short).max(1);
        let plain = Problem::bf16(operation, 0, ranks, rows, m, k);
        let side_gemm_rows = if has_side_gemm { rows } else { 0 };
        let local = LocalWork { fill_slot, keep_copy, keep_scales: keep_copy, accumulate, activate, in_place, side_gemm_rows };
        let scales = match block_scales && operation.gathers() && !plain.slots().any_is_empty() {
            true => Scales::Blocks((block * k).div_ceil(32)),
            false if scaled => operation.per_tensor_scales(),
            false => Scales::None,
        };
        Problem { transport, grain, scales, local, ..plain }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(300) })]

    #[test]
    fn drawn_problems_pass(problem in problems(), link_gbps in 20.0..900.0) {
        let plans = plans(problem, &Hardware::H100.with_link_gbps(link_gbps));
        let finest = |it: &Plan| Plan::new(&it.problem, Schedule::finest(&it.problem, &Hardware::H100), &Hardware::H100);
        let finest: Vec<_> = plans.iter().map(finest).collect();
        prop_assert_eq!(verify(&[&plans, &plans, &finest, &finest, &plans]), Ok(()));
        let first_runs = |it: &Plan| if it.problem.rank % 3 == 1 { it.clone() } else { it.with_gemms_last() };
        prop_assert_eq!(thrice(&Vec::from_iter(finest.iter().map(first_runs))), Ok(()));
        for plan in [&plans[0], &finest[problem.ranks / 2]] {
            prop_assert_eq!(verify_alone(plan, &Hardware::H100), Ok(()));
        }
    }

    #[test]
    fn the_rows_may_change_at_every_call(problem in problems(), blocks in [1..24_usize, 1..24_usize, 1..24_usize]) {
        let [first, second, third] = blocks.map(|block| {
            plans(Problem { rows: 32 * block * problem.ranks, ..problem }, &Hardware::H100)
        });
        prop_assert_eq!(verify(&[&first, &second, &third, &first]), Ok(()));
    }

    /// Each rank has a GEMM of its own, and large rows so that a tail pays.
    #[test]
    fn ranks_agree_on_the_protocol_whatever_their_own_work(
        operation in proptest::sample::select(&[Operation::GemmScatter, Operation::GemmAllReduce][..]),
        own_work in proptest::collection::vec(problems(), 2..6),
        (block, m, k_bytes) in (1..12_usize, 1..16384_usize, 0..8192_usize),
    ) {
        let ranks = own_work.len();
        let plan = |(rank, own): (usize, &Problem)| {
            let shared = Problem::bf16(operation, rank, ranks, 512 * block * ranks, m, own.k);
            let problem = Problem { tail_basis: TailBasis::KBytes(k_bytes), grain: own.grain, local: own.local, operand_bytes: 1 + own.m % 2, ..shared };
            Plan::best(&problem, &Hardware::H100)
        };
        let plans: Vec<_> = own_work.iter().enumerate().map(plan).collect();
        prop_assert!(plans.iter().all(|it| it.schedule.tail_rows() == plans[0].schedule.tail_rows()));
        prop_assert_eq!(thrice(&plans), Ok(()));
    }
}
