//! The `te-overlap` command.

mod doctor;
mod host_memory;
mod options;
mod output;
mod plan;
mod ranks;
mod rig;
mod run;
mod selftest;
mod soak;
#[cfg(test)]
mod tests;
mod verify;

use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser};

/// Tests, explains and times communication and GEMM overlap.
#[derive(Parser)]
#[command(name = "te-overlap", version)]
enum Command {
    Selftest(selftest::Args),
    Soak(soak::Args),
    Doctor(doctor::Args),
    Plan(plan::Args),
    Verify(verify::Args),
    Bench(Box<te_overlap_bench::Args>),
    Run(run::Args),
}

/// As in the variables, the case of a choice does not count.
fn parse() -> Command {
    let in_any_case = |option: Arg| {
        let has_choices =
            option.get_action().takes_values() && !option.get_possible_values().is_empty();
        option.ignore_case(has_choices)
    };
    let command = Command::command().mut_subcommands(|subcommand| subcommand.mut_args(in_any_case));
    Command::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

fn main() -> ExitCode {
    let outcome = match parse() {
        Command::Selftest(args) => selftest::run(&args),
        Command::Soak(args) => soak::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Bench(args) => te_overlap_bench::run(*args),
        Command::Run(args) => run::run(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("te-overlap: {error:#}");
        ExitCode::FAILURE
    })
}
