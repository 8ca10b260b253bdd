//! Finds the workers and the libraries, which CMake has built or pip has installed.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use itertools::{Itertools, chain};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::team::{Reply, Team};
use crate::args::Args;

const WORKER: &str = "te-overlap-bench-worker";
const PYTHON_WORKER: &str = "te-overlap-bench-pytorch/__main__.py";
const MIRROR: &str = "libte_overlap_mirror.so";
const LIBRARY: &str = "libte_overlap.so";
const PEERS: &str = "libte_overlap_bench_peers.so";

/// What is needed to run workers.
pub struct Programs {
    directory: PathBuf,
    python: PathBuf,
    /// The library that replaces TE's classes with real peers.
    pub library: PathBuf,
    /// How long a worker may take over a request.
    pub patience: Duration,
    /// Whether the lines that workers print are shown.
    pub verbose: bool,
}

/// The reply of `bench/python/machine.py`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub gpus: u32,
    /// Whether a GPU's compute mode keeps processes from sharing it.
    pub is_exclusive: bool,
    pub lacks_fp8: bool,
    /// The contents of `--tp-comm-overlap-cfg`.
    pub ub_cfgs: Value,
    /// The pip package's library for the installed TE.
    library: Option<PathBuf>,
    /// Why real layers cannot run. No other field is then filled.
    problem: Option<String>,
}

impl Programs {
    pub fn find(args: &Args) -> Result<Self> {
        let directory = match args.has_real_layers() {
            true => directory_with(&[PYTHON_WORKER], "install te-overlap with pip", args)?,
            false => directory_with(
                &[WORKER, MIRROR, LIBRARY, PYTHON_WORKER, PEERS],
                "the pip package runs only --real --whole-layers. For the rest, build the workers \
                 with CMake against a TE that has its library (docs/benchmarks.md)",
                args,
            )?,
        };
        Ok(Self {
            library: directory.join(LIBRARY),
            directory,
            python: args.python.clone(),
            patience: args.patience(),
            verbose: args.verbose,
        })
    }

    /// The worker for single calls from C++.
    pub fn worker(&self) -> Command {
        Command::new(self.directory.join(WORKER))
    }

    pub fn python_worker(&self, kind: &str) -> Command {
        let mut command = Command::new(&self.python);
        command.arg(self.directory.join(PYTHON_WORKER)).arg(kind);
        command
    }

    /// The library that replaces TE's classes with modelled peers.
    pub fn mirror(&self) -> PathBuf {
        self.directory.join(MIRROR)
    }

    /// The library that gives the Python worker the modelled link.
    pub fn peers(&self) -> PathBuf {
        self.directory.join(PEERS)
    }

    /// How long a worker may take to start, which loads over a gigabyte of libraries.
    pub fn start_patience(&self) -> Duration {
        self.patience * 6
    }

    /// Asks a worker, as only workers load CUDA.
    pub fn count_gpus(&self) -> Result<u32> {
        Ok(self.ask_once::<Reply>(self.worker())?.gpus)
    }

    /// Makes sure that Python has what real layers need, and reads the file `ub_cfgs`. If CMake has
    /// built no library, this takes the pip package's.
    pub fn examine_machine(&mut self, ub_cfgs: Option<&Path>) -> Result<Machine> {
        let mut command = Command::new(&self.python);
        let worker = self.directory.join(PYTHON_WORKER);
        command.arg(worker.with_file_name("machine.py"));
        let is_built = self.library.is_file();
        command.args((!is_built).then_some("--find-library"));
        command.args(
            ub_cfgs.map(|file| OsString::from_iter(["--ub-cfgs=".as_ref(), file.as_os_str()])),
        );
        let mut machine: Machine = self.ask_once(command)?;
        if let Some(problem) = machine.problem {
            bail!("the benchmark cannot start: {problem}");
        }
        if let Some(library) = machine.library.take().filter(|_| !is_built) {
            self.library = library;
        }
        Ok(machine)
    }

    fn ask_once<R: DeserializeOwned>(&self, command: Command) -> Result<R> {
        let replies = Team::start([command], self.verbose)
            .and_then(|mut team| team.replies(self.start_patience()));
        let mut replies =
            replies.map_err(|cause| anyhow!("the benchmark cannot start: {cause}"))?;
        Ok(replies.swap_remove(0))
    }
}

/// The first of the places that has all of `names`.
fn directory_with(names: &[&str], remedy: &str, args: &Args) -> Result<PathBuf> {
    let program = env::current_exe().unwrap_or_default();
    let places = match &args.build_dir {
        Some(directory) => vec![directory.as_path()],
        None => chain(program.parent(), [Path::new("build")]).collect(),
    };
    let lacking = |place: &Path| names.iter().find(|name| !place.join(name).is_file());
    let found = places.iter().find(|place| lacking(place).is_none());
    found.map(|place| place.to_path_buf()).with_context(|| {
        let lack =
            |place: &&Path| Some(format!("{} is not in {}", lacking(place)?, place.display()));
        let lacks = places.iter().filter_map(lack).join(", and ");
        format!("{lacks}: {remedy}, or name CMake's directory with --build-dir")
    })
}
