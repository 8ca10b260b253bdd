//! Finds the worker and the library that CMake has built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::team::{Failure, Team, WorkerOutput};
use crate::args::Args;
use crate::error::Error;

const WORKER: &str = "te-overlap-bench-worker";
const PYTORCH_WORKER: &str = "te-overlap-bench-pytorch/__main__.py";
const PYTORCH_PEERS: &str = "libte_overlap_bench_peers.so";
const LINK_MODEL_LIBRARY: &str = "libte_overlap_mirror.so";
const REAL_LIBRARY: &str = "libte_overlap.so";

/// What is needed to run workers.
pub struct Programs {
    pub worker: PathBuf,
    /// The library that replaces TE's classes.
    pub library: PathBuf,
    /// Only for whole layers and async-TP.
    pub pytorch: Option<PyTorch>,
    /// How long a worker may take over a request.
    pub patience: Duration,
    pub output: WorkerOutput,
}

/// The worker for whole layers and async-TP.
pub struct PyTorch {
    pub python: PathBuf,
    pub worker: PathBuf,
    /// The library that gives it the modelled link.
    pub peers: PathBuf,
}

impl Programs {
    pub fn find(args: &Args) -> Result<Self, Error> {
        let library = if args.real {
            REAL_LIBRARY
        } else {
            LINK_MODEL_LIBRARY
        };
        let pytorch = || {
            Ok(PyTorch {
                python: args.python.clone(),
                worker: find(PYTORCH_WORKER, args)?,
                peers: find(PYTORCH_PEERS, args)?,
            })
        };
        Ok(Self {
            worker: find(WORKER, args)?,
            library: find(library, args)?,
            pytorch: (args.whole_layers || args.async_tp)
                .then(pytorch)
                .transpose()?,
            patience: Duration::from_secs_f64(args.timeout),
            output: if args.verbose {
                WorkerOutput::Shown
            } else {
                WorkerOutput::Hidden
            },
        })
    }

    /// How long a worker may take to start, which loads over a gigabyte of libraries.
    pub fn start_patience(&self) -> Duration {
        self.patience * 6
    }

    /// Asks a worker, as only workers load CUDA.
    pub fn count_gpus(&self) -> Result<u32, Failure> {
        let mut team = Team::start([Command::new(&self.worker)], self.output)?;
        Ok(team.replies(self.start_patience())?[0].gpus)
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
