//! PyTorch's async-TP.

use std::process::ExitCode;

use serde_json::json;

use crate::{Build, assert_contains, assert_has, command, succeed};

/// Its fake GEMM takes 1000 µs among 8 ranks, and 2001 among 4.
const ONE_LAYER: &str = "--async-tp --layer a:AG:8000:50048 --tokens 8000 --samples 3";

#[test]
fn an_all_gather_is_timed_with_and_without_its_rows_and_the_slower_rank_counts() {
    let build = Build::with_faults(&[]);
    let options = format!("{ONE_LAYER} --connections 8 --dtype bf16,fp8");
    let rows = build.run(&options, ExitCode::SUCCESS);
    let kinds = [("bf16", false), ("bf16", true), ("fp8", true)];
    assert_eq!(rows.len(), kinds.len());
    for (row, (dtype, returns_a)) in rows.iter().zip(kinds) {
        assert_has(
            row,
            json!({
                "suite": "async-tp", "dtype": dtype, "returns_a": returns_a, "gemm_us": 1000.0,
                "link_us": 100.0, "pipeline_us": 1500.0, "native_us": null, "ours_us": 1100.0,
            }),
        );
    }
    let (saved, chart) = (build.path("saved"), build.path("chart"));
    assert_eq!(
        command(&format!("--from {saved} --svg {chart}")),
        Ok(ExitCode::SUCCESS)
    );
}

#[test]
fn pytorchs_one_kernel_is_tried_where_it_is_offered_and_has_a_second_queue() {
    let rows = succeed(&format!("{ONE_LAYER} --ranks 4"));
    assert_has(&rows[0], json!({"connections": 8, "native_us": 2901.0}));
    assert_has(&rows[2], json!({"connections": 1, "native_us": null}));
}

#[test]
fn a_contender_that_fails_or_is_not_what_it_should_be_costs_its_own_figure() {
    let unpaced = r#"{"gpu_us":[1,1,1],"issued":4,"paced":27}"#;
    for (fault, missing, cause) in [
        ("stock*: open*=crash", "pipeline_us", "async-TP: `open 0 0`"),
        (
            &format!("stock*: time call*={unpaced}"),
            "pipeline_us",
            "went past the modelled link",
        ),
        (
            &format!("ours 5*: time call*={unpaced}"),
            "ours_us",
            "did not reach te-overlap",
        ),
    ] {
        let options = format!("{ONE_LAYER} --connections 8");
        let row = &Build::with_faults(&[fault]).run(&options, ExitCode::FAILURE)[0];
        assert_has(row, json!({missing: null, "gemm_us": 1000.0}));
        assert_contains(&row["errors"], cause);
    }
}
