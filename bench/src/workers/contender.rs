//! One implementation under test. A failure costs it the current row; its workers are then replaced.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use itertools::Itertools;
use tempfile::TempDir;

use super::programs::Programs;
use super::team::{LAST_PRINTED, Reply, Team};
use crate::case::Suite;
use crate::conditions::Link;

/// After this many failed rows running, a contender sits the rest of the suite out.
const FAILURES_RUNNING: u32 = 3;
/// A contender that found copies slower than this share of the best rate times them again.
const LEVEL_RATE: f64 = 0.98;
const MAX_RETIMINGS: u32 = 5;
/// NCCL lets ranks share a GPU only if each claims a host of its own. They then talk over loopback.
const ON_A_SHARED_GPU: [(&str, &str); 5] = [
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_RAS_ENABLE", "0"),
    ("UB_SKIPMC", "1"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Stock TE, or PyTorch without te-overlap.
    Stock,
    /// te-overlap as rank 0, or as all ranks if they are real.
    Ours,
    /// te-overlap as rank P/2 + 1, whose arrivals wrap around the buffer.
    OursWrapped,
}

/// The processes behind a contender. All but the real ones are one process on a modelled link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// Single calls from C++.
    Calls,
    /// The same on so many ranks.
    RealCalls(u32),
    /// The Python worker, with its argument.
    PyTorch(&'static str),
    /// The Python worker with whole layers, on so many ranks. Each has a GPU, or all share the first.
    RealLayers { ranks: u32, share_gpu: bool },
}

impl Program {
    /// Single calls from PyTorch.
    pub const PRODUCTS: Self = Self::PyTorch("products");
    pub const LAYERS: Self = Self::PyTorch("layers");
    pub const BLOCKS: Self = Self::PyTorch("blocks");
}

pub struct Contender<'a> {
    pub role: Role,
    pub program: Program,
    /// The reply to `start`.
    pub about: Option<Reply>,
    pub copy_gbps: Option<f64>,
    /// Keeps te-overlap from its fused GEMM.
    pub library_gemms: bool,
    /// What failures call it.
    pub name: &'static str,
    pub connections: u32,
    programs: &'a Programs,
    team: Option<Team>,
    /// Holds the file at which its real layers' ranks meet.
    meeting_place: Option<TempDir>,
    /// The request that awaits its replies.
    asked: Option<String>,
    link: Option<Link>,
    /// The suite of the current row.
    pub suite: Option<Suite>,
    /// How many rows of that suite it has failed one after another, up to the current one.
    failures_running: u32,
    /// It could not start, or has been excused.
    stays_out: bool,
    /// Why it has left the current row.
    dropped_out: Option<String>,
}

impl<'a> Contender<'a> {
    pub fn new(role: Role, program: Program, connections: u32, programs: &'a Programs) -> Self {
        Self {
            role,
            program,
            about: None,
            copy_gbps: None,
            library_gemms: false,
            name: match (role, program) {
                (Role::Stock, Program::PRODUCTS) => "async-TP",
                (Role::Stock, _) => "stock TE",
                (Role::Ours, _) => "te-overlap",
                (Role::OursWrapped, _) => "te-overlap as rank P/2+1",
            },
            programs,
            connections,
            team: None,
            meeting_place: None,
            asked: None,
            link: None,
            suite: None,
            failures_running: 0,
            stays_out: false,
            dropped_out: None,
        }
    }

    pub fn rank(&self, ranks: u32) -> u32 {
        match self.role {
            Role::Stock | Role::Ours => 0,
            // Among two ranks, that would be rank 0 again.
            Role::OursWrapped => (ranks / 2 + 1).min(ranks - 1),
        }
    }

    pub fn is_modelled(&self) -> bool {
        matches!(self.program, Program::Calls | Program::PyTorch(_))
    }

    pub fn has_failed(&self) -> bool {
        self.dropped_out.is_some()
    }

    fn command(&self) -> Command {
        let programs = self.programs;
        let mut preloads: Vec<OsString> = match (self.role, self.is_modelled()) {
            (Role::Stock, _) => vec![],
            (_, true) => vec![programs.mirror().into()],
            (_, false) => vec![programs.library.clone().into()],
        };
        let mut command = match self.program {
            Program::Calls | Program::RealCalls(_) => programs.worker(),
            Program::RealLayers { .. } => programs.python_worker("real-layers"),
            Program::PyTorch(kind) => {
                preloads.push(programs.peers().into());
                programs.python_worker(kind)
            }
        };
        if self.role == Role::Stock {
            // With either, an installed te-overlap would load itself when TE is imported.
            command.env_remove("TE_OVERLAP_ENABLE");
            command.env_remove("TE_OVERLAP_REQUIRE");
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
            let milliseconds = programs.patience.as_millis() * 3 / 4;
            command.env("UB_TIMEOUT", format!("{milliseconds}ms"));
        }
        command
    }

    /// A command for each rank.
    fn commands(&mut self) -> Result<Vec<Command>, String> {
        let (ranks, share_gpu) = match self.program {
            Program::RealLayers { ranks, share_gpu } => (ranks, share_gpu),
            Program::RealCalls(ranks) => return Ok((0..ranks).map(|_| self.command()).collect()),
            _ => return Ok(vec![self.command()]),
        };
        let place = TempDir::with_prefix("te-overlap-bench-")
            .map_err(|cause| format!("cannot make a temporary directory: {cause}"))?;
        let store = self.meeting_place.insert(place).path().join("store");
        let of_rank = |rank: u32| {
            let mut command = self.command();
            let gpu = if share_gpu { 0 } else { rank };
            let numbers = [("RANK", rank), ("WORLD_SIZE", ranks), ("LOCAL_RANK", gpu)];
            command.envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.env("TE_OVERLAP_BENCH_STORE", &store);
            if share_gpu {
                command.env("NCCL_HOSTID", format!("te-overlap-bench-{rank}"));
                command.envs(ON_A_SHARED_GPU);
            }
            command
        };
        Ok((0..ranks).map(of_rank).collect())
    }

    /// Leaves this row and all later ones, which is no failure.
    pub fn excuse(&mut self) {
        (self.team, self.asked, self.dropped_out) = (None, None, None);
        self.stays_out = true;
    }

    /// Leaves the current row.
    pub fn fail(&mut self, cause: &str) {
        self.dropped_out = Some(format!("{}: {cause}", self.name));
        (self.team, self.asked) = (None, None);
    }

    /// Begins a row. If it has no workers it starts them, and does not wait for them.
    pub fn begin(&mut self, suite: Suite) {
        if self.stays_out {
            return;
        }
        let failed_last_row = self.dropped_out.take().is_some();
        let same_suite = self.suite.replace(suite) == Some(suite);
        self.failures_running = match failed_last_row && same_suite {
            true => self.failures_running + 1,
            false => 0,
        };
        if self.failures_running >= FAILURES_RUNNING {
            let cause = format!("left out after {FAILURES_RUNNING} failures running");
            return self.fail(&cause);
        }
        if self.team.is_some() {
            return;
        }
        (self.asked, self.link) = (Some("start".to_owned()), None);
        let verbose = self.programs.verbose;
        match self.commands().and_then(|each| Team::start(each, verbose)) {
            Ok(team) => self.team = Some(team),
            Err(cause) => self.fail(&cause),
        }
        self.stays_out = self.has_failed();
    }

    /// Waits for workers that are starting, and makes sure that they are what they are meant to be.
    fn finish_start(&mut self) {
        if self.asked.is_none() {
            return;
        }
        if let Some(about) = self.receive().map(|mut replies| replies.swap_remove(0)) {
            let library = &about.library;
            match (self.role, &about.version) {
                (Role::Stock, Some(_)) => self.fail(&format!(
                    "te-overlap is already in {library}; the comparison needs a stock TE"
                )),
                (Role::Ours | Role::OursWrapped, None) => self.fail(&format!(
                    "the preloaded library did not replace the classes of {library}"
                )),
                _ => {}
            }
            self.about = Some(about);
        }
        self.stays_out = self.has_failed();
    }

    /// Sends a request, and does not wait for the replies.
    pub fn send(&mut self, request: String) {
        if let Some(team) = &mut self.team {
            team.workers.send_to_all(&request);
            self.asked = Some(request);
        }
    }

    /// Each rank's reply to the request that was sent, or `None` once the contender has left the row.
    pub fn receive(&mut self) -> Option<Vec<Reply>> {
        let asked = self.asked.take()?;
        let patience = match asked.split(' ').next() {
            // A first call may load and compile as much as a start does.
            Some("start" | "layer" | "buffers" | "open" | "prepare" | "calls") => {
                self.programs.start_patience()
            }
            _ => self.programs.patience,
        };
        let replies = self.team.as_mut()?.replies(patience);
        // A layer's description would bury the cause.
        let asked = asked.split(" {").next().unwrap_or_default();
        let failed = |cause| self.fail(&format!("`{asked}`: {cause}"));
        replies.map_err(failed).ok()
    }

    pub fn ask(&mut self, request: &str) -> Option<Vec<Reply>> {
        self.send(request.to_owned());
        self.receive()
    }

    fn make_link(&mut self, link: Link) {
        // A whole layer's CPU time counts, and would be the model's.
        let may_have_traffic = ![Program::LAYERS, Program::BLOCKS].contains(&self.program);
        let replies = self.ask(&link.request(may_have_traffic));
        self.link = Some(link);
        self.copy_gbps = replies.and_then(|replies| replies[0].copy_gbps);
    }

    /// Starts to end its workers, so that several contenders can end at once. They hold nothing that
    /// needs an orderly exit.
    pub fn dismiss(&mut self) {
        self.team.iter_mut().for_each(|team| team.workers.kill());
    }
}

/// Begins a row of `suite`, with workers that are ready and have `link`.
pub fn enter(contenders: &mut [Contender], suite: Suite, link: Link) {
    contenders.iter_mut().for_each(|one| one.begin(suite));
    contenders.iter_mut().for_each(Contender::finish_start);
    use_link(contenders, link);
}

/// They go one at a time, as each times copies to the host. One that does so at a busy moment makes
/// its copies too short, and would have a faster link than the others, so it times them again.
pub fn use_link(contenders: &mut [Contender], link: Link) {
    let mut changed = false;
    for one in contenders.iter_mut().filter(|one| one.link != Some(link)) {
        changed |= !one.has_failed();
        one.make_link(link);
    }
    for _ in (0..MAX_RETIMINGS).filter(|_| changed && link.gbps().is_some()) {
        let rates = contenders.iter().filter_map(|one| one.copy_gbps);
        let enough = LEVEL_RATE * rates.fold(0.0, f64::max);
        for one in &mut *contenders {
            if one.copy_gbps.is_some_and(|gbps| gbps < enough) {
                one.make_link(link);
            }
        }
    }
}

/// Has all contenders work on an untimed request side by side. Returns rank 0's replies.
pub fn ask_all(
    contenders: &mut [Contender],
    request: impl Fn(usize, &Contender) -> String,
) -> Vec<Option<Reply>> {
    for (index, contender) in contenders.iter_mut().enumerate() {
        contender.send(request(index, contender));
    }
    let first = |one: &mut Contender| one.receive()?.into_iter().next();
    contenders.iter_mut().map(first).collect()
}

/// Why contenders have no figures for the current row.
pub fn errors(contenders: &[Contender]) -> Vec<String> {
    let causes = contenders.iter().filter_map(|one| one.dropped_out.clone());
    causes.collect()
}

/// The GPU's name, or why no contender could start.
pub fn card(contenders: &[Contender]) -> Result<String> {
    let about = contenders.iter().find_map(|one| one.about.as_ref());
    let failure = || {
        let errors = errors(contenders);
        let mut distinct = errors.iter().unique_by(|error| cause_in(error));
        format!("the benchmark cannot start: {}", distinct.join("; "))
    };
    Ok(about.with_context(failure)?.card.clone())
}

/// An error without the contender's name and what its workers last printed.
fn cause_in(error: &str) -> Option<&str> {
    error.split_once(": ")?.1.split(LAST_PRINTED).next()
}
