//! Tuned TE, the backward layouts and the link's models.

use std::process::ExitCode;

use serde_json::json;

use crate::{Build, ONE_ROW, assert_contains, assert_has, succeed};

const SCATTER: &str = "--suite ring --connections 1 --layer a:RS:8192:49152 --tokens 8000";

#[test]
fn the_fastest_options_are_found_and_measured_afresh() {
    for real in ["", "--real --ranks 4 --tokens 4000"] {
        let rows = succeed(&format!("{ONE_ROW} {real}"));
        let row = rows.last().unwrap();
        assert!(row["te_best_us"].as_f64() < row["te_us"].as_f64().map(|us| 0.84 * us));
        assert_has(
            &row["te_best_options"],
            json!({"aggregate": true, "set_sm_margin": false}),
        );
        let trials = row["te_candidates"].as_array().unwrap().iter();
        let samples: Vec<_> = trials.map(|trial| &trial["samples"]).collect();
        assert_eq!(samples, [15, 15, 15, 3]);
    }
}

#[test]
fn the_pipeline_may_stand_in_for_the_ring() {
    assert_has(
        &succeed(SCATTER)[0]["te_best_options"],
        json!({"method": "pipeline", "num_sm": 24, "num_splits": 2}),
    );
}

#[test]
fn a_failure_in_the_search_costs_only_tes_figures() {
    let build = Build::with_faults(&["stock*: rested call 2*=crash"]);
    let row = &build.run(ONE_ROW, ExitCode::FAILURE)[0];
    assert_has(row, json!({"te_best_us": null, "ours_us": 1100.0}));
    assert_contains(&row["errors"], "stock TE: `rested call 2");
}

#[test]
fn backward_rows_reach_the_workers_with_their_layouts() {
    let build = Build::with_faults(&[]);
    let options = "--set backward --only fc1 --connections 1 --samples 1";
    let rows = build.run(options, ExitCode::SUCCESS);
    assert_has(
        &rows[2],
        json!({"set": "backward", "suite": "bulk", "layout": "NT"}),
    );
    let log = build.read("log");
    for shape in [
        "ring RS 8 bf16 8192 8192 7168 NN",
        "bulk AG 8 bf16 8192 7168 8192 NN",
        "bulk RS 8 bf16 8192 7168 8192 NT",
    ] {
        assert_contains(&log, &format!("shape {shape}"));
    }
    // TE's pipeline would cut a weight that is not transposed in the wrong direction.
    assert!(!log.contains("open 0 pipeline"));
}

#[test]
fn every_contender_gets_the_same_harsh_link() {
    let build = Build::with_faults(&[]);
    let rows = build.run(
        &format!("{ONE_ROW} --link-model plain,harsh"),
        ExitCode::SUCCESS,
    );
    assert_has(&rows[1], json!({"link_model": "harsh"}));
    for request in ["model-link 370 0 0 0 0 0", "model-link 370 0.35 1.1 20 1 0"] {
        assert_eq!(build.read("log").matches(request).count(), 3);
    }
}
