//! A team of worker processes, a rank each, that get the same requests.
//!
//! `cpp/bench/worker.cpp` lists the requests. While a team works on one, this process also serves
//! its all-gathers, which are the ranks' only bootstrap.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;

/// How many of the workers' last lines go into a failure.
const LAST_WORDS: usize = 4;

/// How long a worker gets to finish dying.
const GRACE: Duration = Duration::from_secs(2);

/// Why a team is of no more use.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(pub String);

/// Any reply. Each request fills its own fields.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    error: Option<String>,
    gather: Option<String>,
    pub card: String,
    pub gpus: u32,
    pub library: String,
    pub version: Option<String>,
    pub copy_gbps: Option<f64>,
    pub gpu_us: Vec<f64>,
    pub cpu_us: Vec<f64>,
    pub issued: u64,
    pub counted: u64,
    pub paced: u64,
    pub schedule: Option<String>,
    pub predicted_us: Option<f64>,
    pub candidates: u32,
    pub values: Vec<Option<f64>>,
    pub used_bytes: u64,
}

enum Event {
    Replied(String),
    Printed(String),
    /// The worker's output has ended, which it does when the worker exits.
    Ended,
}

pub struct Team {
    workers: Vec<(Child, ChildStdin)>,
    events: Receiver<(usize, Event)>,
    printed: VecDeque<String>,
    verbose: bool,
}

impl Team {
    pub fn spawn(command: &mut Command, size: u32, verbose: bool) -> Result<Self, Failure> {
        let (sender, events) = mpsc::channel();
        let mut team = Self {
            workers: Vec::new(),
            events,
            printed: VecDeque::new(),
            verbose,
        };
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        for rank in 0..size as usize {
            let mut child = command.spawn().map_err(|cause| {
                let program = command.get_program().display();
                Failure(format!("cannot run {program}: {cause}"))
            })?;
            let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
            let (Some(stdin), Some(stdout), Some(stderr)) = pipes else {
                unreachable!("all three were piped");
            };
            forward(stdout, rank, &sender, Event::Replied, Some(Event::Ended));
            forward(stderr, rank, &sender, Event::Printed, None);
            team.workers.push((child, stdin));
        }
        Ok(team)
    }

    /// Sends each worker its line, without waiting for replies.
    pub fn send(&mut self, line_for: impl Fn(usize) -> String) {
        for (rank, (_, stdin)) in self.workers.iter_mut().enumerate() {
            // If the worker has gone, `replies` will say why.
            let _ = stdin.write_all((line_for(rank) + "\n").as_bytes());
        }
    }

    /// The replies to the last request, in rank order.
    pub fn replies(&mut self, patience: Duration) -> Result<Vec<Reply>, Failure> {
        let deadline = Instant::now() + patience;
        loop {
            let replies = self.one_line_each(deadline).map_err(|cause| {
                let printed = self.printed.make_contiguous().join(" / ");
                if printed.is_empty() {
                    Failure(cause)
                } else {
                    Failure(format!("{cause} (last printed: {printed})"))
                }
            })?;
            if replies.iter().all(|reply| reply.gather.is_none()) {
                self.printed.clear();
                return Ok(replies);
            }
            let parts = replies.into_iter().map(|reply| reply.gather);
            let all: Option<String> = parts.collect();
            let all = all.ok_or_else(|| Failure("only some ranks joined an all-gather".into()))?;
            self.send(|_| all.clone());
        }
    }

    fn one_line_each(&mut self, deadline: Instant) -> Result<Vec<Reply>, String> {
        let mut replies: Vec<Option<Reply>> = self.workers.iter().map(|_| None).collect();
        while let Some(late) = replies.iter().position(Option::is_none) {
            match self.next_event(deadline) {
                None => return Err(format!("worker {late} did not answer within --timeout")),
                Some((rank, Event::Replied(line))) => {
                    let reply: Reply = serde_json::from_str(&line)
                        .map_err(|cause| format!("worker {rank} answered `{line}`: {cause}"))?;
                    if let Some(error) = reply.error {
                        return Err(format!(
                            "worker {rank}: {}",
                            error.trim().replace('\n', " ")
                        ));
                    }
                    replies[rank] = Some(reply);
                }
                Some((rank, _)) => {
                    // Its last words come through another pipe.
                    let soon = Instant::now() + Duration::from_millis(100);
                    while self.next_event(soon).is_some() {}
                    let status = reap(&mut self.workers[rank].0);
                    return Err(format!("worker {rank} ended ({status})"));
                }
            }
        }
        Ok(replies.into_iter().flatten().collect())
    }

    /// The next event before `deadline`, apart from what workers print.
    fn next_event(&mut self, deadline: Instant) -> Option<(usize, Event)> {
        loop {
            let left = deadline.checked_duration_since(Instant::now())?;
            match self.events.recv_timeout(left).ok()? {
                (rank, Event::Printed(line)) => {
                    if self.verbose {
                        eprintln!("worker {rank}: {line}");
                    }
                    if self.printed.len() == LAST_WORDS {
                        self.printed.pop_front();
                    }
                    self.printed.push_back(line);
                }
                event => return Some(event),
            }
        }
    }

    /// Starts to end the workers. They hold nothing that needs an orderly exit.
    pub fn kill(&mut self) {
        for (child, _) in &mut self.workers {
            let _ = child.kill();
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.kill();
        for (child, _) in &mut self.workers {
            reap(child);
        }
    }
}

/// Waits a little for `child` to end, and says how it did. One stuck in the driver is left behind.
fn reap(child: &mut Child) -> String {
    let deadline = Instant::now() + GRACE;
    while Instant::now() < deadline {
        match child.try_wait() {
            Ok(None) => thread::sleep(Duration::from_millis(2)),
            Ok(Some(status)) => return status.to_string(),
            Err(cause) => return cause.to_string(),
        }
    }
    "its process lingers".to_owned()
}

/// Turns each line of `pipe` into an event, on a thread that ends with the pipe.
fn forward(
    pipe: impl Read + Send + 'static,
    rank: usize,
    events: &Sender<(usize, Event)>,
    event: fn(String) -> Event,
    last: Option<Event>,
) {
    let events = events.clone();
    thread::spawn(move || {
        let lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
        let lines = lines.map(|line| event(String::from_utf8_lossy(&line).into_owned()));
        lines
            .chain(last)
            .all(|event| events.send((rank, event)).is_ok())
    });
}
