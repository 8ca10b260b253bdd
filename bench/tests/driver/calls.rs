//! Single calls.

use std::fs;
use std::process::ExitCode;

use serde_json::json;

use crate::{Build, ONE_ROW, assert_contains, assert_has, command, succeed};

#[test]
fn a_row_holds_medians_and_the_slower_rank() {
    assert_has(
        &succeed(ONE_ROW)[0],
        json!({
            "suite": "ring", "name": "a", "op": "AG", "ranks": 8, "dtype": "bf16", "tokens": 8000,
            "m": 6256, "k": 8000, "connections": 1, "link": "modelled", "link_gbps": 370.0,
            "gemm_us": 1000.0, "link_us": 100.0, "te_us": 1500.0, "ours_us": 1100.0,
            "no_overlap_us": 1100.0, "no_overlap_cpu_us": 10.0, "load": "rested", "notes": [],
            "te_cpu_us": 200.0, "ours_cpu_us": 50.0, "samples": 15, "predicted_us": 1210.0,
            "best_us": null,
        }),
    );
}

#[test]
fn the_default_is_three_suites_at_two_connection_counts() {
    let build = Build::with_faults(&[]);
    let rows = build.run("--samples 1", ExitCode::SUCCESS);
    for connections in [8, 1] {
        let count = |suite| {
            let rows = rows.iter().filter(|row| row["connections"] == connections);
            rows.filter(|row| row["suite"] == suite).count()
        };
        assert_eq!(["ring", "pipeline", "bulk"].map(count), [16, 6, 12]);
        let request =
            format!("{connections} stock 0 ring RS 8 fp8 8192 8192 3584 TN forward: rested");
        assert_contains(build.read("log"), &request);
    }
}

#[test]
fn the_held_out_rows_are_valid_and_new() {
    let rows = succeed("--set standard,held-out --suite ring --connections 1 --samples 1");
    let shapes = rows
        .iter()
        .map(|r| format!("{} {} {} {}", r["m"], r["k"], r["tokens"], r["dtype"]));
    assert_eq!(shapes.collect::<std::collections::HashSet<_>>().len(), 28);
}

#[test]
fn contenders_take_turns_after_a_rest() {
    let build = Build::with_faults(&[]);
    build.run(&format!("{ONE_ROW} --mode graph"), ExitCode::SUCCESS);
    let log = build.read("log");
    // The search among TE's four options comes first.
    let turns = log.lines().filter(|line| line.ends_with(" 3 1000")).skip(4);
    let gemm: Vec<bool> = turns.map(|line| line.contains("rested gemm")).collect();
    // Two ranks of te-overlap, TE's default and two finalists, the GEMM, the link and both together.
    let mut places: Vec<_> = gemm.chunks(8).map(|r| r.iter().position(|&s| s)).collect();
    assert_eq!(places.len(), 5);
    places.sort_unstable();
    places.dedup();
    assert!(places.len() >= 3 && !places.contains(&None), "{places:?}");
    assert!(log.contains("prepare call 3 graph") && !log.contains("call 0 eager"));
}

#[test]
fn a_search_finds_the_best_and_lists_every_candidate() {
    let row = &succeed(&format!("{ONE_ROW} --search"))[0];
    assert_has(
        row,
        json!({"ours_us": 1100.0, "schedule": "plan 0", "best_us": 1070.0, "best_schedule": "plan 2"}),
    );
    assert_eq!(row["candidates"].as_array().unwrap().len(), 8);
    assert_has(
        &row["candidates"][6],
        json!({"rank": 5, "index": 2, "predicted_us": 1177.0, "measured_us": 1070.0, "samples": 15}),
    );
}

#[test]
fn each_link_speed_reaches_the_workers() {
    let build = Build::with_faults(&[]);
    let rows = build.run(&format!("{ONE_ROW} --link-gbps 160,750"), ExitCode::SUCCESS);
    assert_has(&rows[1], json!({"link_gbps": 750.0}));
    for request in ["model-link 160", "model-link 750"] {
        assert_eq!(build.read("log").matches(request).count(), 3);
    }
}

#[test]
fn a_contender_that_finds_copies_slower_times_them_again_but_not_for_ever() {
    let build = Build::with_faults(&[r#"stock*model-link*={"copy_gbps":46}"#]);
    let many_rows = format!("{ONE_ROW} --tokens 800,1600,2400,3200,4000,4800");
    let rows = build.run(&many_rows, ExitCode::SUCCESS);
    assert_contains(&rows[0]["notes"], "did not keep");
    let log = build.read("log");
    let timings = |kind| {
        let requests = log.lines().filter(|line| line.contains("model-link"));
        requests.filter(|line| line.contains(kind)).count()
    };
    assert_eq!((timings("ours"), timings("stock")), (2, 1 + 5));
}

#[test]
fn a_link_that_is_too_fast_or_too_slow_is_noted() {
    // Seven copies are due to take 100 µs, and their starts up to 25 more.
    for (us, is_noted) in [(90, true), (120, false), (140, true)] {
        let fault = format!(r#"*: rested link*={{"gpu_us":[{us},{us},{us}]}}"#);
        let row = &Build::with_faults(&[&fault]).run(ONE_ROW, ExitCode::SUCCESS)[0];
        assert_eq!(row["notes"].to_string().contains("did not keep"), is_noted);
    }
}

#[test]
fn memory_is_the_growth_over_twelve_objects() {
    assert_has(
        &succeed(&format!("{ONE_ROW} --memory"))[0],
        json!({"suite": "memory", "te_bytes": 12 << 27, "ours_bytes": 12 << 27, "ours_us": null}),
    );
}

#[test]
fn a_failure_costs_one_contender_one_row() {
    for (action, cause) in [
        ("crash", "last words"),
        ("hang", "did not answer"),
        ("nonsense", "answered `nonsense`"),
        (r#"{"error":"out of memory"}"#, "out of memory"),
        ("{}", "samples are missing"),
    ] {
        let build = Build::with_faults(&[&format!("ours 5 * 16000 *: rested call 0 3 *={action}")]);
        let options = format!("{ONE_ROW} --tokens 16000,4000 --timeout 3");
        let rows = build.run(&options, ExitCode::FAILURE);
        assert_has(&rows[1], json!({"ours_us": null, "te_us": 3001.0}));
        assert_contains(&rows[1]["errors"], cause);
        assert_has(&rows[2], json!({"ours_us": 600.0, "errors": []}));
    }
}

#[test]
fn a_contender_that_keeps_failing_returns_for_the_next_suite() {
    let build = Build::with_faults(&["stock 0 ring *: open*=crash"]);
    let rows = build.run("--only GPT --connections 1 --samples 1", ExitCode::FAILURE);
    assert_contains(&rows[2]["errors"], "exit status: 3");
    assert_contains(&rows[3]["errors"], "left out");
    assert!(rows[3]["ours_us"].is_number() && rows[4]["te_us"].is_number());
}

#[test]
fn a_contender_that_is_not_what_it_should_be_gets_no_figures() {
    for (fault, missing, cause) in [
        (r#"stock*start*={"version":"1"}"#, "te_us", "a stock TE"),
        ("ours*start*={}", "ours_us", "did not replace"),
        ("ours 5*prepare call*={}", "ours_us", "did not reach"),
        (
            "stock*prepare call 2*={}",
            "te_us",
            "past the modelled link",
        ),
    ] {
        let row = &Build::with_faults(&[fault]).run(ONE_ROW, ExitCode::FAILURE)[0];
        assert_has(row, json!({missing: null, "gemm_us": 1000.0}));
        assert_contains(&row["errors"], cause);
    }
}

#[test]
fn rows_beyond_stock_te_are_measured_without_it() {
    let row = &succeed(&format!("{ONE_ROW} --ranks 16"))[0];
    assert_has(row, json!({"te_us": null, "ours_us": 640.0}));
    assert_contains(&row["notes"], "at most 8 ranks");
}

#[test]
fn real_ranks_bootstrap_together_and_the_slowest_counts() {
    assert_has(
        &succeed(&format!("{ONE_ROW} --real"))[0],
        json!({"link": "real", "ranks": 4, "ours_us": 2081.0, "agrees": true}),
    );
    let shared = succeed(&format!("{ONE_ROW} --real --ranks 8"));
    assert_has(&shared[0], json!({"link": "shared-gpu"}));
}

#[test]
fn a_real_result_that_differs_fails_the_run() {
    let build = Build::with_faults(&[r#"ours 2 *: result={"values":[1,-2]}"#]);
    let row = &build.run(&format!("{ONE_ROW} --real"), ExitCode::FAILURE)[0];
    assert_has(row, json!({"agrees": false}));
    assert_contains(&row["errors"], "differ on rank 2");
}

#[test]
fn a_saved_run_gives_the_same_chart() {
    let build = Build::with_faults(&[]);
    let [saved, first, again] = ["saved", "first", "again"].map(|name| build.path(name));
    build.run(
        &format!("{ONE_ROW} --memory --svg {first}"),
        ExitCode::SUCCESS,
    );
    assert_eq!(
        command(&format!("--from {saved} --svg {again}")),
        Ok(ExitCode::SUCCESS)
    );
    assert_eq!(build.read("first"), build.read("again"));
    assert_contains(build.read("again"), "1.14\u{d7} tuned TE's speed");

    fs::write(&saved, build.read("saved") + "{}").unwrap();
    assert_contains(command(&format!("--from {saved}")).unwrap_err(), "line 3");
}

#[test]
fn bad_options_are_refused_before_any_worker_starts() {
    let build = Build::with_faults(&[]);
    for (options, cause) in [
        ("--tokens 1001", "do not divide among 8 ranks"),
        ("--layer a:AG:100:64", "multiple of 8"),
        ("--layer a:RS:64:100", "the width 100"),
        ("--layer a:XX:64:64", "neither AG nor RS"),
        ("--layer a:AG:0:64", "not a positive size"),
        ("--only nothing", "no layer matches"),
        ("--link-gbps nan", "a number from 1"),
        ("--ranks 1", "2..=128"),
        ("--real --search", "cannot be used with"),
        ("--real --link-model harsh", "cannot be used with"),
        ("--link-model harsh --mode graph", "a graph cannot hold"),
        ("--all --only 70B", "cannot be used with"),
        ("--whole-layers --ranks 3", "8 key heads do not divide"),
        ("--whole-layers --tokens 1000", "a multiple of 64"),
        ("--whole-layers --dtype fp16", "bf16 and fp8"),
        ("--whole-layers --only GPT", "the whole layers are"),
        ("--whole-layers --model a:64:64", "expected NAME:HIDDEN"),
        (
            "--whole-layers --model a:4096:14336:36:8",
            "36 heads do not",
        ),
        (
            "--whole-layers --model a:4000:14336:32:8",
            "the hidden size",
        ),
        ("--whole-layers --model a:4096:14400:32:8", "the FFN's size"),
        (
            "--whole-layers --model a:4096:14336:32:16 --ranks 16",
            "2, 4 or 8",
        ),
        ("--model a:4096:14336:32:8", "--whole-layers"),
        ("--load sustained", "--whole-layers"),
        ("--suite torch --real", "only the ring"),
        ("--suite c --dtype fp8-block", "only comm-gemm"),
        ("--suite comm-gemm --tokens 32", "8 tokens on each rank"),
    ] {
        assert_contains(build.try_run(options).unwrap_err(), cause);
    }
    assert!(!fs::exists(build.path("log")).unwrap());
}

#[test]
fn a_run_that_cannot_start_says_why() {
    let build = Build::with_faults(&[r#"*start*={"error":"no GPU"}"#]);
    let error = build.try_run("").unwrap_err();
    assert_eq!(error.matches("no GPU").count(), 1, "{error}");
    fs::remove_file(build.path("libte_overlap_mirror.so")).unwrap();
    assert_contains(build.try_run("").unwrap_err(), "--build-dir");
}

#[test]
fn a_run_that_cannot_start_gives_each_distinct_cause() {
    let build = Build::with_faults(&[
        r#"stock*start*={"error":"no TE"}"#,
        r#"ours*start*={"error":"no library"}"#,
    ]);
    let error = build.try_run("").unwrap_err();
    for cause in ["no TE", "no library"] {
        assert_eq!(error.matches(cause).count(), 1, "{error}");
    }
}
