//! A team of worker processes, a rank each, that get the same requests.
//!
//! `bench/cpp/worker.cpp` and `bench/python/__main__.py` list the requests. Each gets one reply from
//! every worker.

use std::collections::{BTreeMap, VecDeque};
use std::process::Command;
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use te_overlap_launcher::{Event, Outputs, Ranks};

/// In an error, this follows the cause.
pub const LAST_PRINTED: &str = " (last printed: ";

/// How many of the workers' last lines go into a failure.
const LAST_WORDS: usize = 4;

/// How long a worker gets to finish exiting. One that is stuck in the driver is then left behind.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// Any reply. Each request fills its own fields.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub card: String,
    pub gpus: u32,
    pub sms: usize,
    /// The file that TE's classes came from.
    pub library: String,
    /// te-overlap's version, if it is loaded.
    pub version: Option<String>,
    pub copy_gbps: Option<f64>,
    /// How many kinds of overlapped call async-TP has for the row.
    pub ways: u32,
    pub gpu_us: Vec<f64>,
    pub cpu_us: Vec<f64>,
    /// The CPU's time in a layer's four linears.
    pub linears_us: Vec<f64>,
    /// Calls that te-overlap received.
    pub counted: u64,
    /// Copies and kernels of stock TE's or async-TP's that went over the modelled link.
    pub paced: u64,
    /// Collectives of whole tensors that went through torch.distributed.
    pub collectives: u64,
    /// All-reduces of FP8's amax that went through it.
    pub amax_reductions: u64,
    /// What the `link` way sent.
    pub copies: f64,
    pub sent_bytes: f64,
    pub plan: Option<Plan>,
    /// Samples of a result; `None` where it is not finite.
    pub values: Vec<Option<f64>>,
    pub used_bytes: u64,
    /// Whether stock TE would find that a real rank's GPU reaches no peer's.
    pub lacks_peer_access: bool,
    /// The times of each of a real layer's overlapped calls, by its name in `ub_cfgs`.
    pub calls_us: BTreeMap<String, Vec<f64>>,
    /// A real layer's results by name. `bench/python/sketch.py` says what a block's values are.
    pub sketches: BTreeMap<String, Vec<Vec<Option<f64>>>>,
}

/// The plan of te-overlap's latest call.
#[derive(Debug, Deserialize)]
pub struct Plan {
    /// For people.
    pub schedule: String,
    /// The same as a `Schedule`.
    pub cuts: serde_json::Value,
    pub predicted_us: f64,
    /// How many schedules the planner has for the call.
    pub candidates: u32,
}

/// After an error it is of no more use.
pub struct Team {
    pub workers: Ranks,
    verbose: bool,
    /// The last lines printed since the last complete reply.
    printed: VecDeque<String>,
}

impl Team {
    /// Starts a worker for each command, and sends each its first request.
    pub fn start(each: impl IntoIterator<Item = Command>, verbose: bool) -> Result<Self, String> {
        let workers = Ranks::start(each, Outputs::Captured, EXIT_PATIENCE);
        let (workers, printed) = (workers.map_err(|it| it.to_string())?, VecDeque::new());
        for rank in 0..workers.count() {
            workers.send(rank, &format!("start {rank} {}", workers.count()));
        }
        Ok(Self {
            workers,
            verbose,
            printed,
        })
    }

    /// The replies to the last request, in rank order.
    pub fn replies<R: DeserializeOwned>(&mut self, patience: Duration) -> Result<Vec<R>, String> {
        let replies = self.collect(Instant::now() + patience);
        match self.printed.drain(..).join(" / ") {
            printed if printed.is_empty() => replies,
            printed => replies.map_err(|cause| format!("{cause}{LAST_PRINTED}{printed})")),
        }
    }

    fn collect<R: DeserializeOwned>(&mut self, deadline: Instant) -> Result<Vec<R>, String> {
        let mut replies: Vec<Option<R>> = (0..self.workers.count()).map(|_| None).collect();
        while replies.iter().any(Option::is_none) {
            let awaited = |&rank: &usize| replies[rank].is_none() && self.workers.is_working(rank);
            let late = (0..replies.len()).find(awaited);
            let late = late.ok_or("only some ranks joined an all-gather")?;
            let timed_out = || format!("worker {late} did not answer within --timeout");
            let (rank, event) = self.next_event(deadline).ok_or_else(timed_out)?;
            match event {
                Event::Sent(line) => {
                    let reply = serde_json::from_str(&line)
                        .map_err(|cause| format!("worker {rank} answered `{line}`: {cause}"))?;
                    replies[rank] = Some(reply);
                }
                Event::Gathering | Event::Printed(_) => {}
                Event::Failed(cause) => {
                    let cause = cause.trim().replace('\n', " ");
                    return Err(format!("worker {rank}: {cause}"));
                }
                Event::Ended { how, .. } => {
                    // Its last words come through another pipe, and may still be on their way.
                    let soon = Instant::now() + Duration::from_millis(100);
                    while self.next_event(soon).is_some() {}
                    return Err(format!("worker {rank} ended ({how})"));
                }
            }
        }
        Ok(replies.into_iter().flatten().collect())
    }

    /// The next event before `deadline`, even if a worker prints without end. Notes what is printed.
    fn next_event(&mut self, deadline: Instant) -> Option<(usize, Event)> {
        deadline.checked_duration_since(Instant::now())?;
        let (rank, event) = self.workers.next_event(deadline)?;
        if let Event::Printed(line) = &event {
            if self.verbose {
                eprintln!("worker {rank}: {line}");
            }
            if self.printed.len() == LAST_WORDS {
                self.printed.pop_front();
            }
            self.printed.push_back(line.clone());
        }
        Some((rank, event))
    }
}
