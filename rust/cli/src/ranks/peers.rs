//! A rank's side.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use nix::sys::{prctl, signal::Signal};
use serde::Serialize;
use te_overlap::{Bootstrap, Error, Result};
use te_overlap_launcher::Control;

use crate::output::Outcome;

/// The other ranks, as reached through the parent.
pub struct Peers {
    parent: BufReader<UnixStream>,
    rank: usize,
    ranks: usize,
}

fn lost(error: impl std::fmt::Display) -> Error {
    Error::System(format!("the parent process cannot be reached: {error}"))
}

impl Peers {
    /// Sends the parent a line of JSON.
    pub fn report(&self, report: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(report).map_err(lost)? + "\n";
        (self.parent.get_ref().write_all(line.as_bytes())).map_err(lost)
    }

    /// Waits for all ranks, and returns whether any of them passed `true`.
    pub fn any(&mut self, vote: bool) -> Result<bool> {
        let mut votes = vec![0; self.ranks];
        self.all_gather(&[vote.into()], &mut votes)?;
        Ok(votes.contains(&1))
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.any(false).map(drop)
    }
}

impl Bootstrap for Peers {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.report(&Control::Gather(hex::encode(mine)))?;
        let line = (&mut self.parent).lines().next();
        let shares = line.ok_or(lost("it has gone"))?.map_err(lost)?;
        hex::decode_to_slice(shares, all)
            .map_err(|_| Error::System("the ranks are out of step".into()))
    }
}

/// Does `work` as one of `ranks`, and tells the parent if that fails.
pub fn serve(rank: usize, ranks: usize, work: impl FnOnce(&mut Peers) -> Result<()>) -> Outcome {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let parent = BufReader::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let mut peers = Peers {
        parent,
        rank,
        ranks,
    };
    // This notices a parent that died before this process asked to be killed with it.
    peers.barrier()?;
    let Err(error) = work(&mut peers) else {
        return Ok(ExitCode::SUCCESS);
    };
    peers.report(&Control::Error(error.to_string()))?;
    Ok(ExitCode::FAILURE)
}
