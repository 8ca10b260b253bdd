//! Plans with the fused GEMM pass the verifier, beside any others, and damaged ones do not.

use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use te_overlap_fused::{Form, SM90};
use te_overlap_plan::{
    Action, Fusable, FusedGemm, FusedKernel, Hardware, LocalWork, Operation, Plan, Scales,
};
use te_overlap_plan::{
    Problem, RowCopy, Schedule, Space, Timeline, Transport, Violation, check_bounds, verify,
};

const FUSED: [Operation; 3] = [
    Operation::GatherGemm,
    Operation::GemmScatter,
    Operation::GemmAllReduce,
];

/// Hopper's kernels, and made-up ones that differ from those in all that the planner is told.
fn kernels() -> &'static [&'static FusedKernel] {
    static KERNELS: LazyLock<Vec<&FusedKernel>> = LazyLock::new(|| {
        let forms = [Form::KMajor, Form::MnMajor, Form::SplitAccumulation];
        let made_up = |(tile_rows, k_block_bytes, cluster_size, max_flags)| {
            let widths = &[(320, 0.9), (96, 1.2)];
            let hoppers = (SM90.kernel)(Form::KMajor);
            &*Box::leak(Box::new(FusedKernel {
                tile_rows,
                k_block_bytes,
                cluster_size,
                widths,
                max_flags,
                ..*hoppers
            }))
        };
        let others = [(256, 64, 1, 16), (64, 256, 4, 24)].map(made_up);
        forms.map(SM90.kernel).into_iter().chain(others).collect()
    });
    &KERNELS
}

fn fusable(kernel: &'static FusedKernel, forced: bool) -> Option<Fusable> {
    Some(Fusable {
        kernel,
        result_bytes: 2,
        spared_bytes: 0,
        forced,
    })
}

fn layer(operation: Operation, ranks: usize, slot_rows: usize, m: usize, k: usize) -> Problem {
    Problem {
        fusable: fusable(kernels()[0], true),
        ..Problem::bf16(operation, 0, ranks, slot_rows * ranks, m, k)
    }
}

fn each_rank(problem: Problem, plan: impl Fn(&Problem) -> Plan) -> Vec<Plan> {
    let of_rank = |rank| plan(&Problem { rank, ..problem });
    (0..problem.ranks).map(of_rank).collect()
}

fn best(problem: &Problem) -> Plan {
    Plan::best(problem, &Hardware::H100)
}

fn finest(problem: &Problem) -> Plan {
    let schedule = Schedule::finest(problem, &Hardware::H100);
    Plan::new(problem, schedule, &Hardware::H100)
}

fn thrice(plans: &[Plan]) -> Result<(), Violation> {
    verify(&[plans, plans, plans])
}

fn is_fused(plan: &Plan) -> bool {
    plan.schedule.fused_gemm().is_some()
}

prop_compose! {
    fn problems()(
        operation in prop::sample::select(&FUSED[..]),
        kernel in prop::sample::select(kernels()),
        ranks in 2..=8_usize,
        slot_rows in prop_oneof![1..20_usize, (1..40_usize).prop_map(|it| 32 * it), (1..9_usize).prop_map(|it| 1024 * it)],
        m in prop_oneof![1..100_usize, 100..2000_usize],
        k in prop_oneof![1..100_usize, 100..2000_usize],
        [keep_copy, fill_slot, accumulate] in any::<[bool; 3]>(),
        scales in prop::sample::select(&[Scales::None, Scales::Equal, Scales::Blocks(64)][..]),
    ) -> Problem {
        Problem {
            fusable: fusable(kernel, true),
            scales: if operation == Operation::GatherGemm { scales } else { Scales::None },
            local: LocalWork { fill_slot, keep_copy, keep_scales: keep_copy, accumulate, ..LocalWork::default() },
            ..layer(operation, ranks, slot_rows, 8 * m, 8 * k)
        }
    }
}

fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(14),
        failure_persistence: None,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(config(80))]

    /// Each rank chooses by itself, and again in the next call.
    #[test]
    fn ranks_that_choose_differently_work_together(
        problem in problems(),
        sms in prop::sample::select(&[1, 7, 116, 132][..]),
        link_gbps in prop::sample::select(&[25.0, 370.0][..]),
        libraries in any::<u8>(),
    ) {
        let mut hardware = Hardware::H100.with_link_gbps(link_gbps);
        hardware.sms = sms;
        let plans = |libraries: u8| each_rank(problem, |problem| {
            let fusable = problem.fusable.filter(|_| libraries >> problem.rank & 1 == 0);
            let plan = Plan::best(&Problem { fusable, ..*problem }, &hardware);
            assert_eq!(is_fused(&plan), fusable.is_some(), "{problem:?}");
            plan
        });
        prop_assert_eq!(verify(&[&plans(0), &plans(libraries), &plans(!libraries)]), Ok(()));
    }

    #[test]
    fn the_finest_plans_pass_when_the_shape_changes(problem in problems(), other in problems()) {
        let other = Problem { ranks: problem.ranks, rows: other.slots().block() * problem.ranks, ..other };
        let (first, second) = (each_rank(problem, finest), each_rank(other, finest));
        prop_assert!(first.iter().all(is_fused));
        prop_assert_eq!(verify(&[&first, &second, &first]), Ok(()));
    }

    #[test]
    fn every_candidate_is_within_bounds_and_has_each_tile_once(problem in problems()) {
        for schedule in Schedule::candidates(&problem, &Hardware::H100) {
            let plan = Plan::new(&problem, schedule, &Hardware::H100);
            prop_assert_eq!(check_bounds(&plan), Ok(()));
            let gemm = plan.schedule.fused_gemm().unwrap();
            let columns = gemm.tiling.columns;
            let mut made = vec![0; gemm.tiling.row_blocks() * columns];
            for group in &gemm.tile_groups {
                for column in group.columns.clone() {
                    group.blocks.clone().for_each(|block| made[block * columns + column] += 1);
                }
            }
            prop_assert!(made.iter().all(|&count| count == 1), "{}", gemm);
            let timeline = Timeline::of(&plan, &Hardware::H100);
            prop_assert!(timeline.total_us.is_finite() && timeline.total_us > timeline.link_us);
        }
    }
}

#[test]
fn what_the_kernel_cannot_be_fed_keeps_library_gemms() {
    let gather = layer(Operation::GatherGemm, 4, 256, 512, 512);
    let scatter = layer(Operation::GemmScatter, 4, 256, 512, 512);
    assert!(is_fused(&best(&gather)) && is_fused(&best(&scatter)));
    for problem in [
        Problem {
            transport: Transport::Messages,
            ..scatter
        },
        Problem {
            transport: Transport::Multicast,
            ..gather
        },
        Problem {
            rows: 1023,
            ..scatter
        },
        Problem { ranks: 1, ..gather },
        Problem {
            ranks: 16,
            ..gather
        },
        Problem {
            scales: Scales::PerRank,
            ..scatter
        },
        Problem {
            operation: Operation::BulkGather,
            ..gather
        },
    ] {
        assert!(!is_fused(&best(&problem)), "{problem:?}");
    }
}

/// Changes rank 1's plan in each way that `damage` finds at some step, and returns the verdicts.
fn verdicts(operation: Operation, damage: impl Fn(&mut Plan, usize) -> bool) -> Vec<bool> {
    let good = each_rank(layer(operation, 3, 256, 512, 512), finest);
    assert_eq!(thrice(&good), Ok(()));
    let mut verdicts = Vec::new();
    for rank in [1, 2] {
        for step in 0..good[rank].steps.len() {
            let mut bad = good.clone();
            if damage(&mut bad[rank], step) {
                verdicts.push(thrice(&bad).is_ok());
            }
        }
    }
    assert!(!verdicts.is_empty());
    verdicts
}

#[test]
fn a_ready_flag_that_is_set_before_its_copy_is_caught() {
    let passed = verdicts(Operation::GatherGemm, |plan, step| {
        let is_early = matches!(plan.steps[step].action, Action::SetReadyFlag { .. })
            && !plan.steps[step].after.is_empty();
        plan.steps[step].after.clear();
        is_early
    });
    assert!(!passed.contains(&true), "{passed:?}");
}

#[test]
fn scales_that_come_after_their_ready_flag_are_caught() {
    let problem = Problem {
        scales: Scales::Blocks(1024),
        ..layer(Operation::GatherGemm, 3, 256, 512, 512)
    };
    let mut plans = each_rank(problem, finest);
    assert_eq!(thrice(&plans), Ok(()));
    let steps = plans[1].steps.iter_mut();
    let mut batches = Vec::from_iter(steps.filter_map(|step| match &mut step.action {
        Action::Copy { copies } => Some(copies),
        _ => None,
    }));
    let scales = batches[0].pop().unwrap();
    assert_eq!(scales.to.space, Space::Scales);
    batches[1].push(scales);
    assert!(matches!(thrice(&plans), Err(Violation::Race(_))));
}

#[test]
fn a_missing_ready_flag_wait_or_retry_launch_is_caught() {
    for operation in FUSED {
        let passed = verdicts(operation, |plan, step| {
            use Action::{AwaitTiles, RetryLaunch, SetReadyFlag, Start};
            let removed = std::mem::replace(&mut plan.steps[step].action, Start);
            matches!(
                removed,
                SetReadyFlag { .. } | AwaitTiles { .. } | RetryLaunch(_)
            )
        });
        assert!(!passed.contains(&true), "{operation}: {passed:?}");
    }
}

#[test]
fn a_second_launch_that_does_not_follow_the_streams_is_caught() {
    for operation in FUSED {
        let passed = verdicts(operation, |plan, step| {
            plan.steps[step].after.clear();
            matches!(plan.steps[step].action, Action::RetryLaunch(_))
        });
        assert!(!passed.contains(&true), "{operation}: {passed:?}");
    }
}

#[test]
fn a_copy_of_other_columns_than_were_awaited_is_caught() {
    for operation in FUSED {
        let passed = verdicts(operation, |plan, step| {
            let Action::Copy { copies } = &mut plan.steps[step].action else {
                return false;
            };
            let RowCopy { from, to } = &mut copies[0];
            let Some(columns) = from.columns.clone() else {
                return false;
            };
            let other = if columns.start == 0 {
                512..1024
            } else {
                0..512
            };
            (from.columns, to.columns) = (Some(other.clone()), Some(other));
            true
        });
        assert!(!passed.contains(&true), "{operation}: {passed:?}");
    }
}

#[test]
fn a_launch_that_differs_from_its_schedule_is_out_of_form() {
    let mut plan = finest(&layer(Operation::GemmScatter, 3, 256, 512, 512));
    for step in &mut plan.steps {
        if let Action::Fused { gemm, .. } = &mut step.action {
            let FusedGemm { tile_groups, .. } = Arc::make_mut(gemm);
            tile_groups[0].columns.end += 1;
        }
    }
    assert!(matches!(check_bounds(&plan), Err(Violation::Malformed(_))));
}

#[test]
fn a_graph_gets_the_fused_gemm_unless_its_link_is_busy() {
    let fusable = fusable(kernels()[0], false);
    let is_chosen = |problem: Problem, is_captured| {
        is_fused(&best(&Problem {
            fusable,
            is_captured,
            ..problem
        }))
    };
    for operation in FUSED {
        let problem = layer(operation, 2, 4096, 4096, 7168);
        assert!(is_chosen(problem, false), "{operation}");
        assert!(is_chosen(problem, true), "{operation}");
    }
    let busy = layer(Operation::GemmScatter, 8, 8192, 8192, 1024);
    assert!(is_chosen(busy, false) && !is_chosen(busy, true));
}

#[test]
fn a_kernel_that_sums_to_another_place_is_out_of_form() {
    let mut plan = finest(&layer(Operation::GemmScatter, 2, 256, 512, 512));
    for step in &mut plan.steps {
        if let Action::Fused { sum: Some(sum), .. } = &mut step.action {
            sum.space = Space::Buffer;
        }
    }
    assert!(matches!(check_bounds(&plan), Err(Violation::Malformed(_))));
}

#[test]
fn library_gemms_stay_where_they_are_faster_or_the_kernel_would_mostly_wait() {
    let fusable = fusable(kernels()[0], false);
    let is_chosen = |problem: Problem, link_gbps| {
        let hardware = Hardware::H100.with_link_gbps(link_gbps);
        is_fused(&Plan::best(&Problem { fusable, ..problem }, &hardware))
    };
    assert!(!is_chosen(
        layer(Operation::GemmAllReduce, 8, 32, 8192, 3584),
        370.0
    ));
    assert!(is_chosen(
        layer(Operation::GemmAllReduce, 8, 1024, 8192, 3584),
        370.0
    ));
    assert!(!is_chosen(
        layer(Operation::GatherGemm, 4, 2048, 512, 28672),
        20.0
    ));
}

#[test]
fn a_ready_flag_may_be_set_before_the_launch() {
    let mut problem = layer(Operation::GatherGemm, 2, 4096, 1280, 8192);
    (problem.local.keep_copy, problem.local.fill_slot) = (true, true);
    let plans = each_rank(problem, best);
    assert_eq!(thrice(&plans), Ok(()));
    let timeline = Timeline::of(&plans[0], &Hardware::H100);
    assert!(timeline.total_us > timeline.floor_us());
}

#[test]
fn a_first_run_queues_all_that_peers_wait_for_ahead_of_its_gemms() {
    let fused = layer(Operation::GatherGemm, 4, 1024, 1280, 8192);
    let bulk = [Operation::BulkGather, Operation::BulkScatter];
    let others = bulk.map(|operation| Problem { operation, ..fused });
    for problem in [
        fused,
        Problem {
            fusable: None,
            ..fused
        },
    ]
    .into_iter()
    .chain(others)
    {
        let plans = each_rank(problem, |problem| best(problem).with_gemms_last());
        assert_eq!(thrice(&plans), Ok(()));
        let actions = || plans[1].steps.iter().map(|step| &step.action);
        let first_gemm = actions().position(|action| {
            matches!(
                action,
                Action::Gemm { .. } | Action::Fused { .. } | Action::SideGemm
            )
        });
        let last_signal = actions().rposition(|action| matches!(action, Action::Signal { .. }));
        assert!(last_signal < first_gemm, "{}", plans[1]);
    }
}

#[test]
fn only_over_nvlink_does_a_copy_take_some_columns_alone() {
    let takes_columns = |link_gbps| {
        let hardware = Hardware::H100.with_link_gbps(link_gbps);
        let copies_columns = |action: &Action| match action {
            Action::Copy { copies } => copies.iter().any(|copy| copy.from.columns.is_some()),
            _ => false,
        };
        let shapes = [
            (2, 256, 8192),
            (4, 1024, 1280),
            (8, 128, 3584),
            (8, 1024, 8192),
        ];
        let mut problems = (FUSED.into_iter()).flat_map(|operation| {
            shapes.map(|(ranks, rows, m)| layer(operation, ranks, rows, m, 8192))
        });
        problems.any(|problem| {
            let plan = Plan::best(&problem, &hardware);
            plan.steps.iter().any(|step| copies_columns(&step.action))
        })
    };
    assert!(takes_columns(Hardware::H100.link_gbps));
    assert!(!takes_columns(25.0) && !takes_columns(52.0));
}
