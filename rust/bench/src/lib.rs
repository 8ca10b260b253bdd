//! `te-overlap bench`: times te-overlap beside stock Transformer Engine (TE).
//!
//! The samples come from worker processes (`cpp/bench`), which drive TE's C++ classes. This crate
//! decides what they measure and in which order, and reports it. `docs/benchmarks.md` has the method.
//!
//! ```text
//! cases -> sweep -> row (search, check) -> contender -> team of workers
//!            |
//!         records -> JSON lines, report, chart
//! ```
#![forbid(unsafe_code)]

mod args;
mod cases;
mod chart;
mod check;
mod contender;
mod error;
mod memory;
mod pace;
mod record;
mod report;
mod row;
mod search;
mod stats;
mod summary;
mod sweep;
mod table;
mod team;

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::ExitCode;

pub use args::Args;
use error::Error;
use record::Record;
use table::Style;

/// Runs the benchmark, or reads a saved run, and prints the results.
///
/// The exit code is a failure if any figure is missing because a worker failed.
///
/// # Errors
///
/// An option is invalid, a file cannot be read or written, or no worker can start.
pub fn run(args: Args) -> Result<ExitCode, Box<dyn std::error::Error>> {
    let print_line = |record: &Record| -> Result<(), Error> {
        if args.json {
            writeln!(io::stdout(), "{}", record.to_line()).map_err(Error::Stdout)?;
        }
        Ok(())
    };
    let records = if let Some(path) = &args.from {
        let records = record::load(path)?;
        records.iter().try_for_each(print_line)?;
        records
    } else {
        measure(&args, print_line)?
    };

    if !args.json && !args.quiet {
        let style = if args.markdown {
            Style::Markdown
        } else {
            Style::Plain
        };
        write!(io::stdout(), "{}", report::render(&records, style)).map_err(Error::Stdout)?;
    }
    if let Some(path) = &args.svg {
        fs::write(path, chart::render(&records)).map_err(Error::file("write", path))?;
    }
    let complete = records.iter().all(|record| record.errors().is_empty());
    Ok(ExitCode::from(u8::from(!complete)))
}

/// Each record goes out as soon as it exists, so a run that is cut short keeps what it has.
fn measure(
    args: &Args,
    print_line: impl Fn(&Record) -> Result<(), Error>,
) -> Result<Vec<Record>, Error> {
    let sweep = sweep::Sweep::new(args)?;
    let mut saved = match &args.save {
        Some(path) => Some((
            File::create(path).map_err(Error::file("write", path))?,
            path,
        )),
        None => None,
    };
    let mut records = Vec::new();
    sweep.run(&mut |record| {
        if let Some((file, path)) = &mut saved {
            writeln!(file, "{}", record.to_line()).map_err(Error::file("write", path))?;
        }
        print_line(&record)?;
        records.push(record);
        Ok(())
    })?;
    Ok(records)
}
