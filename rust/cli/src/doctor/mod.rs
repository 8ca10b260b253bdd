//! `te-overlap doctor`: what this machine offers, and what te-overlap would do with it.

mod check;
mod links;
mod machine;
mod trials;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use serde::Serialize;
use te_overlap::{DeviceKind, Settings};
use te_overlap_device::{Driver, Gpu};

use crate::output::{self, Outcome, row};
use crate::ranks::Launcher;
use check::{Check, Status};

const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// Show what this machine offers, the path that would be taken, and a remedy for each problem
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launcher: Launcher,

    /// TE's transformer_engine directory [default: the one that python3 would import]
    #[arg(long, value_name = "DIR")]
    te: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    gpus: Vec<Gpu>,
    checks: Vec<Check>,
    settings: BTreeMap<&'static str, String>,
}

fn examine(args: &Args) -> Report {
    let settings = args.launcher.settings();
    let wants_host = matches!(&settings, Ok(it) if it.device == Some(DeviceKind::Host));
    let found = Driver::load().and_then(|it| Ok((it.version()?, it.gpus()?)));
    let (driver, gpus) = match found {
        Ok((version, gpus)) => (Ok(format!("CUDA {version}")), gpus),
        Err(error) => (Err(error.to_string()), Vec::new()),
    };
    let on_cuda = !wants_host && !gpus.is_empty();
    let without_driver = [Status::Problem, Status::Absent][usize::from(wants_host)];
    let remedy = "Install NVIDIA's driver for CUDA 12.1 or later, and check CUDA_VISIBLE_DEVICES. \
                  In a container, pass --gpus. Without a GPU only the host device runs, which is \
                  for tests.";
    let mut checks = vec![Check::new("driver", driver, without_driver, remedy)];
    checks.extend(machine::gpus(&gpus));
    if let Ok(gpus) = Driver::load().and_then(|driver| driver.identities()) {
        let reports = Vec::from_iter(gpus.iter().map(te_overlap_userbuffers::gpu_links));
        let settings = settings.clone().unwrap_or_default();
        checks.extend(links::checks(&reports, args.launcher.ranks, &settings));
    }
    checks.extend(machine::libraries());
    checks.extend(machine::transformer_engine(args.te.clone()));
    match &settings {
        Ok(settings) => checks.extend(trials::run(&args.launcher, settings, on_cuda)),
        Err(error) => checks.push(Check::new(
            "settings",
            Err(error.to_string()),
            Status::Problem,
            "Correct or unset the variable. Until then every constructor fails.",
        )),
    }
    let mut settings = BTreeMap::from_iter(settings.iter().flat_map(Settings::variables));
    let connections = std::env::var(CONNECTIONS).unwrap_or("8".into());
    settings.insert(CONNECTIONS, connections);
    Report {
        version: env!("CARGO_PKG_VERSION"),
        gpus,
        checks,
        settings,
    }
}

fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    for check in &report.checks {
        let status = ["ok", "absent", "PROBLEM"][check.status as usize];
        let mut start = [check.name.clone(), status.into()];
        let remedy = check.remedy.iter().map(|it| format!("-> {it}"));
        let paragraphs = check.detail.lines().map(String::from).chain(remedy);
        for text in paragraphs.flat_map(|it| output::wrap(&it, 80)) {
            let [name, status] = std::mem::take(&mut start);
            lines.push([name, status, text]);
        }
    }
    let settings = report.settings.iter().map(|it| row![it.0, it.1]);
    let (checks, settings) = (output::table(lines), output::table(settings));
    format!("te-overlap {}\n\n{checks}\n{settings}", report.version)
}

pub fn run(args: &Args) -> Outcome {
    if args.launcher.ranks < 2 {
        bail!("--ranks must be at least 2, as one rank shares nothing");
    }
    let report = examine(args);
    output::print(&match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => render(&report),
    })?;
    let troubled = report.checks.iter().any(|it| it.status == Status::Problem);
    Ok(ExitCode::from(u8::from(troubled)))
}
