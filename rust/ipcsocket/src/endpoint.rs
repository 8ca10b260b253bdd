//! A rank's socket.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::exchange::{Door, Exchange};
use crate::{Error, MAX_DESCRIPTORS, Ticket};

/// A listening socket under a random name. It leaves nothing in the file system.
#[derive(Debug)]
pub struct Endpoint {
    ticket: Ticket,
    /// `None` after a failed exchange.
    door: Mutex<Option<Door>>,
}

impl Endpoint {
    /// Starts to listen. The process that calls this must be the one that exchanges.
    pub fn bind() -> Result<Self, Error> {
        let ticket = Ticket::random().map_err(Error::os("draw a socket name"))?;
        let door = Door::open(&ticket).map_err(Error::os("listen on a Unix socket"))?;
        Ok(Self {
            ticket,
            door: Mutex::new(Some(door)),
        })
    }

    /// What the other ranks need to reach this one.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Gives `mine` to every other rank, and returns what each gave; this rank's entry is empty.
    ///
    /// All ranks call this with the same `tickets`, in rank order. They may do so repeatedly, with
    /// no barrier between the calls. A failure closes the endpoint for good, so that the peers
    /// that still need this rank fail at once too.
    pub fn exchange(
        &self,
        rank: usize,
        tickets: &[Ticket],
        mine: &[BorrowedFd],
        deadline: Instant,
    ) -> Result<Vec<Vec<OwnedFd>>, Error> {
        let mut slot = self.door.lock().unwrap_or_else(PoisonError::into_inner);
        let mut door = slot.take().ok_or_else(|| {
            Error::Invalid("an earlier exchange failed; bind a new endpoint on every rank".into())
        })?;
        self.check(rank, tickets, mine.len())?;
        let received = Exchange::new(&mut door, rank, tickets, mine).run(deadline)?;
        *slot = Some(door);
        Ok(received)
    }

    fn check(&self, rank: usize, tickets: &[Ticket], descriptors: usize) -> Result<(), Error> {
        let ranks = tickets.len();
        let repeats = |&i: &usize| tickets[..i].iter().any(|it| it.name == tickets[i].name);
        let problem = if tickets.get(rank) != Some(&self.ticket) {
            format!("ticket {rank} of {ranks} is not this rank's; gather them in rank order")
        } else if let Some(peer) = (0..ranks).find(repeats) {
            format!("rank {peer} has the ticket of an earlier rank; each must bind an endpoint")
        } else if descriptors > MAX_DESCRIPTORS {
            format!("{descriptors} descriptors were given; an exchange takes {MAX_DESCRIPTORS}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}
