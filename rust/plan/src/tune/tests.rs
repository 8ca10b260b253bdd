//! The search and its short cuts, against trying every schedule of small problems.

use super::price::lower_bound_us;
use super::*;
use crate::problem::{Operation, Transport};

/// The height of a tile, which is the finest that the search cuts.
const PIECE_ROWS: usize = 128;
/// The search prices signals and batches more roughly than the timeline, so it may lose this much.
const TOLERANCE: f64 = 1.03;

/// Every way to group the pieces, in the order in which the rank passes them, into GEMMs.
fn every_grouping(problem: &Problem) -> impl Iterator<Item = Vec<Range<usize>>> {
    let pieces = problem.rows / PIECE_ROWS;
    let grouping = move |cuts: usize| {
        let mut gemms: Vec<Range<usize>> = Vec::new();
        for piece in 0..pieces {
            let start = (problem.first_row() + piece * PIECE_ROWS) % problem.rows;
            match gemms.last_mut() {
                Some(gemm) if gemm.end == start && (cuts >> (piece - 1)) & 1 == 0 => {
                    gemm.end += PIECE_ROWS;
                }
                _ => gemms.push(start..start + PIECE_ROWS),
            }
        }
        gemms
    };
    (0..1 << (pieces - 1)).map(grouping)
}

#[test]
fn the_chosen_schedule_is_nearly_the_best_of_all() {
    let mut needed_the_search = Vec::new();
    for operation in [Operation::GatherGemm, Operation::GemmScatter] {
        for (ranks, rows) in [(2, 1024), (3, 1152), (4, 1024)] {
            for (m, k) in [(8192, 8192), (16384, 2048), (4096, 16384), (1024, 1024)] {
                for link_gbps in [50.0, 150.0, 370.0] {
                    let hardware = Hardware {
                        link_gbps,
                        ..Hardware::H100
                    };
                    let problem = Problem::bf16(operation, ranks - 1, ranks, rows, m, k);
                    let price = |schedule: &Schedule| price_us(&problem, &hardware, schedule);
                    let cheapest = |groupings: Vec<Vec<Range<usize>>>| {
                        let with_tails = groupings.iter().flat_map(|gemms| {
                            let gemms = std::iter::repeat(gemms.clone());
                            gemms.zip(every_tail(&problem))
                        });
                        let prices = with_tails
                            .map(|(gemms, tail)| price(&Schedule::of_library(gemms, tail)));
                        prices.fold(f64::INFINITY, f64::min)
                    };

                    let limit = TOLERANCE * cheapest(every_grouping(&problem).collect());
                    let chosen = Schedule::best(&problem, &hardware);
                    assert!(
                        price(&chosen) <= limit,
                        "{chosen} takes {} us, over {limit} us, at {link_gbps} GB/s in {problem:?}",
                        price(&chosen)
                    );
                    if cheapest(vec![whole(&problem), by_slot(&problem)]) > limit {
                        needed_the_search.push(operation);
                    }
                }
            }
        }
    }
    // Otherwise the problems are too easy for this test to notice a broken search.
    assert!(needed_the_search.contains(&Operation::GatherGemm));
    assert!(needed_the_search.contains(&Operation::GemmScatter));
}

/// Each operation that has GEMMs to cut, on each transport, whether the link or the GEMM is its limit.
fn varied_problems(rows: usize) -> Vec<Problem> {
    let mut problems = Vec::new();
    for operation in [
        Operation::GatherGemm,
        Operation::GemmScatter,
        Operation::GemmAllReduce,
    ] {
        for transport in [Transport::Copies, Transport::Multicast, Transport::Messages] {
            for (ranks, m, k) in [
                (1, 1024, 1024),
                (2, 8192, 8192),
                (4, 8192, 512),
                (4, 512, 8192),
            ] {
                let problem = Problem::bf16(operation, ranks / 2, ranks, rows, m, k);
                problems.push(Problem {
                    transport,
                    ..problem
                });
            }
        }
    }
    problems
}

#[test]
fn no_schedule_costs_less_than_its_lower_bound() {
    for problem in varied_problems(1024) {
        let groupings = match problem.transport {
            Transport::Messages => vec![whole(&problem), by_slot(&problem)],
            Transport::Copies | Transport::Multicast => every_grouping(&problem).collect(),
        };
        for gemms in groupings {
            for tail in every_tail(&problem) {
                let schedule = Schedule::of_library(gemms.clone(), tail);
                let least = lower_bound_us(&problem, &Hardware::H100, &schedule);
                let price = price_us(&problem, &Hardware::H100, &schedule);
                assert!(
                    least <= price + 1e-6,
                    "{schedule} takes {price} us, under {least} us, in {problem:?}"
                );
            }
        }
    }
}

#[test]
fn a_price_to_beat_hides_only_plans_that_do_not_beat_it() {
    for problem in [1024, 8192].into_iter().flat_map(varied_problems) {
        let (hardware, tails) = (Hardware::H100, agreed_tails(&problem, &Hardware::H100));
        let price_below = |to_beat| {
            let best = best_of_library(&problem, &hardware, &tails, to_beat);
            best.map(|plan| price_of(&plan, &hardware))
        };
        let price = price_below(f64::INFINITY).unwrap();
        assert!(price_below(1.01 * price).is_some(), "{problem:?}");
        assert_eq!(price_below(0.95 * price), None, "{problem:?}");
    }
}
