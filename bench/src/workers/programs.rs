//! Finds the workers and the libraries that CMake has built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::team::{Failure, Team, WorkerOutput};
use crate::args::Args;
use crate::error::Error;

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
    pub output: WorkerOutput,
}

impl Programs {
    pub fn find(args: &Args) -> Result<Self, Error> {
        Ok(Self {
            worker: find("te-overlap-bench-worker", args)?,
            mirror: find("libte_overlap_mirror.so", args)?,
            library: find("libte_overlap.so", args)?,
            python: args.python.clone(),
            python_worker: find("te-overlap-bench-pytorch/__main__.py", args)?,
            peers: find("libte_overlap_bench_peers.so", args)?,
            patience: Duration::from_secs_f64(args.timeout),
            output: match args.verbose {
                true => WorkerOutput::Shown,
                false => WorkerOutput::Hidden,
            },
        })
    }

    /// How long a worker may take to start, which loads over a gigabyte of libraries.
    pub fn start_patience(&self) -> Duration {
        self.patience * 6
    }

    /// Asks a worker, as only workers load CUDA.
    pub fn count_gpus(&self) -> Result<u32, Error> {
        let replies = Team::start([Command::new(&self.worker)], self.output)
            .and_then(|mut team| team.replies(self.start_patience()));
        Ok(replies.map_err(|Failure(cause)| Error::Start(cause))?[0].gpus)
    }
}

fn find(name: &'static str, args: &Args) -> Result<PathBuf, Error> {
    let places: Vec<PathBuf> = match &args.build_dir {
        Some(directory) => vec![directory.clone()],
        None => {
            let program = env::current_exe().ok();
            let beside = program.as_deref().and_then(Path::parent);
            let places = beside.into_iter().chain([Path::new("build")]);
            places.map(Path::to_owned).collect()
        }
    };
    let mut paths = places.iter().map(|place| place.join(name));
    paths.find(|path| path.is_file()).ok_or_else(|| {
        let places: Vec<_> = places.iter().map(|p| p.display().to_string()).collect();
        Error::NotBuilt {
            name,
            places: places.join(" or "),
        }
    })
}
