//! `te-overlap soak`: a long, seeded mix of all operations, on streams that stall at random.

mod jitter;
mod objects;
mod usage;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use te_overlap::{Bootstrap, Result};

use crate::host_memory;
use crate::options::positive;
use crate::output::{self, Outcome};
use crate::ranks::{Launcher, Peers, Task};
use crate::workload::{Batch, Exercise, Key, Rig, Tally, TestCall};
use jitter::Jitter;
use usage::Gauge;

/// Calls between two host synchronisations, at most.
const BATCH: usize = 128;
/// The caller's streams. Each object keeps to one.
const STREAMS: usize = 4;
/// However small an object is, each rank maps a page for it.
const MIN_OBJECT_BYTES: f64 = 4096.0;

/// Mix all operations over many objects with random delays; check every element, and for leaks
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launcher: Launcher,
    #[command(flatten)]
    parameters: Parameters,
}

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Parameters {
    /// Calls on each rank
    #[arg(long, default_value_t = 10_000, value_parser = positive())]
    calls: usize,

    /// Objects that live at once
    #[arg(long, default_value_t = 24, value_parser = positive())]
    objects: usize,

    /// Selects the shapes, the order of calls, the data and the delays
    #[arg(long, default_value_t = 1)]
    seed: u64,

    /// Make no more calls after this long
    #[arg(long, value_parser = positive())]
    seconds: Option<usize>,
}

#[derive(Serialize, Deserialize)]
enum Report {
    /// The device and the path.
    Ready(String),
    /// A number of calls.
    Checked(usize, Tally),
    /// After the warm-up, and at the end.
    Usage(Vec<Gauge>, Vec<Gauge>),
}

/// A rank's part.
pub fn work(parameters: &Parameters, peers: &mut Peers) -> Result<()> {
    let [shapes, order, data, delays] = [0, 1, 2, 3].map(|it| Key(parameters.seed).and(it));
    let rig = Rig::new(peers, |it| {
        Arc::new(Jitter::new(it, delays.and(peers.rank())))
    })?;
    let streams = (0..STREAMS).map(|_| rig.device.create_stream(0));
    let streams = streams.collect::<Result<Vec<_>>>()?;
    let objects = (0..parameters.objects).map(|index| objects::draw(&rig, peers, shapes, index));
    let objects = objects.collect::<Result<Vec<_>>>()?;
    let mut exercises: Vec<(&dyn Exercise, _)> = Vec::new();
    for (object, stream) in objects.iter().zip(streams.iter().cycle()) {
        exercises.extend(object.iter().map(|it| (&**it, stream.stream())));
    }
    let mut batch = Batch::new(&rig, exercises.iter().map(|it| it.0), BATCH)?;
    let (info, path) = (rig.device.info(), exercises[0].0.object().path());
    peers.report(&Report::Ready(format!("{}; {path}", info.name)))?;

    let call = |number: usize| {
        let drawn = |number| order.and(number).below(exercises.len());
        let index = match order.and(number).and(0).below(4) {
            // Each comes once at first, so that all threads, plans and kernels are there.
            _ if number < exercises.len() => number,
            // Races between consecutive calls on an object need those to be common.
            0 => drawn(number - 1),
            _ => drawn(number),
        };
        TestCall {
            exercise: exercises[index].0,
            number,
            key: data.and(number),
            stream: exercises[index].1,
            pause: Duration::ZERO,
        }
    };
    // Ranks that share a GPU must all be idle while its memory is measured.
    let measure = |peers: &mut Peers| {
        peers.barrier()?;
        let gauges = usage::measure(info.kind)?;
        peers.barrier().map(|()| gauges)
    };
    let limit = parameters
        .seconds
        .map_or(Duration::MAX, |it| Duration::from_secs(it as u64));
    let (start, mut done, mut warm) = (Instant::now(), 0, None);
    while done < parameters.calls {
        // One full batch comes early, so that queues reach their greatest length.
        let length = if warm.is_none() {
            BATCH
        } else {
            1 + order.and(done).and(1).below(BATCH)
        };
        let calls: Vec<_> = (done..parameters.calls).take(length).map(call).collect();
        let tally = batch.run(&calls)?;
        let stop = tally.wrong > 0 || start.elapsed() > limit;
        peers.report(&Report::Checked(calls.len(), tally))?;
        done += calls.len();
        if peers.any(stop)? {
            break;
        }
        if warm.is_none() && done >= exercises.len() + 2 * BATCH && done < parameters.calls {
            warm = Some(measure(peers)?);
        }
    }
    if let Some(warm) = warm {
        let last = measure(peers)?;
        peers.report(&Report::Usage(warm, last))?;
    }
    peers.barrier()
}

pub fn run(args: &Args) -> Outcome {
    let (parameters, ranks) = (&args.parameters, args.launcher.ranks);
    let objects = (ranks * parameters.objects) as f64;
    host_memory::check(objects * MIN_OBJECT_BYTES, "--objects or --ranks")?;
    let bar = output::progress("soak", parameters.calls);
    let (mut device, mut start, mut calls) = (String::new(), Instant::now(), 0);
    let (mut took, mut tally, mut usages) = (Duration::ZERO, Tally::default(), Vec::new());
    let on_report = |rank, report| match report {
        Report::Ready(text) => (device, start) = (text, Instant::now()),
        Report::Checked(count, part) => {
            calls += if rank == 0 { count } else { 0 };
            took = start.elapsed();
            bar.set_position(calls as u64);
            tally.add(part);
        }
        Report::Usage(warm, last) => usages.push(warm.into_iter().zip(last).collect()),
    };
    let outcome = args.launcher.run(Task::Soak, parameters, &[], on_report);
    drop(bar);
    outcome.map_err(|error| {
        format!(
            "{error}\nThis was after {calls} calls with --seed {}",
            parameters.seed
        )
    })?;

    let first_wrong = tally
        .first_wrong
        .map_or(String::new(), |it| format!("; {it}"));
    let mut lines = vec![
        ["device".into(), device],
        ["ranks".into(), ranks.to_string()],
        ["objects".into(), parameters.objects.to_string()],
        ["seed".into(), parameters.seed.to_string()],
        [
            "calls".into(),
            format!("{calls} of {} in {took:.1?}", parameters.calls),
        ],
        [
            "elements".into(),
            format!(
                "{} checked, {} wrong{first_wrong}",
                tally.elements, tally.wrong
            ),
        ],
    ];
    let passed = judge(&usages, &mut lines) && tally.wrong == 0;
    let verdict = if passed { "Passed" } else { "FAILED" };
    output::print(&format!("{}\n{verdict}.\n", output::table(lines)))?;
    Ok(ExitCode::from(u8::from(!passed)))
}

/// Adds a line for each gauge, of the rank on which it grew most, and returns whether all are flat.
fn judge(ranks: &[Vec<(Gauge, Gauge)>], lines: &mut Vec<[String; 2]>) -> bool {
    let Some(gauges) = ranks.first().map(Vec::len) else {
        lines.push([
            "leaks".into(),
            "not checked: the run ended within its warm-up".into(),
        ]);
        return true;
    };
    let growth = |it: &&(Gauge, Gauge)| it.1.value.saturating_sub(it.0.value);
    let worst =
        (0..gauges).filter_map(|gauge| ranks.iter().map(|it| &it[gauge]).max_by_key(growth));
    let mut all_flat = true;
    for pair @ (warm, last) in worst {
        let flat = growth(&pair) <= warm.slack;
        let verdict = if flat { "flat" } else { "GREW" };
        lines.push([
            warm.name.clone(),
            format!("{} -> {}, {verdict}", warm.value, last.value),
        ]);
        all_flat &= flat;
    }
    all_flat
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_past_the_slack_on_one_rank_fails() {
        let gauge = |value| Gauge {
            name: "threads".into(),
            value,
            slack: 1,
        };
        let rank = |last| vec![(gauge(10), gauge(last))];
        let mut lines = Vec::new();
        assert!(judge(&[rank(9), rank(11)], &mut lines));
        assert!(!judge(&[rank(10), rank(12), rank(10)], &mut lines));
        assert_eq!(lines[1], ["threads", "10 -> 12, GREW"]);
    }
}
