//! The steps of a backward pass under the verifier, and the cost model's choices.

use te_overlap_linear::Parallelism::{Column, Row};
use te_overlap_linear::schedule::{Moves, Owner, Step, Work, pays_to_help, steps};
use te_overlap_linear::{Linear, Parallelism};
use te_overlap_plan::{Hardware, Operation, Plan, Problem, Transport, verify_interleaved};

use crate::{CURRENT, fp8, plain};

const GATHER: usize = 0;
const SUM: usize = 1;
const EARLIER: usize = 2;

fn every_pass() -> impl Iterator<Item = (Linear, Moves)> {
    (0..64).filter_map(|bits: u32| {
        let [
            is_row,
            is_frozen,
            is_fp8,
            takes_wgrad,
            is_gathered,
            helps_earlier,
        ] = [0, 1, 2, 3, 4, 5].map(|bit| bits >> bit & 1 == 1);
        let base = plain(if is_row { Row } else { Column }, 2, 32, [16, 16]);
        let linear = Linear {
            is_trained: !is_frozen,
            fp8: is_fp8.then(|| fp8(CURRENT)),
            ..base
        };
        let is_possible = !(is_frozen && bits >= 8 || is_gathered && (is_row || helps_earlier));
        is_possible.then_some((
            linear,
            Moves {
                takes_wgrad,
                is_gathered,
                helps_earlier,
                is_cast: false,
            },
        ))
    })
}

#[test]
fn each_gemm_runs_once_and_after_what_it_reads() {
    for (linear, moves) in every_pass() {
        let (mut done, mut is_gathered) = (Vec::new(), moves.is_gathered);
        for step in steps(&linear, moves) {
            let (work, gathers) = match step {
                Step::Run(work) | Step::Sum(work) => (work, false),
                Step::Gather { beside, .. } => (beside, true),
                Step::DgradIntoSum => (vec![Work::Dgrad], false),
                Step::GatherIntoDgrad => {
                    is_gathered = true;
                    (vec![Work::Dgrad], false)
                }
            };
            for work in work {
                let reads_gathered = match work {
                    Work::Dgrad => linear.parallelism == Row,
                    _ => [Work::Transpose(Owner::Own), Work::Wgrad(Owner::Own)].contains(&work),
                };
                assert!(
                    is_gathered || !reads_gathered,
                    "{work:?} in {linear:?} with {moves:?}"
                );
                // All wgrads share one place for a transpose.
                if let (Work::Wgrad(owner), Some(_)) = (work, linear.fp8)
                    && (owner == Owner::Later || linear.parallelism == Row)
                {
                    assert_eq!(done.last(), Some(&Work::Transpose(owner)));
                }
                done.push(work);
            }
            is_gathered |= gathers;
        }
        let holds = moves.helps_earlier && linear.parallelism == Row;
        let count = |work| done.iter().filter(|&&it| it == work).count();
        let counts = [
            Work::Dgrad,
            Work::Wgrad(Owner::Own),
            Work::Wgrad(Owner::Later),
        ]
        .map(count);
        assert_eq!(
            counts,
            [true, linear.is_trained && !holds, moves.takes_wgrad].map(usize::from)
        );
    }
}

/// The operation on each buffer, and the order in which one hardware queue visits the buffers.
fn collectives(linear: &Linear, moves: Moves) -> ([Option<Operation>; 3], Vec<usize>) {
    let (mut operations, mut order) = ([None; 3], Vec::new());
    for step in steps(linear, moves) {
        let (buffer, operation, visits) = match step {
            Step::Run(_) => continue,
            Step::GatherIntoDgrad => (GATHER, Operation::GatherGemm, vec![GATHER]),
            Step::DgradIntoSum => (SUM, Operation::GemmScatter, vec![SUM]),
            Step::Sum(_) => (SUM, Operation::BulkScatter, vec![SUM; 2]),
            Step::Gather {
                then_early: false, ..
            } => (GATHER, Operation::BulkGather, vec![GATHER; 2]),
            Step::Gather {
                then_early: true, ..
            } => {
                operations[EARLIER] = Some(Operation::BulkGather);
                (
                    GATHER,
                    Operation::BulkGather,
                    vec![GATHER, EARLIER, EARLIER, GATHER],
                )
            }
        };
        operations[buffer] = Some(operation);
        order.extend(visits);
    }
    (operations, order)
}

#[test]
fn every_pass_ends_on_one_hardware_queue() {
    let mut all = Vec::from_iter(every_pass().map(|(linear, moves)| collectives(&linear, moves)));
    all.sort_by_key(|(_, order)| order.clone());
    all.dedup();
    assert_eq!(all.len(), 6);
    for (transport, ranks) in [
        (Transport::Copies, 2),
        (Transport::Copies, 8),
        (Transport::Multicast, 4),
        (Transport::Messages, 3),
    ] {
        for (operations, order) in &all {
            let plans = operations.map(|operation| {
                let plan = |rank| {
                    let problem = Problem::bf16(operation?, rank, ranks, 1024 * ranks, 1024, 8192);
                    Some(Plan::best(
                        &Problem {
                            transport,
                            ..problem
                        },
                        &Hardware::H100,
                    ))
                };
                Vec::from_iter((0..ranks).filter_map(plan))
            });
            let twice = plans
                .each_ref()
                .map(|plans| vec![&plans[..]; 2 * usize::from(!plans.is_empty())]);
            let verdict = verify_interleaved(
                &twice.each_ref().map(Vec::as_slice),
                &vec![order.repeat(2); ranks],
            );
            assert_eq!(
                verdict,
                Ok(()),
                "{operations:?} on {ranks} ranks by {transport:?}"
            );
        }
    }
}

/// Whether fc2 helps proj, proj helps qkv and fc1 helps qkv, in Llama-3 70B with 8192 tokens.
fn llama_moves(ranks: usize, link_gbps: f64, change: fn(Linear) -> Linear) -> [bool; 3] {
    let layer = |parallelism: Parallelism, weight| plain(parallelism, ranks, 8192, weight);
    let [qkv, fc1] = [10240, 57344].map(|width| layer(Column, [width / ranks, 8192]));
    let [proj, fc2] = [8192, 28672].map(|width| layer(Row, [8192, width / ranks]));
    let hardware = Hardware::H100.with_link_gbps(link_gbps);
    [(fc2, proj), (proj, qkv), (fc1, qkv)]
        .map(|(own, earlier)| pays_to_help(&own, &change(earlier), &hardware))
}

#[test]
fn work_moves_only_where_a_collective_would_be_exposed() {
    assert_eq!(llama_moves(8, 370.0, |same| same), [true; 3]);
    assert_eq!(llama_moves(2, 370.0, |same| same), [false; 3]);
    // On this link fc1 has no time to spare either.
    assert_eq!(llama_moves(8, 24.0, |same| same), [true, true, false]);
    assert_eq!(
        llama_moves(8, 370.0, |it| Linear {
            is_trained: false,
            ..it
        }),
        [false; 3]
    );
    assert_eq!(
        llama_moves(8, 370.0, |it| Linear { tokens: 4096, ..it }),
        [false; 3]
    );
}

#[test]
fn siblings_share_the_collectives_and_run_beside_them() {
    let mut linear = plain(Column, 2, 32, [16, 16]);
    linear.siblings = 1;
    let dgrads = vec![Work::Dgrad, Work::SiblingDgrad(0)];
    let wgrads = [Work::Wgrad(Owner::Own), Work::SiblingWgrad(0)];
    let gather = |beside| Step::Gather {
        beside,
        then_early: false,
    };
    assert_eq!(
        steps(&linear, Moves::default()),
        [gather(dgrads.clone()), Step::Sum(wgrads.into())]
    );
    linear.has_all_tokens = true;
    assert_eq!(
        steps(&linear, Moves::default()),
        [
            Step::Run(dgrads),
            Step::Sum(vec![wgrads[0]]),
            gather(vec![wgrads[1]])
        ]
    );
}
