//! A rank's socket.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::exchange::{Exchange, Server};
use crate::lobby::Lobby;
use crate::{Error, MAX_DESCRIPTORS, Ticket};

/// A listening socket under a random name. It leaves nothing in the file system.
#[derive(Debug)]
pub struct Endpoint {
    ticket: Ticket,
    /// `None` after a failed exchange.
    server: Mutex<Option<Server>>,
}

impl Endpoint {
    /// Starts to listen. The process that calls this must be the one that exchanges.
    pub fn bind() -> Result<Self, Error> {
        let ticket = Ticket::random().map_err(Error::os("draw a socket name"))?;
        let lobby = Lobby::open(&ticket.address()).map_err(Error::os("listen on a Unix socket"))?;
        let requests = Vec::new();
        let server = Mutex::new(Some(Server { lobby, requests }));
        Ok(Self { ticket, server })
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
        let mut slot = self.server.lock().unwrap_or_else(PoisonError::into_inner);
        let mut server = slot.take().ok_or_else(|| {
            Error::Invalid("an earlier exchange failed; bind a new endpoint on every rank".into())
        })?;
        self.check(rank, tickets, mine.len())?;
        let received = Exchange::new(rank, tickets).run(&mut server, mine, deadline)?;
        *slot = Some(server);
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

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::time::Duration;

    use super::*;
    use crate::socket::Connection;

    fn patient() -> Instant {
        Instant::now() + Duration::from_secs(120)
    }

    #[test]
    fn callers_that_are_no_rank_get_nothing_and_hold_nobody_up() {
        let endpoints = [(); 2].map(|()| Endpoint::bind().unwrap());
        let tickets = endpoints.each_ref().map(Endpoint::ticket);
        let file = File::open("/dev/null").unwrap();
        let (none, one) = (&[][..], &[file.as_fd()][..]);
        // Socket names are public, so a caller can give a rank's.
        let guess = [tickets[1].name.0, tickets[0].name.0].concat();
        let openings = [
            None,
            Some((&guess[..], none)),
            Some((&guess[..], one)),
            Some((&guess[..16], none)),
            Some((&guess[..7], none)),
            Some((&[7; 200], &[file.as_fd(); 20])),
        ];
        let callers = openings.map(|opening| {
            let caller = Connection::to_same_user(&tickets[0].address(), 0);
            let caller = caller.unwrap().unwrap();
            if let Some((packet, descriptors)) = opening {
                assert!(caller.send(packet, descriptors).unwrap());
            }
            caller
        });

        let received = std::thread::scope(|scope| {
            scope.spawn(|| endpoints[1].exchange(1, &tickets, none, patient()).unwrap());
            endpoints[0].exchange(0, &tickets, one, patient()).unwrap()
        });
        assert!(received.iter().all(Vec::is_empty));
        for caller in callers {
            assert!(matches!(caller.receive(), Ok(None) | Err(_)));
        }
    }

    #[test]
    fn descriptors_from_a_listener_without_the_secret_are_refused() {
        let endpoints = [(); 2].map(|()| Endpoint::bind().unwrap());
        let tickets = endpoints.each_ref().map(Endpoint::ticket);
        let mut expected = tickets;
        expected[1].response.0[0] ^= 1;
        let file = File::open("/dev/null").unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| endpoints[1].exchange(1, &tickets, &[file.as_fd()], patient()));
            let refusal = endpoints[0].exchange(0, &expected, &[], patient());
            assert!(matches!(refusal, Err(Error::Untrusted { peer: 1, .. })));
        });
    }

    /// Such is a process that has taken a dead rank's name, and so has heard only that rank's challenge.
    #[test]
    fn a_listener_without_this_ranks_secret_gets_no_descriptor() {
        let endpoints = [(); 2].map(|()| Endpoint::bind().unwrap());
        let tickets = endpoints.each_ref().map(Endpoint::ticket);
        let mut guessed = tickets;
        guessed[0].challenge.0[0] ^= 1;
        let file = File::open("/dev/null").unwrap();
        std::thread::scope(|scope| {
            let listener = scope.spawn(|| endpoints[1].exchange(1, &guessed, &[], patient()));
            let exchange = endpoints[0].exchange(0, &tickets, &[file.as_fd()], patient());
            assert!(exchange.is_err() && listener.join().unwrap().is_err());
        });
    }
}
