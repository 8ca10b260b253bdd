//! Calls on several objects that share one hardware queue, where a collective is begun, crossed by
//! other calls, and then finished.

use te_overlap_plan::{Action, AllGather, Hardware, Machine, Operation, Phase, Plan, Problem};
use te_overlap_plan::{Transport, Violation, verify_interleaved};

/// The calls with a yield, and the objects in the tests' orders.
const BEGUN: [Operation; 2] = [Operation::BulkGather, Operation::BulkScatter];
const A: usize = 0;
const B: usize = 1;

/// All ranks' plans. The odd ranks know of a GEMM beside a bulk collective, and so plan it differently.
fn plans(
    operation: Operation,
    ranks: usize,
    transport: Transport,
    hardware: &Hardware,
) -> Vec<Plan> {
    let plan = |rank| {
        let mut problem = Problem::bf16(operation, rank, ranks, 1024 * ranks, 256, 8192);
        (problem.transport, problem.local.side_gemm_rows) = (transport, rank % 2 * 64);
        Plan::best(&problem, hardware)
    };
    (0..ranks).map(plan).collect()
}

fn on_h100(operation: Operation, ranks: usize) -> Vec<Plan> {
    plans(operation, ranks, Transport::Copies, &Hardware::H100)
}

/// Two calls on each of two objects, each in every rank's order.
fn twice(a: &[Plan], b: &[Plan], orders: &[&[usize]]) -> Result<(), Violation> {
    let orders = Vec::from_iter(orders.iter().map(|order| order.repeat(2)));
    verify_interleaved(&[&[a, a], &[b, b]], &orders)
}

fn is_deadlock(verdict: Result<(), Violation>) -> bool {
    matches!(verdict, Err(Violation::Deadlock(_)))
}

#[test]
fn a_begun_collective_may_be_crossed_by_any_call_on_another_object() {
    let ring = Hardware::H100.on(&Machine::PcieTwoSockets.topology(8), AllGather::Ring);
    let paths = [
        (Transport::Copies, Hardware::H100),
        (Transport::Copies, ring),
        (Transport::Multicast, Hardware::H100),
        (Transport::Messages, Hardware::H100),
    ];
    for ((transport, hardware), ranks) in paths
        .iter()
        .flat_map(|path| [1, 2, 5].map(|ranks| (path, ranks)))
    {
        let plans = |operation| plans(operation, ranks, *transport, hardware);
        for (begun, crossing) in BEGUN
            .iter()
            .flat_map(|&begun| Operation::ALL.map(|other| (begun, other)))
        {
            let orders: &[&[usize]] = match crossing.is_bulk() {
                true => &[&[A, B, B, A], &[A, B, A, B]],
                false => &[&[A, B, A]],
            };
            for order in orders {
                let verdict = twice(&plans(begun), &plans(crossing), &vec![*order; ranks]);
                assert_eq!(
                    verdict,
                    Ok(()),
                    "{begun} and {crossing}, {ranks} ranks, {transport:?}"
                );
            }
        }
    }
}

#[test]
fn finishing_before_a_call_that_a_peer_makes_first_is_a_deadlock() {
    let (gather, sum) = (
        on_h100(Operation::BulkGather, 2),
        on_h100(Operation::GemmScatter, 2),
    );
    let verdict = twice(&gather, &sum, &[&[A, B, A], &[A, A, B]]);
    let report = verdict.clone().unwrap_err().to_string();
    assert!(
        is_deadlock(verdict) && report.contains("object 1, call 0: rank 0"),
        "{report}"
    );
}

#[test]
fn beginning_or_finishing_in_different_orders_is_a_deadlock() {
    let [gather, sum] = BEGUN.map(|operation| on_h100(operation, 2));
    assert!(is_deadlock(twice(
        &gather,
        &sum,
        &[&[A, B, A, B], &[B, A, A, B]]
    )));
    assert!(is_deadlock(twice(
        &gather,
        &sum,
        &[&[A, B, A, B], &[A, B, B, A]]
    )));
}

#[test]
fn a_rank_that_closes_before_its_yield_deadlocks_only_when_the_call_is_crossed() {
    let (mut gather, sum) = (
        on_h100(Operation::BulkGather, 2),
        on_h100(Operation::GemmScatter, 2),
    );
    gather[0] = gather[0].with_gemms_last();
    let place = |wanted: &dyn Fn(&Action) -> bool| {
        gather[0].steps.iter().position(|step| wanted(&step.action))
    };
    let close = place(&|action| {
        matches!(
            action,
            Action::Signal {
                phase: Phase::Close,
                ..
            }
        )
    });
    assert!(close < place(&|action| *action == Action::Yield));
    assert_eq!(twice(&gather, &sum, &[&[A, A, B], &[A, A, B]]), Ok(()));
    assert!(is_deadlock(twice(&gather, &sum, &[&[A, B, A], &[A, B, A]])));
}

/// Otherwise the caller's kernels would wait behind it in one hardware queue, and nothing would overlap.
#[test]
fn all_transfers_and_nothing_that_waits_for_them_come_before_the_yield() {
    for operation in BEGUN {
        let steps = &on_h100(operation, 8)[0].steps;
        let place = steps
            .iter()
            .position(|step| step.action == Action::Yield)
            .unwrap();
        let transfers = |id: &usize| matches!(steps[*id].action, Action::Copy { .. });
        assert!((0..place).any(|id| transfers(&id)));
        assert!(!(place..steps.len()).any(|id| transfers(&id)));
        assert!(
            !steps[..place]
                .iter()
                .flat_map(|step| &step.after)
                .any(transfers)
        );
    }
}
