//! One implementation under test. A failure costs it the current row; its workers are then replaced.

use std::env;
use std::ffi::OsString;
use std::fmt;
use std::process::Command;
use std::time::Duration;

use super::programs::Programs;
use super::team::{Failure, Reply, Team};
use crate::case::{Case, Mode, Suite};
use crate::error::Error;
use crate::record::{Link, Traffic};
use crate::te_options::{Method, TeOptions};

/// After this many failed rows running, a contender sits the rest of the suite out.
const FAILURES_RUNNING: u32 = 3;
/// A contender that found copies slower than this share of the best rate times them again, before
/// each of at most so many rows.
const LEVEL_RATE: f64 = 0.98;
const MAX_RETIMINGS: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Stock,
    /// te-overlap as rank 0, or as all ranks if they are real.
    Ours,
    /// te-overlap as rank P/2 + 1, whose arrivals wrap around the buffer.
    OursWrapped,
}

/// The processes behind a contender.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workers {
    /// One for single calls, on a modelled link.
    Modelled,
    /// So many for single calls, a rank each.
    Real(u32),
    /// One for whole layers, on a modelled link.
    PyTorch,
    /// One for PyTorch's fused ops, on a modelled link.
    AsyncTp,
}

/// What to time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Gemm,
    Link,
    /// The overlapped operation.
    Call {
        mode: Mode,
        /// A schedule in place of the planner's choice, or for stock TE an object in place of its first.
        candidate: Option<u32>,
    },
}

pub struct Contender<'a> {
    pub role: Role,
    pub card: Option<String>,
    pub sms: usize,
    pub copy_gbps: Option<f64>,
    name: &'static str,
    programs: &'a Programs,
    connections: u32,
    /// It is kept from the fused GEMM.
    library_gemms: bool,
    workers: Workers,
    team: Option<Team>,
    /// The request that awaits its replies.
    asked: String,
    link: Option<Link>,
    /// How often it has timed that link's copies again.
    retimings: u32,
    /// The options of the current row's objects.
    objects: Vec<TeOptions>,
    /// The candidate that the workers use.
    forced: Option<u32>,
    /// The suite of the current row.
    suite: Option<Suite>,
    /// How many rows of that suite it has failed one after another, up to the current one.
    failures_running: u32,
    start_failed: bool,
    /// Why it has left the current row.
    dropped_out: Option<String>,
}

impl<'a> Contender<'a> {
    pub fn new(role: Role, programs: &'a Programs, connections: u32, workers: Workers) -> Self {
        Self {
            role,
            card: None,
            copy_gbps: None,
            programs,
            connections,
            library_gemms: false,
            workers,
            sms: 0,
            objects: Vec::new(),
            name: match role {
                Role::Stock => "stock TE",
                Role::Ours => "te-overlap",
                Role::OursWrapped => "te-overlap as rank P/2+1",
            },
            team: None,
            asked: String::new(),
            link: None,
            retimings: 0,
            forced: None,
            suite: None,
            failures_running: 0,
            start_failed: false,
            dropped_out: None,
        }
    }

    pub fn with_library_gemms(self) -> Self {
        let library_gemms = true;
        Self {
            library_gemms,
            ..self
        }
    }

    /// Gives it another name in failures.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn rank(&self, ranks: u32) -> u32 {
        match self.role {
            Role::Stock | Role::Ours => 0,
            // Among two ranks, that would be rank 0 again.
            Role::OursWrapped => (ranks / 2 + 1).min(ranks - 1),
        }
    }

    /// Why it has no figures for the current row.
    pub fn error(&self) -> Option<String> {
        self.dropped_out
            .as_ref()
            .map(|cause| format!("{self}: {cause}"))
    }

    fn command(&self) -> Command {
        let programs = self.programs;
        let mut command = Command::new(&programs.worker);
        let mut preloads: Vec<OsString> = Vec::new();
        if self.role != Role::Stock {
            preloads.push(programs.library.clone().into());
        }
        if let (Workers::PyTorch | Workers::AsyncTp, Some(pytorch)) =
            (self.workers, &programs.pytorch)
        {
            command = Command::new(&pytorch.python);
            command.arg(&pytorch.worker);
            command.args((self.workers == Workers::AsyncTp).then_some("async-tp"));
            preloads.push(pytorch.peers.clone().into());
        }
        preloads.extend(env::var_os("LD_PRELOAD"));
        command.env("LD_PRELOAD", preloads.join(":".as_ref()));
        command.env("CUDA_DEVICE_MAX_CONNECTIONS", self.connections.to_string());
        if self.library_gemms {
            command.env("TE_OVERLAP_GEMM", "library");
        }
        if self.is_modelled() {
            // Peers can only be made up on TE's CUDA IPC path.
            command.env("UB_SKIPMC", "1");
        }
        if self.role != Role::Stock && env::var_os("UB_TIMEOUT").is_none() {
            // te-overlap then says what it was waiting for before it is killed.
            let milliseconds = self.programs.patience.as_millis() * 3 / 4;
            command.env("UB_TIMEOUT", format!("{milliseconds}ms"));
        }
        command
    }

    fn is_modelled(&self) -> bool {
        !matches!(self.workers, Workers::Real(_))
    }

    /// Leaves the current row.
    pub fn fail(&mut self, cause: &str) {
        let forced = self
            .forced
            .map(|index| match self.objects.get(index as usize) {
                Some(options) if self.role == Role::Stock => format!(" with {options}"),
                _ => format!(" with candidate {index}"),
            });
        // A layer's description would bury the cause.
        let asked = self.asked.split(" {").next().unwrap_or_default();
        self.dropped_out = Some(format!("`{asked}`{}: {cause}", forced.unwrap_or_default()));
        self.team = None;
    }

    /// Begins a row, and says whether new workers are starting.
    fn enter(&mut self, suite: Suite) -> bool {
        self.objects.clear();
        if self.start_failed {
            return false;
        }
        let failed_last_row = self.dropped_out.take().is_some();
        let same_suite = self.suite.replace(suite) == Some(suite);
        self.failures_running = match failed_last_row && same_suite {
            true => self.failures_running + 1,
            false => 0,
        };
        if self.failures_running >= FAILURES_RUNNING {
            self.dropped_out = Some(format!(
                "left out after {FAILURES_RUNNING} failures running"
            ));
        }
        if self.dropped_out.is_some() || self.team.is_some() {
            return false;
        }
        let size = match self.workers {
            Workers::Real(ranks) => ranks,
            Workers::Modelled | Workers::PyTorch | Workers::AsyncTp => 1,
        };
        (self.asked, self.link, self.forced) = ("start".to_owned(), None, None);
        match Team::start((0..size).map(|_| self.command()), self.programs.output) {
            Ok(team) => self.team = Some(team),
            Err(Failure(cause)) => self.fail(&cause),
        }
        true
    }

    /// Makes sure that the workers have the classes that they are meant to have.
    fn finish_start(&mut self) {
        let replies = self.receive(self.programs.start_patience());
        if let Some(Reply {
            card,
            sms,
            library,
            version,
            ..
        }) = replies.and_then(|replies| replies.into_iter().next())
        {
            (self.card, self.sms) = (Some(card), sms);
            match (self.role, version) {
                (Role::Stock, Some(_)) => self.fail(&format!(
                    "te-overlap is already in {library}; the comparison needs a stock TE"
                )),
                (Role::Ours | Role::OursWrapped, None) => self.fail(&format!(
                    "{} did not replace the classes of {library}",
                    self.programs.library.display()
                )),
                _ => {}
            }
        }
        self.start_failed = self.team.is_none();
    }

    /// Sends a request, and does not wait for the replies.
    pub fn send(&mut self, request: String) {
        if let Some(team) = &mut self.team {
            team.send(&request);
            self.asked = request;
        }
    }

    fn receive(&mut self, patience: Duration) -> Option<Vec<Reply>> {
        let replies = self.team.as_mut()?.replies(patience);
        replies.map_err(|Failure(cause)| self.fail(&cause)).ok()
    }

    /// Each rank's reply, or `None` once the contender has left the row.
    pub fn ask(&mut self, request: &str) -> Option<Vec<Reply>> {
        self.send(request.to_owned());
        self.receive(self.programs.patience)
    }

    /// Waits for the replies to a request that loads as much as a start does.
    pub fn await_loading(&mut self) -> Option<Vec<Reply>> {
        self.receive(self.programs.start_patience())
    }

    /// Has the workers construct one more object for the row.
    pub fn open(&mut self, case: &Case, options: TeOptions) {
        let request = self.open_request(case, options);
        self.ask(&request);
    }

    /// The request for one more object, which the caller must send.
    pub fn open_request(&mut self, case: &Case, options: TeOptions) -> String {
        self.objects.push(options);
        options.open_request(self.rank(case.ranks))
    }

    /// Has the workers destroy their objects, so that another shape can follow within the row.
    pub fn close(&mut self) -> Option<()> {
        self.force(None);
        self.objects.clear();
        self.ask("close").map(drop)
    }

    pub fn use_link(&mut self, link: Link) {
        if self.link.replace(link) != Some(link) {
            self.retimings = 0;
            self.make_link(link);
        }
    }

    fn make_link(&mut self, link: Link) {
        let traffic = match self.workers {
            Workers::PyTorch => Traffic::TooCostly,
            Workers::Modelled | Workers::Real(_) | Workers::AsyncTp => Traffic::Affordable,
        };
        let replies = self.ask(&match link {
            Link::Modelled {
                link_gbps,
                link_model,
            } => format!("model-link {link_gbps} {}", link_model.words(traffic)),
            Link::Real | Link::SharedGpu => "real-link".to_owned(),
        });
        self.copy_gbps = replies.and_then(|replies| replies[0].copy_gbps);
    }

    /// A worker that timed its copies at a busy moment has made them too short, and would keep a
    /// faster link than the others for the whole run.
    fn level_link(&mut self, link: Link, best_gbps: f64) {
        let is_low = |gbps| gbps < LEVEL_RATE * best_gbps;
        let may_retime = self.is_modelled() && self.retimings < MAX_RETIMINGS;
        if may_retime && self.copy_gbps.is_some_and(is_low) {
            self.retimings += 1;
            self.make_link(link);
        }
    }

    fn force(&mut self, candidate: Option<u32>) {
        if std::mem::replace(&mut self.forced, candidate) != candidate {
            self.ask(&match self.role {
                Role::Stock => format!("use {}", candidate.unwrap_or(0)),
                _ => format!("force {}", candidate.map_or(-1, i64::from)),
            });
        }
    }

    /// Takes `count` samples after one untimed run. Each is that of the slowest rank.
    pub fn time(&mut self, subject: Subject, count: u32, rest_us: f64) -> Option<Reply> {
        let word = match subject {
            Subject::Gemm => "gemm",
            Subject::Link => "link",
            Subject::Call { mode, candidate } => {
                self.force(candidate);
                if mode == Mode::Eager {
                    "call"
                } else {
                    "replay"
                }
            }
        };
        let replies = self.ask(&format!("time {word} {count} {rest_us:.0}"))?;
        if let Some(doubt) = replies.iter().find_map(|reply| self.doubt(reply, count)) {
            self.fail(doubt);
            return None;
        }
        replies.into_iter().reduce(|mut slowest, reply| {
            let gpu = slowest.gpu_us.iter_mut().zip(reply.gpu_us);
            for (kept, other) in gpu.chain(slowest.cpu_us.iter_mut().zip(reply.cpu_us)) {
                *kept = kept.max(other);
            }
            slowest
        })
    }

    /// Why samples do not show what they are meant to show.
    fn doubt(&self, reply: &Reply, count: u32) -> Option<&'static str> {
        let object = self.objects.get(self.forced.unwrap_or(0) as usize);
        let is_ring = object.is_some_and(|options| options.method == Method::RingExchange);
        let paced = self.is_modelled() && is_ring;
        if reply.gpu_us.len() != count as usize {
            Some("samples are missing")
        } else if self.role != Role::Stock && reply.counted < reply.issued {
            Some("calls did not reach te-overlap")
        } else if self.role == Role::Stock && paced && reply.issued > 0 && reply.paced == 0 {
            Some("TE's copies went past the modelled link; is its CUDA runtime linked statically?")
        } else {
            None
        }
    }

    /// Starts to end its workers, so that several contenders can end at once.
    pub fn dismiss(&mut self) {
        self.team.iter_mut().for_each(Team::kill);
    }
}

impl fmt::Display for Contender<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Readies contenders for a row of `suite`. Those without workers start theirs side by side.
pub fn enter(contenders: &mut [Contender], suite: Suite, link: Link) {
    let starting: Vec<bool> = contenders
        .iter_mut()
        .map(|contender| contender.enter(suite))
        .collect();
    for (contender, _) in contenders
        .iter_mut()
        .zip(starting)
        .filter(|(_, starts)| *starts)
    {
        contender.finish_start();
    }
    // One at a time, as each times copies.
    for contender in &mut *contenders {
        contender.use_link(link);
        contender.force(None);
    }
    let rates = contenders.iter().filter_map(|one| one.copy_gbps);
    let best_gbps = rates.fold(0.0, f64::max);
    for contender in contenders {
        contender.level_link(link, best_gbps);
    }
}

/// The GPU's name, or why no contender could start.
pub fn card(contenders: &[Contender]) -> Result<String, Error> {
    let mut cards = contenders.iter().filter_map(|one| one.card.clone());
    cards.next().ok_or_else(|| {
        let causes: Vec<String> = contenders.iter().filter_map(Contender::error).collect();
        Error::Start(causes.join("; "))
    })
}

/// Has all contenders work on an untimed request side by side.
pub fn ask_all(contenders: &mut [Contender], request: impl Fn(&mut Contender) -> String) {
    for contender in &mut *contenders {
        let request = request(contender);
        contender.send(request);
    }
    for contender in contenders {
        contender.receive(contender.programs.patience);
    }
}
