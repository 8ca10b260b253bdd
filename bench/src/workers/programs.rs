//! Finds the workers and the libraries that CMake has built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use itertools::{Itertools, chain};

use super::team::Team;
use crate::args::Args;

/// What is needed to run workers.
pub struct Programs {
    pub worker: PathBuf,
    /// The libraries that replace TE's classes, with modelled peers and with real ones.
    pub mirror: PathBuf,
    pub library: PathBuf,
    pub python: PathBuf,
    pub python_worker: PathBuf,
    /// The library that gives that worker the modelled link.
    pub peers: PathBuf,
    /// How long a worker may take over a request.
    pub patience: Duration,
    /// Whether the lines that workers print are shown.
    pub verbose: bool,
}

impl Programs {
    pub fn find(args: &Args) -> Result<Self> {
        Ok(Self {
            worker: find("te-overlap-bench-worker", args)?,
            mirror: find("libte_overlap_mirror.so", args)?,
            library: find("libte_overlap.so", args)?,
            python: args.python.clone(),
            python_worker: find("te-overlap-bench-pytorch/__main__.py", args)?,
            peers: find("libte_overlap_bench_peers.so", args)?,
            patience: Duration::from_secs_f64(args.timeout),
            verbose: args.verbose,
        })
    }

    /// How long a worker may take to start, which loads over a gigabyte of libraries.
    pub fn start_patience(&self) -> Duration {
        self.patience * 6
    }

    /// Asks a worker, as only workers load CUDA.
    pub fn count_gpus(&self) -> Result<u32> {
        let replies = Team::start([Command::new(&self.worker)], self.verbose)
            .and_then(|mut team| team.replies(self.start_patience()));
        Ok(replies.map_err(|cause| anyhow!("the benchmark cannot start: {cause}"))?[0].gpus)
    }
}

fn find(name: &str, args: &Args) -> Result<PathBuf> {
    let program = env::current_exe().unwrap_or_default();
    let places = match &args.build_dir {
        Some(directory) => vec![directory.as_path()],
        None => chain(program.parent(), [Path::new("build")]).collect(),
    };
    let mut paths = places.iter().map(|place| place.join(name));
    paths.find(|path| path.is_file()).context(format!(
        "{name} is not in {}: build it with CMake against a TE that has its library \
         (docs/benchmarks.md), or name its directory with --build-dir",
        places.iter().map(|place| place.display()).join(" or ")
    ))
}
