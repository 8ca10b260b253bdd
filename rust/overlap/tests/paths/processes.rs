//! Runs a test's ranks as processes. Ranks that share a GPU need that to have hardware queues of their own.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use te_overlap::{Bootstrap, Error, Result};

const RANK: &str = "TE_OVERLAP_TEST_RANK";
const DIRECTORY: &str = "TE_OVERLAP_TEST_DIRECTORY";
const TIMEOUT: Duration = Duration::from_secs(60);

/// An all-gather through a file for each rank and round.
pub struct Files {
    directory: PathBuf,
    rank: usize,
    ranks: usize,
    round: usize,
}

/// Runs the calling test again in a process for each rank, with one CUDA connection, where it runs `body`.
pub fn run(ranks: usize, body: impl FnOnce(&mut Files)) {
    if let Ok(rank) = env::var(RANK) {
        let (directory, rank) = (env::var(DIRECTORY).unwrap().into(), rank.parse().unwrap());
        return body(&mut Files {
            directory,
            rank,
            ranks,
            round: 0,
        });
    }
    let (directory, test) = (tempfile::tempdir().unwrap(), thread::current());
    let start = |rank: usize| {
        Command::new(env::current_exe().unwrap())
            .args([
                "--exact",
                test.name().unwrap(),
                "--include-ignored",
                "--nocapture",
            ])
            .env(RANK, rank.to_string())
            .env(DIRECTORY, directory.path())
            .env("CUDA_DEVICE_MAX_CONNECTIONS", "1")
            .output()
            .unwrap()
    };
    thread::scope(|scope| {
        for rank in Vec::from_iter((0..ranks).map(|rank| scope.spawn(move || start(rank)))) {
            let output = rank.join().unwrap();
            let [stdout, stderr] = [output.stdout, output.stderr]
                .map(|text| String::from_utf8_lossy(&text).into_owned());
            assert!(stdout.contains("1 passed"), "{stdout}{stderr}");
        }
    });
}

impl Bootstrap for Files {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.round += 1;
        let (file, start) = (
            |rank| self.directory.join(format!("{}-{rank}", self.round)),
            Instant::now(),
        );
        fs::write(file(self.rank), mine).map_err(Error::os("writing a record"))?;
        for (rank, record) in all.chunks_mut(mine.len()).enumerate() {
            loop {
                match fs::read(file(rank)) {
                    Ok(bytes) if bytes.len() == record.len() => {
                        break record.copy_from_slice(&bytes);
                    }
                    _ if start.elapsed() > TIMEOUT => {
                        return Err(Error::System(format!("rank {rank} is missing")));
                    }
                    _ => thread::sleep(Duration::from_millis(1)),
                }
            }
        }
        Ok(())
    }
}
