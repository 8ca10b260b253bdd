//! `te-overlap soak`: a long, seeded mix of all operations, on streams that stall at random.

mod jitter;
mod usage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use serde::{Deserialize, Serialize};
use te_overlap::check::{Batch, Exercise, Key, Operation, Spec, Tally};
use te_overlap::{Bootstrap, DType, Options, Result};

use crate::host_memory;
use crate::options::{Cuts, positive};
use crate::output::{self, Outcome, row};
use crate::ranks::{Launcher, Peers, own_arguments, serve};
use crate::rig::Rig;
use jitter::Jitter;
use usage::Usage;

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
    Usage(Usage),
}

/// Constructs object `index` with sizes drawn from `key`, and returns all that can be done with it.
fn draw_object(rig: &Rig, peers: &mut Peers, key: Key, index: usize) -> Result<Vec<Exercise>> {
    use DType::{Bf16, E4M3, E5M2, F16, F32};
    use Operation::{BulkAg, BulkRs, ExternalAg, PipelineRs, RingAg, RingRs};
    // The three cycles have lengths with no common factor, so all combinations occur.
    let dtype = [Bf16, E4M3, F16, E5M2, F32][index % 5];
    let collectives = [PipelineRs, BulkAg, BulkRs, ExternalAg];
    let operations = [&[RingAg][..], &[RingRs], &collectives][index % 3];
    let cuts = [Cuts::Finest, Cuts::Auto][index / 3 % 2];

    // FP8 GEMMs need multiples of 16. The other types get odd sizes too.
    let multiple = if dtype.is_fp8() { 16 } else { 1 };
    let size = |which, max: usize| (2 + key.and(which).below(max - 1)).next_multiple_of(multiple);
    let slot_rows = if dtype.is_fp8() { 32 } else { size(0, 24) };
    let sizes = [slot_rows * peers.ranks(), size(1, 32), size(2, 32)];
    let mut options = Options::new(sizes[0], sizes[1], dtype);
    if key.and(3).below(4) == 0 {
        // Its GEMMs get a stream of their own.
        (options.gemm_priority, options.comm_priority) = (-1, -1);
    }
    let object = rig.object(peers, cuts, operations[0], &options)?;
    let exercise = |&operation| {
        let mut spec = Spec::new(operation, sizes, dtype);
        spec.key = key.and(4 + operation as usize);
        Exercise::new(&object, spec)
    };
    operations.iter().map(exercise).collect()
}

/// A rank's part.
fn work(args: &Args, peers: &mut Peers) -> Result<()> {
    let [shapes, order, data, delays] = [0, 1, 2, 3].map(|index| Key(args.seed).and(index));
    let rig = Rig::new(peers, true, |device| {
        Arc::new(Jitter::new(device, delays.and(peers.rank())))
    })?;
    let streams = (0..STREAMS).map(|_| rig.device.create_stream(0));
    let streams = streams.collect::<Result<Vec<_>>>()?;
    let mut exercises = Vec::new();
    for index in 0..args.objects {
        for exercise in draw_object(&rig, peers, shapes.and(index), index)? {
            exercises.push((exercise, streams[index % STREAMS].stream()));
        }
    }
    let (info, path) = (rig.device.info(), exercises[0].0.object().path());
    peers.report(&Report::Ready(format!("{}; {path}", info.name)))?;

    let exercise_of = |number: usize| {
        let drawn = |number| order.and(number).below(exercises.len());
        &exercises[match order.and(number).and(0).below(4) {
            // Each comes once at first, so that all threads, plans and kernels exist after the warm-up.
            _ if number < exercises.len() => number,
            // Repeats are common, since consecutive calls on one object can race.
            0 => drawn(number - 1),
            _ => drawn(number),
        }]
    };
    let call = |number| {
        let (exercise, stream) = exercise_of(number);
        exercise.call(data.and(number), *stream)
    };
    // Ranks that share a GPU must all be idle while its memory is measured.
    let measure = |peers: &mut Peers| {
        peers.barrier()?;
        let gauges = usage::measure(info.kind)?;
        peers.barrier().map(|()| gauges)
    };
    let limit = Duration::from_secs(args.seconds.map_or(u64::MAX, |seconds| seconds as u64));
    let (start, mut done, mut warm) = (Instant::now(), 0, None);
    while done < args.calls {
        // The warm-up has full batches, so that queues reach their greatest length.
        let length = match warm {
            None => BATCH,
            Some(_) => 1 + order.and(done).and(1).below(BATCH),
        };
        let length = length.min(args.calls - done);
        let mut batch = Batch::new(&*rig.device, (done..done + length).map(call))?;
        batch.queue(|offset, stream| exercise_of(done + offset).0.queue(&*rig.gemm, stream))?;
        let tally = rig.finish(batch, done)?;
        let stop = tally.wrong > 0 || start.elapsed() > limit;
        peers.report(&Report::Checked(length, tally))?;
        done += length;
        if peers.any(stop)? {
            break;
        }
        if warm.is_none() && (exercises.len() + 2 * BATCH..args.calls).contains(&done) {
            warm = Some(measure(peers)?);
        }
    }
    if let Some(first) = warm {
        let last = measure(peers)?;
        peers.report(&Report::Usage([first, last]))?;
    }
    peers.barrier()
}

pub fn run(args: &Args) -> Outcome {
    let (ranks, seed) = (args.launcher.ranks, args.seed);
    if let Some(rank) = args.launcher.as_rank {
        return serve(rank, ranks, |peers| work(args, peers));
    }
    let bytes = (ranks * args.objects) as f64 * MIN_OBJECT_BYTES;
    host_memory::check(bytes, "--objects or --ranks")?;

    let bar = output::progress("soak", args.calls);
    let (mut device, mut start, mut calls) = (String::new(), Instant::now(), 0);
    let (mut took, mut tally, mut usages) = (Duration::ZERO, Tally::default(), Vec::new());
    let keep = |rank, report| match report {
        Report::Ready(text) => (device, start) = (text, Instant::now()),
        Report::Checked(count, part) => {
            calls += if rank == 0 { count } else { 0 };
            took = start.elapsed();
            bar.set_position(calls as u64);
            tally.add(part);
        }
        Report::Usage(gauges) => usages.push(gauges),
    };
    let outcome = args.launcher.run(&own_arguments(), &[], keep);
    drop(bar);
    outcome.map_err(|error| anyhow!("{error}\nThis was after {calls} calls with --seed {seed}"))?;

    let mut elements = format!("{} checked, {} wrong", tally.elements, tally.wrong);
    elements.extend(tally.first_wrong.map(|text| format!("; {text}")));
    let mut lines = vec![
        row!["device", device],
        row!["ranks", ranks],
        row!["objects", args.objects],
        row!["seed", seed],
        row!["calls", format!("{calls} of {} in {took:.1?}", args.calls)],
        row!["elements", elements],
    ];
    let is_flat = usage::judge(&usages, &mut lines);
    output::print(&output::table(lines))?;
    output::verdict(is_flat && tally.wrong == 0, "")
}
