//! Whole layers.

use std::fs;
use std::process::ExitCode;

use serde_json::json;

use crate::{Build, assert_contains, assert_has, command};

const ONE_LAYER: &str = "--whole-layers --only 70B --ranks 8 --dtype bf16 --samples 2";

#[test]
fn each_variant_has_its_time_and_tuned_te_is_the_fastest_setting() {
    let build = Build::with_faults(&[]);
    let layer = &build.run(ONE_LAYER, ExitCode::SUCCESS)[0];
    assert_has(
        layer,
        json!({
            "suite": "layer", "connections": 1, "floor_us": 10000.0, "no_overlap_us": 14000.0,
            "te_us": 13200.0, "te_best_us": 12100.0, "ours_us": 11000.0,
        }),
    );
    assert_has(
        &layer["te_settings"][1],
        json!({"name": "recipe", "measured_us": 12500.0}),
    );
    let options = &layer["te_best_options"];
    assert_has(&options["fc2_dgrad"], json!({"aggregate": true}));
    assert_has(
        &options["fc1_wgrad"],
        json!({"num_sm": 8, "set_sm_margin": false}),
    );

    let (saved, chart) = (build.path("saved"), build.path("chart"));
    assert_eq!(
        command(&format!("--from {saved} --svg {chart}")),
        Ok(ExitCode::SUCCESS)
    );
    assert_contains(build.read("chart"), ">1.10\u{d7} tuned TE's speed");
}

#[test]
fn the_bracket_holds_what_unpaced_calls_gain_on_the_link() {
    let build = Build::with_faults(&[]);
    fs::write(build.path("link_us"), "400").unwrap();
    let layer = &build.run(ONE_LAYER, ExitCode::SUCCESS)[0];
    // Both bulk calls of qkv take 321 µs. The pipeline of proj takes 256, around a GEMM of 171.
    let unpaced_us = 2.0 * (400.0 - 321.0) + (400.0 + 171.0 / 4.0 - 256.0);
    assert_has(&layer["te_settings"][0], json!({"unpaced_us": unpaced_us}));
}

#[test]
fn a_variant_that_fails_or_is_not_what_it_should_be_costs_its_own_figure() {
    for (fault, missing, cause) in [
        ("ours*: layer*=crash", "ours_us", "te-overlap: `layer`"),
        (r#"*: layer*"paced":false*=crash"#, "floor_us", "the floor"),
        ("stock*: use 3=crash", "te_best_us", "`use 3` with"),
        (
            r#"ours*: steps*={"gpu_us":[1],"cpu_us":[1],"counted":72}"#,
            "ours_us",
            "did not reach",
        ),
        (
            r#"ours*: steps*={"gpu_us":[1],"cpu_us":[1],"collectives":8}"#,
            "ours_us",
            "did not overlap all",
        ),
    ] {
        let layer = &Build::with_faults(&[fault]).run(ONE_LAYER, ExitCode::FAILURE)[0];
        assert_has(layer, json!({missing: null, "no_overlap_us": 14000.0}));
        assert_contains(&layer["errors"], cause);
    }
}
