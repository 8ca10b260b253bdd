//! The `te-overlap` command.

use std::process::ExitCode;

use clap::Parser;

/// Tests, explains and times communication and GEMM overlap.
#[derive(Parser)]
#[command(name = "te-overlap", version)]
enum Command {
    /// Time te-overlap beside stock Transformer Engine
    Bench(Box<te_overlap_bench::Args>),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(args) => te_overlap_bench::run(*args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("te-overlap: {error}");
        ExitCode::FAILURE
    })
}
