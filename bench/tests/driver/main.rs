//! Runs the command against `fake-worker`, whose times are known.

mod calls;
mod interfaces;
mod real_layers;
mod tuned;
mod whole_layers;

use std::fs;
use std::os::unix::fs::symlink;
use std::process::ExitCode;

use clap::Parser;
use serde_json::Value;
use tempfile::TempDir;

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: te_overlap_bench::Args,
}

/// A row whose fake GEMM takes 1000 µs.
const ONE_ROW: &str = "--suite ring --connections 1 --layer a:AG:8000:50048 --tokens 8000";

/// A build directory with the fake worker in it.
struct Build(TempDir);

impl Build {
    fn with_faults(faults: &[&str]) -> Self {
        let build = Self(TempDir::new().unwrap());
        let fake = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fake-worker");
        symlink(fake, build.path("te-overlap-bench-worker")).unwrap();
        for library in [
            "libte_overlap.so",
            "libte_overlap_mirror.so",
            "libte_overlap_bench_peers.so",
        ] {
            fs::write(build.path(library), "").unwrap();
        }
        fs::create_dir(build.path("te-overlap-bench-pytorch")).unwrap();
        fs::write(build.path("te-overlap-bench-pytorch/__main__.py"), "").unwrap();
        fs::write(build.path("faults"), faults.join("\n")).unwrap();
        build
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn try_run(&self, options: &str) -> Result<ExitCode, String> {
        let (directory, saved) = (self.path(""), self.path("saved"));
        let python = self.path("te-overlap-bench-worker");
        command(&format!(
            "{options} --build-dir {directory} --python {python} --save {saved}"
        ))
    }

    /// The records of a run that must end with `code`.
    fn run(&self, options: &str, code: ExitCode) -> Vec<Value> {
        assert_eq!(self.try_run(options), Ok(code));
        let parse = |line| serde_json::from_str(line).unwrap();
        self.read("saved").lines().map(parse).collect()
    }
}

fn command(options: &str) -> Result<ExitCode, String> {
    let words = ["bench", "--quiet"]
        .into_iter()
        .chain(options.split_whitespace());
    let cli = Cli::try_parse_from(words).map_err(|error| error.to_string())?;
    te_overlap_bench::run(cli.args).map_err(|error| format!("{error:#}"))
}

fn succeed(options: &str) -> Vec<Value> {
    Build::with_faults(&[]).run(options, ExitCode::SUCCESS)
}

#[track_caller]
fn assert_has(record: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&record[key], value, "{key} of {record}");
    }
}

#[track_caller]
fn assert_contains(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "no `{part}` in `{text}`");
}
