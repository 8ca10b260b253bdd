//! `te-overlap bench`: measures or loads records, and prints, saves and draws them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};

use crate::args::Args;
use crate::case::Suite;
use crate::error::Error;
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
pub fn run(args: Args) -> Result<ExitCode, Box<dyn std::error::Error>> {
    let print_line = |record: &Record| -> Result<(), Error> {
        if args.json {
            writeln!(io::stdout(), "{}", record.to_line()).map_err(Error::Stdout)?;
        }
        Ok(())
    };
    let records = if let Some(path) = &args.from {
        let records = saved::load(path)?;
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
        write!(io::stdout(), "{}", text::render(&records, style)).map_err(Error::Stdout)?;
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
    let parts = args.parts();
    let sweeps: Vec<Sweep> = parts.iter().map(Sweep::new).collect::<Result<_, _>>()?;
    let mut saved = match &args.save {
        Some(path) => Some((
            File::create(path).map_err(Error::file("write", path))?,
            path,
        )),
        None => None,
    };
    // It draws only on a terminal.
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}");
    let progress = ProgressBar::new(sweeps.iter().map(Sweep::rows).sum::<usize>() as u64)
        .with_style(style.expect("the template is valid"))
        .with_message("starting workers");
    progress.tick();
    let mut records = Vec::new();
    let mut keep = |record: Record| {
        if let Some((file, path)) = &mut saved {
            writeln!(file, "{}", record.to_line()).map_err(Error::file("write", path))?;
        }
        progress.suspend(|| print_line(&record))?;
        if let Record::Row(row) = &record {
            progress.inc(u64::from(row.case.suite != Suite::Memory));
            progress.set_message(Style::Plain.literal(&row.case.to_string()));
        }
        records.push(record);
        Ok(())
    };
    let result = sweeps.iter().try_for_each(|sweep| sweep.run(&mut keep));
    progress.finish_and_clear();
    result?;
    Ok(records)
}
