//! Runs a subcommand on several ranks, each a process of this program.
//!
//! A rank gets the same arguments as its parent, and the hidden option `--as-rank`. The parent collects
//! the ranks' reports, and kills them all as soon as one fails.

mod peers;

use std::env;
use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use itertools::Itertools;
use serde::de::DeserializeOwned;
use te_overlap::{DeviceKind, Settings};
use te_overlap_device::Driver;
use te_overlap_launcher::{Event, Outputs, Ranks};
use te_overlap_userbuffers::MAX_RANKS;

use crate::options::positive;
pub use peers::{Peers, serve};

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

    /// Set in a rank, which must [`serve`] its parent
    #[arg(long, hide = true)]
    pub as_rank: Option<usize>,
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
            command.args(&arguments[1..]);
            command.env("TE_OVERLAP_DEVICE", &device);
            command.envs(variables.iter().copied());
            if on_shared_gpus {
                // NCCL refuses two ranks on a GPU unless it takes them for different hosts.
                command.env("NCCL_HOSTID", format!("te-overlap-{rank}"));
            }
            command
        });
        let patience = Duration::from_secs(self.timeout as u64);
        let ranks = Ranks::start(commands, Outputs::ToStderr, patience)?;
        supervise(ranks, patience, on_report)
    }
}

fn supervise<Report: DeserializeOwned>(
    mut ranks: Ranks,
    patience: Duration,
    mut on_report: impl FnMut(usize, Report),
) -> Result<()> {
    // Each rank that has failed and why, in the order of their reports.
    let mut failures: Vec<(usize, String)> = Vec::new();
    let mut end_of_grace = None;
    while !ranks.all_ended() {
        let deadline = end_of_grace.unwrap_or_else(|| Instant::now() + patience);
        match ranks.next_event(deadline) {
            Some((rank, Event::Sent(line))) => on_report(rank, serde_json::from_str(&line)?),
            Some((rank, Event::Failed(cause))) => failures.push((rank, cause)),
            Some((rank, Event::Ended { success, how })) if !success => {
                failures.push((rank, format!("it ended with {how}")));
            }
            Some(_) => {}
            None if failures.is_empty() => bail!(
                "nothing has been heard from {} for {} s; pass a larger --timeout if the work takes longer",
                named((0..ranks.count()).filter(|&rank| ranks.is_working(rank))),
                patience.as_secs()
            ),
            None => break,
        }
        if !failures.is_empty() {
            end_of_grace.get_or_insert_with(|| Instant::now() + GRACE);
        }
    }
    // A rank that has said why it fails then ends, which is no further cause.
    let failures = failures.iter().unique_by(|(rank, _)| rank);
    let mut lines = failures.clone().map(|it| &it.1).unique().map(|cause| {
        let ranks = failures.clone().filter(|it| it.1 == *cause).map(|it| it.0);
        format!("{} failed: {cause}", named(ranks))
    });
    ensure!(end_of_grace.is_none(), "{}", lines.join("\n"));
    Ok(())
}

fn named(ranks: impl Iterator<Item = usize>) -> String {
    let mut ranks = ranks.sorted();
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", ranks.join(", "))
}
