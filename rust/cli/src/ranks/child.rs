//! A rank's side.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use nix::sys::{prctl, signal::Signal};
use serde::Serialize;
use te_overlap::{Bootstrap, Error, Result};

use super::wire::Message;
use super::{Job, Order};
use crate::{Outcome, selftest, soak};

/// The other ranks, as reached through the parent.
pub struct Peers {
    parent: UnixStream,
    rank: usize,
    ranks: usize,
}

fn lost(error: io::Error) -> Error {
    Error::System(format!("the parent process cannot be reached: {error}"))
}

impl Peers {
    pub fn report(&self, finding: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(finding).map_err(|it| lost(it.into()))?;
        Message::Report(json).send(&self.parent).map_err(lost)
    }

    /// Waits for all ranks, and returns whether any has raised its hand.
    pub fn any(&mut self, hand: bool) -> Result<bool> {
        let mut hands = vec![0; self.ranks];
        self.all_gather(&[hand.into()], &mut hands)?;
        Ok(hands.contains(&1))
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
        let share = Message::Gather(mine.into());
        share.send(&self.parent).map_err(lost)?;
        match Message::receive(&self.parent).map_err(lost)? {
            Message::Gather(bytes) if bytes.len() == all.len() => all.copy_from_slice(&bytes),
            _ => return Err(Error::System("the ranks are out of step".into())),
        }
        Ok(())
    }
}

/// Does what the parent orders.
pub fn serve() -> Outcome {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Ok(Message::Order(order)) = Message::receive(&parent) else {
        return Err("ranks are started by selftest, soak and doctor".into());
    };
    let Order { rank, ranks, job } = serde_json::from_slice(&order)?;
    let mut peers = Peers {
        parent,
        rank,
        ranks,
    };
    // The first round also notices a parent that died before the signal was asked for.
    let outcome = peers.barrier().and_then(|()| match &job {
        Job::Selftest(job) => selftest::work(job, &mut peers),
        Job::Soak(job) => soak::work(job, &mut peers),
    });
    let Err(error) = outcome else {
        return Ok(ExitCode::SUCCESS);
    };
    Message::Failure(error.to_string().into()).send(&peers.parent)?;
    Ok(ExitCode::FAILURE)
}
