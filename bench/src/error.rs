//! What stops the whole command. A worker's failure only costs figures.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Options(String),

    #[error(
        "{name} is not in {places}: build it with CMake against a TE that has its library \
         (docs/benchmarks.md), or name its directory with --build-dir"
    )]
    NotBuilt { name: &'static str, places: String },

    #[error("the benchmark cannot start: {0}")]
    Start(String),

    #[error("cannot {verb} {}: {cause}", path.display())]
    File {
        verb: &'static str,
        path: PathBuf,
        cause: io::Error,
    },

    #[error("{} is not a saved benchmark run: {cause}", path.display())]
    Saved { path: PathBuf, cause: String },

    #[error("cannot print the results: {0}")]
    Stdout(io::Error),
}

impl Error {
    pub fn file(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File {
            verb,
            path: path.to_owned(),
            cause,
        }
    }
}
