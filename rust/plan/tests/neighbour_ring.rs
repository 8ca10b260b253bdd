//! The all-gather that goes from neighbour to neighbour.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use te_overlap_plan::{
    Action, AllGather, Grain, Hardware, LocalWork, Machine, Operation, Phase, Plan, Problem,
    RowCopy, Scales, Schedule, Timeline, Topology, Transport, Violation, verify, verify_alone,
};

const GATHERS: [Operation; 3] = [
    Operation::GatherGemm,
    Operation::BulkGather,
    Operation::GemmAllReduce,
];

fn ring_at(link_gbps: f64) -> Hardware {
    let hardware = Hardware::H100.with_link_gbps(link_gbps);
    hardware.on(&Topology::ALONE, AllGather::Ring)
}

fn layer(operation: Operation, ranks: usize) -> Problem {
    Problem::bf16(operation, 0, ranks, 512 * ranks, 8192, 8192)
}

fn plans(problem: Problem, hardware: &Hardware) -> Vec<Plan> {
    let of_rank = |rank| Plan::best(&Problem { rank, ..problem }, hardware);
    (0..problem.ranks).map(of_rank).collect()
}

fn thrice(plans: &[Plan]) -> Result<(), Violation> {
    verify(&[plans, plans, plans])
}

#[test]
fn every_all_gather_passes_for_1_to_12_ranks() {
    for operation in GATHERS {
        for ranks in 1..=12 {
            for transport in [Transport::Copies, Transport::Messages] {
                let problem = Problem {
                    transport,
                    ..layer(operation, ranks)
                };
                assert_eq!(
                    thrice(&plans(problem, &ring_at(24.0))),
                    Ok(()),
                    "{problem:?}"
                );
            }
        }
    }
}

#[test]
fn it_passes_for_72_ranks_among_other_operations() {
    let of = |operation| plans(layer(operation, 72), &ring_at(24.0));
    let [fused, bulk, all_reduce] = GATHERS.map(of);
    let scatter = of(Operation::BulkScatter);
    let calls = [&fused, &fused, &scatter, &bulk, &all_reduce, &bulk];
    assert_eq!(verify(&calls.map(Vec::as_slice)), Ok(()));
}

#[test]
fn any_operation_can_follow_it_on_one_object_and_the_reverse() {
    let on = |hardware| Operation::ALL.map(|operation| plans(layer(operation, 4), &hardware));
    let (ring, direct) = (on(ring_at(24.0)), on(Hardware::H100));
    for first in &ring {
        for second in ring.iter().chain(&direct) {
            assert_eq!(verify(&[first, second, first]), Ok(()));
        }
    }
}

#[test]
fn each_row_is_written_once_and_only_to_the_rank_behind() {
    let problem = Problem {
        rank: 3,
        ..layer(Operation::GatherGemm, 8)
    };
    let mut sent = 0;
    for step in Plan::best(&problem, &ring_at(24.0)).steps {
        match step.action {
            Action::Copy { copies } => {
                let [RowCopy { from, to }] = &copies[..] else {
                    panic!("a batch: {copies:?}")
                };
                assert_eq!((from.rank, to.rank), (3, 2));
                sent += to.rows.len();
            }
            Action::Signal { distances, .. } => {
                assert!(distances.is_empty() || distances == (7..8))
            }
            _ => {}
        }
    }
    assert_eq!(sent, 7 * 512);
}

#[test]
fn every_wait_and_every_acknowledgement_is_needed() {
    let good = plans(layer(Operation::GatherGemm, 4), &ring_at(24.0));
    let mut damaged = 0;
    for (index, step) in good[1].steps.iter().enumerate() {
        for wait in 0..step.after.len() {
            let mut bad = good.clone();
            bad[1].steps[index].after.remove(wait);
            assert!(thrice(&bad).is_err(), "step {index} of\n{}", good[1]);
            damaged += 1;
        }
    }
    assert!(damaged > 16);

    let mut bad = good;
    for step in bad.iter_mut().flat_map(|plan| &mut plan.steps) {
        let acknowledgement = Action::Signal {
            phase: Phase::Open,
            distances: 3..4,
            lowered: 3..4,
        };
        if step.action == acknowledgement {
            step.action = Action::Start;
        }
    }
    assert!(matches!(thrice(&bad), Err(Violation::Race(_))));
}

#[test]
fn on_two_sockets_it_is_predicted_near_its_floor_and_twice_as_fast_as_fetching() {
    let timeline = |all_gather| {
        let hardware = Hardware::H100.on(&Machine::PcieTwoSockets.topology(8), all_gather);
        let plan = Plan::best(&layer(Operation::GatherGemm, 8), &hardware);
        Timeline::of(&plan, &hardware)
    };
    let (ring, direct) = (timeline(AllGather::Auto), timeline(AllGather::Direct));
    assert!(
        (1.0..1.06).contains(&(ring.total_us / ring.floor_us())),
        "{ring:?}"
    );
    assert!(direct.total_us > 2.0 * ring.total_us);
}

#[test]
fn it_keeps_its_plans() {
    let problem = Problem::bf16(Operation::GatherGemm, 1, 3, 1536, 4096, 8192);
    insta::assert_snapshot!(Plan::best(&problem, &ring_at(24.0)));
}

prop_compose! {
    fn problems()(
        operation in proptest::sample::select(&GATHERS[..]),
        transport in proptest::sample::select(&[Transport::Copies, Transport::Multicast, Transport::Messages][..]),
        grain in proptest::sample::select(&[Grain::Rows(1), Grain::Rows(128), Grain::Slots, Grain::Whole][..]),
        ranks in 1..8_usize,
        block in prop_oneof![1..40_usize, 100..700_usize, (1..8_usize).prop_map(|tiles| tiles * 128)],
        short in prop_oneof![Just(0), 0..40_usize],
        (m, k) in (1..16384_usize, 1..16384_usize),
        (scaled, keep_copy) in any::<(bool, bool)>(),
        [fill_slot, accumulate, activate, has_side_gemm] in any::<[bool; 4]>(),
    ) -> Problem {
        let rows = (ranks * block).saturating_sub(short).max(1);
        let side_gemm_rows = if has_side_gemm { rows } else { 0 };
        let local = LocalWork { fill_slot, keep_copy, keep_scales: keep_copy, accumulate, activate, in_place: false, side_gemm_rows };
        let scales = if scaled { operation.per_tensor_scales() } else { Scales::None };
        Problem { transport, grain, scales, local, ..Problem::bf16(operation, 0, ranks, rows, m, k) }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(200) })]

    #[test]
    fn drawn_problems_pass(problem in problems(), link_gbps in prop_oneof![0.01..1.0, 5.0..400.0], block_scales in any::<bool>()) {
        let has_blocks = block_scales && problem.operation.gathers() && !problem.slots().any_is_empty();
        let problem = Problem { scales: if has_blocks { Scales::Blocks(4096) } else { problem.scales }, ..problem };
        let hardware = ring_at(link_gbps);
        let best = plans(problem, &hardware);
        let finest = |plan: &Plan| Plan::new(&plan.problem, Schedule::finest(&plan.problem, &Hardware::H100), &hardware);
        let finest: Vec<_> = best.iter().map(finest).collect();
        prop_assert_eq!(verify(&[&best, &best, &finest, &finest, &best]), Ok(()));
        prop_assert_eq!(verify_alone(&best[problem.ranks / 2], &hardware), Ok(()));
    }
}
