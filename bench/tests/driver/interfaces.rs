//! The interfaces other than TE's classes.

use std::process::ExitCode;

use serde_json::{Value, json};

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
    for (fault, missing, cause) in [
        ("stock*: open*=crash", "pipeline_us", "async-TP: `open 0"),
        (
            "stock*: prepare call*={}",
            "pipeline_us",
            "past the modelled link",
        ),
        ("ours 5*: prepare call*={}", "ours_us", "did not reach"),
    ] {
        let options = format!("{ONE_LAYER} --connections 8");
        let row = &Build::with_faults(&[fault]).run(&options, ExitCode::FAILURE)[0];
        assert_has(row, json!({missing: null, "gemm_us": 1000.0}));
        assert_contains(&row["errors"], cause);
    }
}

#[test]
fn every_interface_is_timed_on_a_small_and_a_large_input_beside_no_overlap() {
    let rows = succeed("--interfaces --samples 1");
    let (set_up, calls) = rows.split_last().unwrap();
    let kinds = |suite: &str, tokens: u32| {
        let rows = calls.iter();
        let rows = rows.filter(|row| row["suite"] == suite && row["tokens"] == tokens);
        let kind = |row: &Value| format!("{} {} {}", row["op"], row["dtype"], row["work"]);
        Vec::from_iter(rows.map(kind)).join(",").replace('"', "")
    };
    let plain = "AG bf16 null,RS bf16 null,AR bf16 null";
    for tokens in [256, 8192] {
        assert_eq!(kinds("c", tokens), plain);
        let blocks = plain.replace("bf16", "fp8-block");
        assert_eq!(kinds("comm-gemm", tokens), format!("{plain},{blocks}"));
        for op in ["AG", "RS", "AR"] {
            let works = format!("{op} bf16 null,{op} bf16 backward,{op} bf16 changing-lengths");
            assert_contains(kinds("torch", tokens), &works);
        }
    }
    for row in calls {
        assert!(row["ours_us"].is_number() && row["no_overlap_us"].is_number());
        assert_has(row, json!({"te_us": null, "connections": 8}));
    }
    // Twelve constructors, each as long as the slowest of four ranks takes.
    assert_has(
        set_up,
        json!({"suite": "memory", "link": "real", "te_us": 12036.0, "ours_us": 12036.0}),
    );
}
