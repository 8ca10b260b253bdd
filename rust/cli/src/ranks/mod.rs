//! Runs a subcommand on several ranks, each a process of this program.
//!
//! A rank gets the same arguments as its parent, and the hidden option `--as-rank`. The parent collects
//! the ranks' reports, and kills them all as soon as one fails.

mod peers;

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, Instant};

use clap::builder::RangedU64ValueParser;
use serde::de::DeserializeOwned;
use te_overlap::{DeviceKind, Settings};
use te_overlap_device::Driver;
use te_overlap_launcher::{Event, Outputs, Ranks};
use te_overlap_userbuffers::MAX_RANKS;

use crate::options::positive;
use crate::output::Outcome;
pub use peers::Peers;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The first rank to fail may do so only because another has, so the others get this long to report.
const GRACE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    /// CUDA if there is a GPU, otherwise the host
    Auto,
    /// One rank on each GPU, wrapping round if there are fewer
    Cuda,
    /// The CPU, with threads for streams
    Host,
}

/// How ranks are started.
#[derive(Clone, Copy, clap::Args)]
pub struct Launcher {
    /// The number of ranks, each a process
    #[arg(long, default_value_t = 2, value_parser = rank_count())]
    pub ranks: usize,

    /// Where they run [default: $TE_OVERLAP_DEVICE, or auto]
    #[arg(long)]
    pub device: Option<DeviceChoice>,

    /// Give up when no rank has got any further for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 180, value_parser = positive())]
    pub timeout: usize,

    #[arg(long, hide = true)]
    as_rank: Option<usize>,
}

/// This process's subcommand and options.
pub fn own_arguments() -> Vec<OsString> {
    env::args_os().skip(1).collect()
}

pub fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MAX_RANKS as u64).into()
}

impl Launcher {
    /// The settings that the ranks will have.
    pub fn settings(&self) -> te_overlap::Result<Settings> {
        let mut settings = Settings::from_env()?;
        settings.device = match self.device {
            None => settings.device,
            Some(DeviceChoice::Auto) => None,
            Some(DeviceChoice::Cuda) => Some(DeviceKind::Cuda),
            Some(DeviceChoice::Host) => Some(DeviceKind::Host),
        };
        Ok(settings)
    }

    /// In a rank, does `work` and gives the exit status. In the parent it gives `None`.
    pub fn work_if_rank(
        &self,
        work: impl FnOnce(&mut Peers) -> te_overlap::Result<()>,
    ) -> Option<Outcome> {
        Some(peers::serve(self.as_rank?, self.ranks, work))
    }

    /// Starts ranks with `arguments`, of which the first is a subcommand, and with further environment
    /// `variables`. It passes on each rank's reports. No rank is left when it returns.
    pub fn run<Report: DeserializeOwned>(
        &self,
        arguments: &[OsString],
        variables: &[(&str, &str)],
        on_report: impl FnMut(usize, Report),
    ) -> Result<()> {
        let device = self.settings()?.device;
        let too_few_gpus = |driver: Driver| driver.gpu_count().is_ok_and(|gpus| gpus < self.ranks);
        let on_shared_gpus =
            device != Some(DeviceKind::Host) && Driver::load().is_ok_and(too_few_gpus);
        let device = device.map_or("auto".into(), |kind| kind.to_string());
        let program = env::current_exe()?;
        let commands = (0..self.ranks).map(|rank| {
            let mut command = Command::new(&program);
            command.arg(&arguments[0]).arg(format!("--as-rank={rank}"));
            command
                .args(&arguments[1..])
                .env("TE_OVERLAP_DEVICE", &device);
            command.envs(variables.iter().copied());
            if on_shared_gpus {
                // NCCL refuses two ranks on a GPU unless it takes them for different hosts.
                command.env("NCCL_HOSTID", format!("te-overlap-{rank}"));
            }
            command
        });
        let mut ranks = Ranks::start(commands, Outputs::ToStderr, self.patience())?;
        self.supervise(&mut ranks, on_report)
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(self.timeout as u64)
    }

    fn supervise<Report: DeserializeOwned>(
        &self,
        ranks: &mut Ranks,
        mut on_report: impl FnMut(usize, Report),
    ) -> Result<()> {
        // Each distinct cause with its ranks, in the order of their reports.
        let mut failures: Vec<(String, Vec<usize>)> = Vec::new();
        let mut end_of_grace = None;
        while !ranks.all_ended() {
            let deadline = end_of_grace.unwrap_or_else(|| Instant::now() + self.patience());
            let (rank, event) = match ranks.next_event(deadline) {
                Some(event) => event,
                None if failures.is_empty() => return Err(self.stalled(ranks).into()),
                None => break,
            };
            let has_said_why = failures.iter().any(|(_, ranks)| ranks.contains(&rank));
            let cause = match event {
                Event::Sent(line) => {
                    on_report(rank, serde_json::from_str(&line)?);
                    continue;
                }
                Event::Failed(cause) => cause,
                Event::Ended(exit) if !exit.success() && !has_said_why => {
                    format!("it ended with {exit}")
                }
                _ => continue,
            };
            match failures.iter_mut().find(|(known, _)| *known == cause) {
                Some((_, ranks)) => ranks.push(rank),
                None => failures.push((cause, vec![rank])),
            }
            end_of_grace.get_or_insert_with(|| Instant::now() + GRACE);
        }
        if failures.is_empty() {
            return Ok(());
        }
        let line = |(cause, ranks)| format!("{} failed: {cause}", named(ranks));
        Err(Vec::from_iter(failures.into_iter().map(line))
            .join("\n")
            .into())
    }

    fn stalled(&self, ranks: &Ranks) -> String {
        let behind = (0..self.ranks).filter(|&rank| ranks.is_working(rank));
        format!(
            "nothing has been heard from {} for {} s; pass a larger --timeout if the work takes longer",
            named(behind.collect()),
            self.timeout
        )
    }
}

fn named(mut ranks: Vec<usize>) -> String {
    ranks.sort_unstable();
    let numbers: Vec<_> = ranks.iter().map(usize::to_string).collect();
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", numbers.join(", "))
}
