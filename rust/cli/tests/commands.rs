//! The command as a user runs it, with real ranks on the host device.

use std::fs;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

/// Words before the subcommand are environment variables, as in a shell.
fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_te-overlap"));
    command.env_clear().env("TE_OVERLAP_DEVICE", "host");
    let words = line.split_whitespace();
    command.envs(words.clone().map_while(|it| it.split_once('=')));
    command.args(words.skip_while(|it| it.contains('=')));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

#[track_caller]
fn passes(line: &str) -> String {
    let output = command(line).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        text(&output)
    );
    text(&output)
}

#[test]
fn selftest_covers_every_operation_and_type() {
    let table = passes(
        "selftest --ranks 3 --tokens 30 --hidden 17 --ffn 15 --calls 18 --dtype bf16,fp16,fp32,e4m3,e5m2",
    );
    // Ten lines for each type, and a bulk reduce-scatter in each.
    assert_eq!(table.matches(" exact\n").count(), 55, "{table}");
    assert!(table.contains("no GPU is used") && table.contains("shared by descriptor"));
}

#[test]
fn selftest_runs_alone_and_with_multicast() {
    let small = "--tokens 16 --hidden 8 --calls 3";
    assert!(passes(&format!("selftest --ranks 1 {small}")).contains("with no peer"));
    let table = passes(&format!(
        "TE_OVERLAP_MULTICAST=1 TE_OVERLAP_SHARING=fabric selftest --ranks 4 {small}"
    ));
    assert!(
        table.contains("with multicast") && table.contains("no fabric"),
        "{table}"
    );
}

#[test]
fn selftest_is_exact_on_the_neighbour_ring() {
    let table = passes(
        "TE_OVERLAP_ALL_GATHER=ring TE_OVERLAP_LINK_GBPS=0.01 selftest --ranks 5 --tokens 55 \
         --hidden 128 --ffn 15 --op mlp,ring-ag,bulk-ag,external-ag --dtype bf16,e4m3",
    );
    assert_eq!(table.matches(" exact\n").count(), 12, "{table}");
}

#[test]
fn selftest_takes_all_as_an_operation() {
    let small = "selftest --tokens 4 --hidden 8 --ffn 4 --calls 1";
    let by_default = passes(small);
    assert_eq!(by_default.matches(" exact\n").count(), 12, "{by_default}");
    for operations in ["all", "mlp,all"] {
        assert_eq!(passes(&format!("{small} --op {operations}")), by_default);
    }
}

#[test]
fn a_size_that_no_operation_uses_needs_no_memory() {
    passes("selftest --op external-ag --ffn 1073741824 --tokens 4 --calls 1");
}

#[test]
fn a_short_soak_is_exact_and_flat() {
    let report = passes("soak --ranks 3 --calls 1500 --seed 7");
    assert!(
        report.contains("1500 of 1500") && report.contains(", 0 wrong"),
        "{report}"
    );
    assert_eq!(report.matches(", flat").count(), 3, "{report}");
    assert!(passes("soak --calls 5 --objects 2").contains("not checked"));
}

#[test]
fn bad_input_is_refused_by_name() {
    let cases = [
        ("selftest --ranks 0", "--ranks"),
        ("selftest --ranks 257", "--ranks"),
        ("selftest --ranks 3 --tokens 64", "--tokens is 64"),
        ("selftest --hidden 0", "--hidden"),
        ("selftest --dtype int8", "--dtype"),
        (
            "selftest --tokens 1000000000 --hidden 1000000000",
            "out of memory",
        ),
        (
            "selftest --ffn 1073741824",
            "lower --tokens, --hidden, --ffn",
        ),
        ("selftest --hidden 1073741824", "GiB of host memory"),
        (
            "selftest --tokens 1073741824 --op ring-rs --hidden 1 --ffn 2048",
            "GiB of host memory",
        ),
        (
            "selftest --tokens 1073741824 --hidden 8192 --op external-ag",
            "GiB of host memory",
        ),
        ("soak --objects 1073741824 --ranks 16", "lower --objects"),
        ("UB_TIMEOUT=soon selftest", "UB_TIMEOUT is"),
        (
            "CUDA_VISIBLE_DEVICES= selftest --device cuda",
            "no usable GPU",
        ),
        (
            "TE_OVERLAP_SHARING=off TE_OVERLAP_BACKEND=userbuffers soak",
            "ranks 0, 1 failed",
        ),
        ("doctor --ranks 1", "at least 2"),
        ("plan --op ring-ag --rank 8", "no --rank 8"),
        ("plan --op ring-ag --link-gbps nan", "--link-gbps"),
        ("plan --op ring-ag --svg /nonexistent/a.svg", "cannot write"),
        ("verify --machine h800 --link-gbps 9", "cannot be used with"),
        ("verify --ffn 9", "--ffn is 9"),
        ("soak --as-rank 0", "parent process cannot be reached"),
    ];
    for (line, words) in cases {
        let output = command(line).output().unwrap();
        let refused = matches!(output.status.code(), Some(1 | 2));
        assert!(
            refused && text(&output).contains(words),
            "{line}: {}",
            text(&output)
        );
    }
}

/// A field of `/proc/PID/status`.
fn status(pid: Pid, field: &str) -> Option<String> {
    let all = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    all.lines()
        .find_map(|it| Some(it.strip_prefix(field)?.trim().into()))
}

#[track_caller]
fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(60) {
        if let Some(found) = probe() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    panic!("it did not happen within a minute");
}

/// A long soak, and its three ranks once they are making calls.
fn long_soak(options: &str) -> (Child, Vec<Pid>) {
    let line = format!("soak --ranks 3 --calls 100000000 --seconds 120 {options}");
    let parent = command(&line).spawn().unwrap();
    let id = parent.id().to_string();
    let ranks = eventually(|| {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let pids =
            entries.filter_map(|it| it.file_name().to_str()?.parse().ok().map(Pid::from_raw));
        let busy =
            |pid| status(pid, "Threads:").is_some_and(|it| it.parse().is_ok_and(|it: u32| it > 10));
        let own = pids.filter(|&it| status(it, "PPid:").as_ref() == Some(&id) && busy(it));
        Some(own.collect::<Vec<_>>()).filter(|it| it.len() == 3)
    });
    (parent, ranks)
}

fn has_ended(pid: &Pid) -> bool {
    status(*pid, "State:").is_none_or(|it| it.starts_with('Z'))
}

#[test]
fn a_rank_that_dies_or_stalls_is_reported_and_none_is_left() {
    let cases = [
        (Signal::SIGKILL, "", "SIGKILL"),
        (
            Signal::SIGSTOP,
            "--timeout 5",
            "nothing has been heard from",
        ),
    ];
    for (signal, options, words) in cases {
        let (parent, ranks) = long_soak(options);
        kill(ranks[1], signal).unwrap();
        let output = parent.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(text(&output).contains(words), "{}", text(&output));
        assert!(ranks.iter().all(has_ended));
    }
}

#[test]
fn ranks_do_not_outlive_a_killed_parent() {
    let (mut parent, ranks) = long_soak("");
    // A stopped rank cannot notice by itself.
    kill(ranks[0], Signal::SIGSTOP).unwrap();
    parent.kill().unwrap();
    parent.wait().unwrap();
    eventually(|| ranks.iter().all(has_ended).then_some(()));
}

/// Whether the doctor is content, and its report.
fn doctor(variables: &str, options: &str) -> (bool, Value) {
    let output = command(&format!("{variables} doctor --json {options}"))
        .output()
        .unwrap();
    (
        output.status.success(),
        serde_json::from_slice(&output.stdout).unwrap(),
    )
}

fn check<'a>(report: &'a Value, name: &str) -> [&'a str; 2] {
    let checks = report["checks"].as_array().unwrap();
    let check = checks.iter().find(|it| it["name"] == name).unwrap();
    assert_eq!(check["status"] == "ok", check["remedy"].is_null());
    ["status", "detail"].map(|it| check[it].as_str().unwrap())
}

#[test]
fn doctor_tries_each_way_and_explains_the_path() {
    let variables = "TE_OVERLAP_SHARING=fabric UB_TIMEOUT=2min TE_OVERLAP_GEMM=library";
    let (content, report) = doctor(variables, "");
    assert!(content, "{report}");
    assert_eq!(check(&report, "descriptor handles")[0], "ok");
    assert_eq!(check(&report, "multicast")[0], "ok");
    assert_eq!(check(&report, "fabric handles")[0], "absent");
    let path = check(&report, "path")[1];
    assert!(
        path.contains("shared by descriptor") && path.contains("not fabric: "),
        "{path}"
    );
    assert_eq!(report["settings"]["UB_TIMEOUT"], "120s");
    assert_eq!(report["settings"]["TE_OVERLAP_GEMM"], "library");
    assert_eq!(report["settings"]["TE_OVERLAP_COST_MODEL"], "by GPU");
    assert!(passes("UB_SKIPMC=1 doctor").contains("UB_SKIPMC forbids it"));
}

#[test]
fn doctor_fails_on_a_problem() {
    let cases = [
        ("TE_OVERLAP_LOG=loud", "", "settings"),
        (
            "TE_OVERLAP_SHARING=off TE_OVERLAP_BACKEND=userbuffers",
            "",
            "path",
        ),
        ("CUDA_VISIBLE_DEVICES=", "--device auto", "driver"),
        ("", "--te /nonexistent", "library for TE"),
    ];
    for (variables, options, name) in cases {
        let (content, report) = doctor(variables, options);
        assert!(!content && check(&report, name)[0] == "problem", "{report}");
    }
}

#[test]
fn a_slow_link_becomes_the_floor_of_a_plan() {
    // Seven slots of 1024 x 8192 in bf16 at 10 GB/s.
    let plan = passes("plan --op ring-ag --ranks 8 --rank 3 --link-gbps 10");
    assert!(
        plan.contains("rank 3 of 8") && plan.contains("floor   11744.1 us"),
        "{plan}"
    );
}

#[test]
fn a_plan_follows_the_machines_links_and_the_users_choice() {
    let plan = |options| passes(&format!("plan --op ring-ag --rank 3 {options}"));
    let ring = plan("--machine pcie-two-sockets");
    assert!(
        ring.contains("10.5 GB/s, or 24 round") && ring.contains("-> buffer@2["),
        "{ring}"
    );
    assert!(!plan("--machine pcie-two-sockets --all-gather direct").contains("-> buffer@2["));
    assert_eq!(plan("--machine h100-sxm"), plan(""));
    passes("verify --machine bridged-pairs --op ring-ag,all-reduce");
}

#[test]
fn the_timeline_has_a_bar_for_each_step_that_takes_time() {
    let file = NamedTempFile::new().unwrap().into_temp_path();
    for op in [
        "ring-ag",
        "ring-rs",
        "pipeline-rs",
        "bulk-ag",
        "bulk-rs",
        "external-ag",
        "all-reduce",
    ] {
        for options in [
            "--ranks 1",
            "--ranks 5 --dtype e4m3 --transport nccl --cuts finest",
        ] {
            let mut command = command(&format!("plan --op {op} {options} --svg"));
            let (plan, svg) = (
                text(&command.arg(&file).output().unwrap()),
                fs::read_to_string(&file).unwrap(),
            );
            let steps = plan.lines().skip(4).take_while(|it| !it.is_empty());
            let marks = ["start", "yield", "finish"];
            let working = steps.filter(|it| !marks.iter().any(|mark| it.ends_with(mark)));
            assert_eq!(svg.matches("<title>").count(), working.count(), "{plan}");
            assert!(svg.contains(">floor ") && !svg.contains("NaN"), "{svg}");
        }
    }
}

#[test]
fn the_timeline_names_the_peers_of_a_batch_of_fetches() {
    let file = NamedTempFile::new().unwrap().into_temp_path();
    let mut command = command("plan --op bulk-ag --ranks 4 --svg");
    assert!(command.arg(&file).status().unwrap().success());
    let svg = fs::read_to_string(&file).unwrap();
    assert!(svg.contains(">from 1, 2, 3<"), "{svg}");
}

#[test]
fn verify_checks_every_operation_on_every_transport() {
    for options in [
        "--ranks 1",
        "--ranks 6",
        "--ranks 3 --dtype e5m2 --cuts finest",
    ] {
        assert_eq!(
            passes(&format!("verify {options}"))
                .matches(" ok\n")
                .count(),
            18
        );
    }
}

#[test]
fn the_case_of_a_choice_does_not_count() {
    assert_eq!(
        passes("plan --op ring-ag --dtype BF16"),
        passes("plan --op RING-AG --dtype bf16")
    );
}

#[test]
fn sizes_that_are_left_out_follow_the_ranks() {
    let table = passes("selftest --ranks 3 --op external-ag --calls 1");
    assert!(table.contains("384 tokens, hidden 256, ffn 384"), "{table}");
    assert_eq!(
        passes("plan --op ring-ag --ranks 4"),
        passes("plan --op ring-ag --ranks 4 --tokens 4096 --ffn 14336")
    );
}
