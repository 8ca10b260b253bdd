//! Whole layers.

use std::process::ExitCode;

use serde_json::{Value, json};

use crate::{Build, assert_contains, assert_has, command, succeed};

const ONE_LAYER: &str = "--whole-layers --only megatron-lm --dtype bf16";

fn conditions(rows: &[Value]) -> Vec<String> {
    let keys = ["load", "mode", "connections", "link_gbps"];
    let of = |row: &Value| keys.map(|key| row[key].to_string()).join(" ");
    rows.iter().map(|row| of(row).replace('"', "")).collect()
}

#[test]
fn a_default_run_builds_each_layer_once_for_five_conditions() {
    let build = Build::with_faults(&[]);
    let rows = build.run(ONE_LAYER, ExitCode::SUCCESS);
    assert_eq!(
        conditions(&rows),
        [
            "sustained eager 1 370.0",
            "rested eager 1 370.0",
            "rested eager 8 370.0",
            "sustained graph 1 370.0",
            "sustained eager 1 160.0",
        ]
    );
    let log = build.read("log");
    assert_eq!(log.matches(": layer {").count(), 2 * 4);
    // Three contenders have buffers, which are made anew for the slower link.
    assert_eq!(log.matches(": buffers {").count(), 3 * 3);
    assert!(
        !log.lines()
            .any(|line| line.starts_with('8') && line.contains("sustained"))
    );

    // Sustained steps have a mean, and rested ones a median.
    assert_has(
        &rows[0],
        json!({
            "suite": "layer", "recipe": "megatron-lm", "floor_us": 10500.0, "no_overlap_us": 14500.0,
            "te_us": 13700.0, "te_best_us": 12600.0, "ours_us": 11500.0, "ours_cpu_us": 7000.0,
            "no_overlap_bytes": 1000, "te_best_bytes": 2000, "ours_bytes": 3000, "notes": [],
        }),
    );
    assert_has(
        &rows[1],
        json!({"ours_us": 11000.0, "ours_linears_cpu_us": 1100.0, "te_best_linears_cpu_us": 1210.0}),
    );
    let options = &rows[0]["te_best_options"];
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
fn conditions_that_are_given_are_all_combined() {
    let rows = succeed(&format!(
        "{ONE_LAYER} --connections 1,8,32 --mode eager,graph"
    ));
    let mut conditions = conditions(&rows);
    conditions.sort();
    let expected = [
        "eager 1", "eager 32", "eager 8", "graph 1", "graph 32", "graph 8",
    ];
    assert_eq!(
        conditions,
        expected.map(|it| format!("sustained {it} 370.0"))
    );
}

#[test]
fn a_users_model_reaches_the_workers() {
    let build = Build::with_faults(&[]);
    let options = "--whole-layers --model mine:4096:14336:32:4 --ranks 2 --dtype fp8 --load rested";
    let rows = build.run(options, ExitCode::SUCCESS);
    assert_has(
        &rows[0],
        json!({"name": "mine", "ranks": 2, "tokens": 8192}),
    );
    let log = build.read("log");
    assert_contains(&log, r#""fp8":"tensorwise""#);
    assert_contains(
        &log,
        r#"{"ffn":14336,"heads":32,"hidden":4096,"kv_heads":4}"#,
    );
    // Its qkv: 32 + 4 + 4 heads of 128, on two ranks.
    assert_contains(&log, "shape ring AG 2 fp8 8192 2560 4096 TN");
}

/// Stock TE's bulk overlap is faster there, and wrong.
#[test]
fn with_frozen_weights_stock_te_scatters_beside_the_dgrad() {
    let build = Build::with_faults(&[]);
    let row = &build.run(
        "--whole-layers --only lora --load rested",
        ExitCode::SUCCESS,
    )[0];
    let options = &row["te_best_options"];
    assert_has(&options["qkv_dgrad"], json!({"method": "ring_exchange"}));
    assert_has(options, json!({"qkv_wgrad": null}));
    let log = build.read("log");
    let layers = log.lines().filter(|line| line.contains(": layer {"));
    let scattering = layers.filter(|line| line.contains(r#""scatter_with_dgrad":true"#));
    assert_eq!(
        Vec::from_iter(scattering.map(|line| &line[..7])),
        ["1 stock"; 2]
    );
}

#[test]
fn tuned_te_is_never_slower_than_its_defaults() {
    let build = Build::with_faults(&[]);
    std::fs::write(build.path("tuned_us"), "15000").unwrap();
    let row = &build.run(&format!("{ONE_LAYER} --mode eager"), ExitCode::SUCCESS)[0];
    assert_has(row, json!({"te_best_us": 13700.0}));
    assert_has(
        &row["te_best_options"]["fc2_dgrad"],
        json!({"aggregate": false}),
    );
}

#[test]
fn a_contender_that_fails_or_is_not_what_it_should_be_costs_its_own_figure() {
    for (fault, missing, cause) in [
        ("ours*: layer*=crash", "ours_us", "te-overlap: `layer`"),
        (
            r#"*"overlap":false*: layer*=crash"#,
            "floor_us",
            "no overlap",
        ),
        (
            "*: prepare serial*={}",
            "no_overlap_us",
            "past the modelled link",
        ),
        ("stock*: rested call 3*=crash", "te_best_us", "the search"),
        ("ours*: prepare*={}", "ours_us", "did not reach"),
        (
            r#"ours*: prepare*={"counted":9,"collectives":1}"#,
            "ours_us",
            "did not overlap all",
        ),
    ] {
        let options = format!("{ONE_LAYER} --mode eager");
        let layer = &Build::with_faults(&[fault]).run(&options, ExitCode::FAILURE)[0];
        assert_has(layer, json!({missing: null, "te_us": 13700.0}));
        assert_contains(&layer["errors"], cause);
    }
}

#[test]
fn a_block_under_dtensor_is_compared_eager_with_eager_and_compiled_with_compiled() {
    let build = Build::with_faults(&["stock*ranks\":4*: prepare call 1*=crash"]);
    let rows = build.run("--whole-layers --dtensor --samples 1", ExitCode::FAILURE);
    let kinds = Vec::from_iter(rows.iter().map(|row| json!([row["ranks"], row["batch"]])));
    assert_eq!(json!(kinds), json!([[4, 1], [4, 2], [8, 1], [8, 2]]));
    assert_has(&rows[0], json!({"reordered_us": null, "ours_us": 11500.0}));
    assert_contains(&rows[0]["errors"], "async-TP with reordering");
    assert_has(
        &rows[3],
        json!({
            "suite": "dtensor", "connections": 8, "load": "sustained", "no_overlap_us": 14500.0,
            "pipeline_us": 13500.0, "reordered_us": 12500.0, "ours_us": 11500.0,
            "ours_compiled_us": 10500.0, "errors": [],
        }),
    );
}
