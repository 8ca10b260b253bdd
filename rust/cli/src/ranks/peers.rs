//! A rank's side.

use std::io;
use std::process::ExitCode;

use serde::Serialize;
use te_overlap::{Bootstrap, Error, Result};
use te_overlap_launcher::Parent;

use crate::output::Outcome;

/// The other ranks, as reached through the parent.
pub struct Peers {
    parent: Parent,
    rank: usize,
    ranks: usize,
}

fn lost(error: io::Error) -> Error {
    Error::System(format!("the parent process cannot be reached: {error}"))
}

impl Peers {
    pub fn report(&self, report: &impl Serialize) -> Result<()> {
        self.parent.send(report).map_err(lost)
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
        let shares = self.parent.all_gather(mine).map_err(lost)?;
        if shares.len() != all.len() {
            return Err(Error::System("the ranks are out of step".into()));
        }
        all.copy_from_slice(&shares);
        Ok(())
    }
}

/// Does `work` as one of `ranks`, and tells the parent if that fails.
pub fn serve(rank: usize, ranks: usize, work: impl FnOnce(&mut Peers) -> Result<()>) -> Outcome {
    let parent = Parent::connect()?;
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
    peers.parent.fail(error.to_string())?;
    Ok(ExitCode::FAILURE)
}
