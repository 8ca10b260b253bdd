use clap::Parser;

use super::*;
use crate::{Args, case::Case, rows};

fn h100() -> Timings {
    serde_json::from_str(include_str!("../../data/h100-fit.jsonl")).unwrap()
}

/// A change to the cost model or the planners may move the fit a little. Beyond that, run
/// `te-overlap bench --from bench/data/h100-fit.jsonl` and put its constants into `Fit::H100`.
#[test]
fn the_built_in_constants_are_the_fit_of_the_saved_timings() {
    let timings = h100();
    assert_eq!(timings.check(), Ok(()));
    let (built_in, fitted) = (
        timings.errors_of(&Fit::H100),
        timings.errors_of(&timings.fit()),
    );
    assert!(
        built_in.gemms < 1.02 * fitted.gemms,
        "{built_in:?} {fitted:?}"
    );
    assert!(
        built_in.calls < 1.1 * fitted.calls,
        "{built_in:?} {fitted:?}"
    );
}

#[test]
fn another_gpus_constants_are_found_from_its_timings() {
    let other: Fit = "sm_gflops=2600,memory_gbps=1700,kernel_us=6,copy_us=8"
        .parse()
        .unwrap();
    let mut timings = Timings { sms: 108, ..h100() };
    timings.calls = timings.calls.into_iter().step_by(3).collect();
    let (gemms, calls) = (timings.gemm_ratios(&other), timings.call_ratios(&other));
    timings
        .gemms
        .iter_mut()
        .zip(gemms)
        .for_each(|(gemm, ratio)| gemm.us *= ratio);
    timings
        .calls
        .iter_mut()
        .zip(calls)
        .for_each(|(call, ratio)| call.us *= ratio);

    let fit = timings.fit();
    assert!(
        (fit.sm_gflops / other.sm_gflops - 1.0).abs() < 0.02,
        "{fit}"
    );
    assert!(
        (fit.overheads.copy_us / other.overheads.copy_us - 1.0).abs() < 0.1,
        "{fit}"
    );
    assert!(timings.errors_of(&fit).calls < 0.01, "{fit}");
}

#[test]
fn no_row_of_the_benchmark_has_a_weight_that_is_fitted_to() {
    let either_way = |m: usize, k: usize| [m.min(k), m.max(k)];
    let (saved, asked) = (h100(), [shapes::gemms(), shapes::calls()].concat());
    let mut fitted = Vec::from_iter(saved.gemms.iter().map(|gemm| either_way(gemm.m, gemm.k)));
    fitted.extend(saved.calls.iter().map(|call| either_way(call.m, call.k)));
    let weight = |case: &Case| either_way(case.m.unwrap() as usize, case.k.unwrap() as usize);
    fitted.extend(asked.iter().map(weight));

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        args: Args,
    }
    let every_set = "--set=standard,held-out,backward,link-bound";
    let args = Cli::parse_from(["bench", every_set]).args;
    for case in rows::calls::select(&args, &[]).unwrap() {
        assert!(!fitted.contains(&weight(&case)), "{case}");
    }
}

#[test]
fn timings_that_cannot_be_planned_are_refused() {
    let damages: [fn(&mut Timings); 5] = [
        |timings| timings.calls.clear(),
        |timings| timings.sms = 0,
        |timings| timings.gemms[0].us = 0.0,
        |timings| timings.calls[0].ranks = 0,
        |timings| timings.calls[0].rows += 8,
    ];
    for damage in damages {
        let mut timings = h100();
        damage(&mut timings);
        assert!(timings.check().is_err());
    }
}
