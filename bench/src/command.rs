//! `te-overlap bench`: measures or loads records, and prints, saves and draws them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::args::Args;
use crate::case::Suite;
use crate::measure::Sweep;
use crate::record::Record;
use crate::report::{Style, chart, text};
use crate::saved;

/// Runs the benchmark, or reads a saved run, and prints the results.
///
/// The exit code is a failure if any figure is missing because a worker failed.
///
/// # Errors
///
/// An option is invalid, a file cannot be read or written, or no worker can start.
pub fn run(args: Args) -> Result<ExitCode> {
    let print = |text: String| write!(io::stdout(), "{text}").context("cannot print the results");
    let print_line = |record: &Record| match args.json {
        true => print(record.to_line()),
        false => Ok(()),
    };
    let records = if let Some(path) = &args.from {
        let records = saved::load(path)?;
        records.iter().try_for_each(print_line)?;
        records
    } else {
        measure(&args, print_line)?
    };
    if args.markdown {
        print(text::render(&records, Style::Markdown))?;
    } else if !args.json && !args.quiet {
        print(text::render(&records, Style::Plain))?;
    }
    if let Some(path) = &args.svg {
        fs::write(path, chart::render(&records)).context(cannot_write(path))?;
    }
    let complete = records.iter().all(|record| record.errors().is_empty());
    Ok(ExitCode::from(u8::from(!complete)))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// A bar that shows only on a terminal, and vanishes when dropped. All subcommands use it.
pub fn progress(message: &'static str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}");
    let bar = ProgressBar::new(steps as u64).with_style(style.expect("the template is valid"));
    bar.set_message(message);
    bar.with_finish(ProgressFinish::AndClear)
}

/// Each record goes out as soon as it exists, so a run that is cut short keeps what it has.
fn measure(args: &Args, print_line: impl Fn(&Record) -> Result<()>) -> Result<Vec<Record>> {
    let parts = args.parts();
    let sweeps: Vec<Sweep> = parts.iter().map(Sweep::new).collect::<Result<_>>()?;
    let create = |path| File::create(path).context(cannot_write(path));
    let mut saved = args.save.as_deref().map(create).transpose()?;
    let progress = progress("starting workers", sweeps.iter().map(Sweep::rows).sum());
    let mut records = Vec::new();
    let mut keep = |record: Record| {
        if let (Some(file), Some(path)) = (&mut saved, &args.save) {
            write!(file, "{}", record.to_line()).context(cannot_write(path))?;
        }
        progress.suspend(|| print_line(&record))?;
        if let Record::Row(row) = &record {
            progress.inc(u64::from(row.case.suite != Suite::Memory));
            progress.set_message(Style::Plain.literal(&row.case.to_string()));
        }
        records.push(record);
        Ok(())
    };
    sweeps.iter().try_for_each(|sweep| sweep.run(&mut keep))?;
    Ok(records)
}
