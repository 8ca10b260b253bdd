//! Runs that users saved with `bench --save` must open whole in every later release.
//!
//! `run.jsonl` is in version 1 of the format. The benchmark's fake worker wrote it, so **its times are
//! made up, not measured**. `version-2.jsonl` has a line of each kind from a real run in version 2. So has
//! `real-layers.jsonl`, whose ranks shared a GPU. Never edit any of them to follow a change.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::NamedTempFile;

const RUN: &str = include_str!("run.jsonl");

fn command(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_te-overlap"));
    command.env_clear().env("TE_OVERLAP_DEVICE", "host");
    command.args(arguments).output().unwrap()
}

fn path_of(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

/// Runs `bench --from` on a file of these bytes.
fn open(bytes: &[u8], options: &[&str]) -> Output {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    command(&[&["bench", "--from", path_of(&file)], options].concat())
}

/// What is printed for a form of the saved run.
#[track_caller]
fn report(name: &str, bytes: &[u8], options: &[&str]) -> String {
    let output = open(bytes, options);
    assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{name}");
    // One of its rows records a worker's failure.
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stdout).unwrap()
}

fn records(lines: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap();
    lines.lines().map(parse).collect()
}

/// Later releases may add keys.
#[track_caller]
fn assert_kept(saved: &Value, read: &Value) {
    match (saved, read) {
        (Value::Object(saved), Value::Object(read)) => {
            for (key, value) in saved {
                assert_kept(
                    value,
                    read.get(key).unwrap_or_else(|| panic!("{key} is lost")),
                );
            }
        }
        (Value::Array(saved), Value::Array(read)) => {
            assert_eq!(saved.len(), read.len());
            saved
                .iter()
                .zip(read)
                .for_each(|(saved, read)| assert_kept(saved, read));
        }
        _ => assert_eq!(saved, read),
    }
}

#[test]
fn a_saved_run_opens_whole() {
    let read = report("whole", RUN.as_bytes(), &["--json"]);
    assert_kept(&records(RUN).into(), &records(&read).into());
}

#[test]
fn runs_with_whole_layers_and_async_tp_open_whole_and_are_drawn() {
    let (docs, chart) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs"),
        NamedTempFile::new().unwrap(),
    );
    let published = ["benchmark", "calls", "async-tp"]
        .map(|name| fs::read_to_string(format!("{docs}/{name}.jsonl")).unwrap());
    for run in published
        .iter()
        .map(String::as_str)
        .chain([include_str!("version-2.jsonl")])
    {
        let output = open(run.as_bytes(), &["--json", "--svg", path_of(&chart)]);
        assert!(output.status.success(), "{output:?}");
        let read = records(&String::from_utf8(output.stdout).unwrap());
        assert_kept(&records(run).into(), &read.into());
        assert!(fs::read_to_string(&chart).unwrap().contains("Llama-3 70B"));
    }
}

#[test]
fn real_layers_open_whole_and_say_that_ranks_shared_a_gpu() {
    let (run, chart) = (
        include_str!("real-layers.jsonl"),
        NamedTempFile::new().unwrap(),
    );
    // A user's options may have all the keys of a search's, and more.
    let own = run.replace(r#""aggregate":false"#, r#""aggregate":false,"use_ce":true"#);
    for run in [run, &own] {
        let read = String::from_utf8(open(run.as_bytes(), &["--json"]).stdout).unwrap();
        assert_kept(&records(run).into(), &records(&read).into());
    }
    let text = open(run.as_bytes(), &["--svg", path_of(&chart)]).stdout;
    for shown in [text, fs::read(&chart).unwrap()] {
        assert!(String::from_utf8_lossy(&shown).contains("the times mean nothing"));
    }
}

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes_of).collect()
}

#[test]
fn a_saved_run_survives_editors_powershell_and_jq() {
    let expected = report("plain", RUN.as_bytes(), &[]);
    let marked = format!("\u{feff}{}", RUN.replace('\n', "\r\n"));
    let indented: Vec<_> = records(RUN)
        .iter()
        .map(|record| format!("{record:#}"))
        .collect();
    for (name, bytes) in [
        ("utf-16le", utf16(&marked, u16::to_le_bytes)),
        ("utf-16be", utf16(&marked, u16::to_be_bytes)),
        ("utf-8-marked", marked.into_bytes()),
        ("indented", indented.join("\n\n").into_bytes()),
    ] {
        assert_eq!(report(name, &bytes, &[]), expected, "{name}");
    }
}

#[test]
fn a_layers_name_stays_text() {
    let run = RUN.replace("fc2", r"<b>*a*\n\u001b");
    let chart = NamedTempFile::new().unwrap();
    let plain = report("names", run.as_bytes(), &["--svg", path_of(&chart)]);
    let markdown = report("names", run.as_bytes(), &["--markdown"]);
    for (text, name) in [
        (plain, r"<b>*a*\n\u{1b}"),
        (markdown, r"| \<b>\*a\*\\n\\u{1b} |"),
        (fs::read_to_string(chart).unwrap(), r">&lt;b>*a*\n\u{1b} RS"),
    ] {
        assert!(text.contains(name) && !text.contains('\u{1b}'), "{text}");
    }
}

#[test]
fn a_damaged_run_is_refused_with_the_cause() {
    let latin1 = RUN.chars().map(|letter| u8::try_from(letter).unwrap());
    for (bytes, cause) in [
        (latin1.collect(), "save it as UTF-8"),
        (utf16(RUN, u16::to_le_bytes), "save it as UTF-8"),
        ("\u{feff}\n".into(), "it is empty"),
        (RUN[..RUN.len() - 9].into(), "line 14"),
        (format!("{RUN}\n{{}}\n").into(), "line 16: missing field"),
    ] {
        let output = open(&bytes, &[]);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains(cause), "no `{cause}` in {message}");
        assert!(output.stdout.is_empty() && !output.status.success());
    }
}
