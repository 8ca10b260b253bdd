//! Whole layers on real ranks. The fake machine has four GPUs, and each later rank is 10 µs slower.

use std::fs;
use std::process::ExitCode;

use serde_json::{Value, json};

use crate::{Build, assert_contains, assert_has, command};

const LAYER: &str = "--real --whole-layers --model mine:6144:18432:48:24";
const ONE_ROW: &str = "--ranks 2 --dtype bf16 --mode eager";

/// A fault that has the machine described so.
fn machine(reply: Value) -> String {
    format!("* machine: start*={reply}")
}

/// A fault that has te-overlap's rank 1 send these results.
fn results(output: Value, gradient: Value) -> String {
    let sketches = json!({"the output": output, "the input's gradient": gradient});
    format!("ours 1 *: result*={}", json!({"sketches": sketches}))
}

fn run(faults: &[&str], options: &str, code: ExitCode) -> Vec<Value> {
    Build::with_faults(faults).run(&format!("{LAYER} {options}"), code)
}

#[test]
fn a_default_run_takes_all_gpus_and_the_slowest_rank_counts() {
    let build = Build::with_faults(&[]);
    let rows = build.run(LAYER, ExitCode::SUCCESS);
    let kinds = Vec::from_iter(rows.iter().map(|row| json!([row["dtype"], row["mode"]])));
    assert_eq!(
        json!(kinds),
        json!([
            ["bf16", "eager"],
            ["bf16", "graph"],
            ["fp8", "eager"],
            ["fp8", "graph"]
        ])
    );
    for row in &rows {
        assert_has(
            row,
            json!({
                "suite": "layer", "link": "real", "ranks": 4, "load": "sustained", "connections": 1,
                "no_overlap_us": 14530.0, "te_us": 13730.0, "te_best_us": 12630.0,
                "ours_us": 11530.0, "floor_us": null, "agrees": true, "difference": 0.0,
                "ours_bytes": 3000, "notes": [],
            }),
        );
    }
    let options = &rows[3]["te_best_options"];
    assert_has(&options["fc2_dgrad"], json!({"aggregate": true}));
    assert_has(
        &options["fc2_fprop"],
        json!({"num_sm": 24, "num_splits": 2}),
    );
    assert_has(
        &options["qkv_wgrad"],
        json!({"num_sm": 8, "set_sm_margin": false}),
    );

    // Each worker starts once, and each layer has one search, as long as its longest list.
    let places = build.read("places");
    assert_eq!(places.lines().count(), 4 * 4);
    assert_contains(places, "ours 3/4 on GPU 3 \n");
    assert_eq!(build.read("log").matches(": calls 3").count(), 4 * 2 * 18);

    let (saved, chart) = (build.path("saved"), build.path("chart"));
    assert_eq!(
        command(&format!("--from {saved} --svg {chart}")),
        Ok(ExitCode::SUCCESS)
    );
    assert_contains(build.read("chart"), ">1.10\u{d7} tuned TE's speed");
}

#[test]
fn the_pip_package_needs_nothing_that_cmake_builds() {
    let build = Build::with_faults(&[]);
    fs::create_dir(build.path("lib")).unwrap();
    let library = build.path("lib/libte_overlap.so");
    fs::rename(build.path("libte_overlap.so"), &library).unwrap();
    fs::remove_file(build.path("libte_overlap_mirror.so")).unwrap();
    fs::remove_file(build.path("libte_overlap_bench_peers.so")).unwrap();
    let reply = json!({"gpus": 2, "library": library});
    fs::write(build.path("faults"), machine(reply)).unwrap();
    let rows = build.run(
        &format!("{LAYER} {ONE_ROW} --load rested"),
        ExitCode::SUCCESS,
    );
    assert_has(&rows[0], json!({"ours_us": 11000.0, "agrees": true}));
    assert_contains(
        build.try_run("--whole-layers").unwrap_err(),
        "pip package runs only",
    );
}

#[test]
fn ranks_that_share_the_only_gpu_say_so() {
    let build = Build::with_faults(&[&machine(json!({"gpus": 1}))]);
    let rows = build.run(&format!("{LAYER} {ONE_ROW}"), ExitCode::SUCCESS);
    assert_has(&rows[0], json!({"link": "shared-gpu", "ours_bytes": null}));
    assert_contains(
        build.read("places"),
        "stock 1/2 on GPU 0 te-overlap-bench-1",
    );
}

#[test]
fn results_may_differ_by_their_formats_rounding_and_no_more() {
    let (output, gradient) = (json!([[2, -2]]), json!([[3, 4], [4, -3]]));
    let near = results(output.clone(), json!([[3, 4], [4, -1.75]]));
    let rows = run(&[&near], "--ranks 2 --mode graph", ExitCode::FAILURE);
    assert_has(&rows[0], json!({"dtype": "bf16", "agrees": false}));
    assert_contains(
        &rows[0]["errors"],
        "te-overlap: on rank 1, the input's gradient differs from that of no overlap by 25%",
    );
    assert_has(
        &rows[1],
        json!({"agrees": true, "difference": 0.25, "errors": []}),
    );

    for (fault, cause) in [
        (
            results(json!([[2, -1.25]]), gradient.clone()),
            "the output differs",
        ),
        (results(output.clone(), json!([[4, -3], [3, 4]])), "by 141%"),
        (results(json!([[2, null]]), gradient), "not finite"),
        (results(output, json!([])), "missing"),
        ("ours 1 *: result*={}".to_owned(), "missing"),
    ] {
        let row = &run(
            &[&fault],
            "--ranks 2 --mode graph --dtype fp8",
            ExitCode::FAILURE,
        )[0];
        assert_has(row, json!({"agrees": false}));
        assert_contains(&row["errors"], cause);
    }
}

#[test]
fn a_wrong_result_of_stock_te_is_only_noted() {
    let fault = r#"stock 1 *: result call*={"sketches":{}}"#;
    let row = &run(&[fault], ONE_ROW, ExitCode::SUCCESS)[0];
    assert_has(row, json!({"agrees": true}));
    assert_contains(&row["notes"], "stock TE: on rank 1");
}

#[test]
fn a_rank_that_fails_or_hangs_costs_only_its_contenders_cell() {
    let cells = ["ours_us", "te_best_us", "te_us", "no_overlap_us"];
    for (fault, missing, cause) in [
        ("ours 1 *: prepare*eager=crash", "ours_us", "last words"),
        ("ours 0 *: sustained*=hang", "ours_us", "within --timeout"),
        ("ours 1 *: prepare*={}", "ours_us", "did not reach"),
        ("ours 1 *: result*=crash", "ours_us", "te-overlap: `result"),
        ("stock 1 *: calls*=crash", "te_best_us", "tuned TE: `calls"),
        ("stock * calls*={}", "te_best_us", "did not overlap"),
        (
            "stock 0 *: sustained serial*=crash",
            "no_overlap_us",
            "no overlap",
        ),
        (
            "stock *: result serial*={}",
            "no_overlap_us",
            "has sent none",
        ),
    ] {
        let timeout = if fault.ends_with("hang") { 3 } else { 60 };
        let options = format!("{ONE_ROW} --timeout {timeout}");
        let row = &run(&[fault], &options, ExitCode::FAILURE)[0];
        for cell in cells {
            assert_eq!(row[cell].is_null(), cell == missing, "{cell} of {row}");
        }
        assert_eq!(row["agrees"].is_null(), missing != "te_best_us", "{row}");
        assert_contains(&row["errors"], cause);
    }
}

#[test]
fn a_contender_that_has_failed_is_back_for_the_next_row() {
    let options = "--ranks 2 --dtype bf16 --mode graph,eager";
    let rows = run(
        &["* 1 *: prepare call 0 graph=crash"],
        options,
        ExitCode::FAILURE,
    );
    assert_has(
        &rows[0],
        json!({"ours_us": null, "te_us": null, "no_overlap_us": 14510.0}),
    );
    assert_has(
        &rows[1],
        json!({"te_best_us": 12610.0, "agrees": true, "errors": []}),
    );
}

#[test]
fn stock_te_is_left_out_where_it_cannot_overlap() {
    let isolated = r#"stock *: start ? 2={"card":"GPU","lacks_peer_access":true}"#;
    for (ranks, cause) in [(2, "reach each other's memory"), (3, "2, 4, 8")] {
        let options = format!("--ranks {ranks} --dtype bf16 --tokens 4800");
        for row in run(&[isolated], &options, ExitCode::SUCCESS) {
            assert_has(
                &row,
                json!({"te_us": null, "te_best_us": null, "agrees": true}),
            );
            assert_contains(&row["notes"], cause);
        }
    }
}

#[test]
fn a_users_options_replace_the_defaults_and_are_saved() {
    let ring = json!({"method": "ring_exchange", "use_ce": false});
    let own = json!({"fc1_dgrad": ring, "qkv_dgrad": ring});
    let build = Build::with_faults(&[&machine(json!({"gpus": 2, "ub_cfgs": own}))]);
    fs::write(build.path("tuned_us"), "15000").unwrap();
    let options = format!("{LAYER} {ONE_ROW} --tp-comm-overlap-cfg mine.yaml");
    let row = &build.run(&options, ExitCode::SUCCESS)[0];
    assert_has(row, json!({"te_options": own, "te_best_options": own}));
    let log = build.read("log");
    let kinds_that_got = |request: &str, part: &str| {
        let asked = log.lines().filter_map(|line| line.split_once(request));
        let got = asked.filter(|(_, text)| text.contains(part));
        let mut kinds = Vec::from_iter(got.filter_map(|(who, _)| who.split(' ').nth(1)));
        kinds.sort_unstable();
        kinds
    };
    let two_contenders = ["ours", "ours", "stock", "stock"];
    assert_eq!(
        kinds_that_got(": buffers", &own.to_string()),
        two_contenders
    );
    assert_eq!(
        kinds_that_got(": layer", r#"with_dgrad":true"#),
        two_contenders
    );
}

#[test]
fn gpus_without_fp8_get_the_other_rows() {
    let older = machine(json!({"gpus": 2, "lacks_fp8": true}));
    let rows = run(&[&older], "--mode eager", ExitCode::SUCCESS);
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| &row["dtype"])),
        ["bf16"]
    );
}

#[test]
fn bad_input_is_refused_before_any_rank_starts() {
    let file = "--tp-comm-overlap-cfg a.yaml";
    let with = |cfgs| json!({"gpus": 2, "ub_cfgs": cfgs});
    for (reply, options, cause) in [
        (json!({"gpus": 1}), "", "needs two GPUs"),
        (
            json!({"gpus": 4}),
            "--ranks 2,8",
            "8 ranks need 8 GPUs, and 4 are",
        ),
        (json!({"gpus": 7}), "", "24 key heads do not divide among 7"),
        (
            json!({"problem": "no GPU"}),
            "--ranks 5",
            "do not divide among 5",
        ),
        (
            json!({"problem": "it lacks megatron-core"}),
            "",
            "lacks megatron-core",
        ),
        (json!({"gpus": 2, "is_exclusive": true}), "", "compute mode"),
        (
            json!({"gpus": 2, "lacks_fp8": true}),
            "--dtype bf16,fp8",
            "FP8 needs",
        ),
        (json!({"gpus": 2}), "--dtensor", "only on a modelled link"),
        (json!({"gpus": 2}), "--link-gbps 100", "cannot be used with"),
        (with(json!(["qkv_fprop"])), file, "in a.yaml: expected each"),
        (
            with(json!({"qkv_frop": {}})),
            file,
            "no overlap \"qkv_frop\"",
        ),
        (
            with(json!({"fc1_dgrad": {"method": "pipeline"}})),
            file,
            "or for neither",
        ),
    ] {
        let build = Build::with_faults(&[&machine(reply)]);
        assert_contains(
            build.try_run(&format!("{LAYER} {options}")).unwrap_err(),
            cause,
        );
        assert!(!fs::exists(build.path("places")).unwrap());
    }
    let modelled = format!("--whole-layers --model a:4096:14336:32:8 {file}");
    assert_contains(command(&modelled).unwrap_err(), "--real");
}
