//! One all-to-all exchange. Each rank fetches from every peer, and serves every peer's request.
//!
//! ```text
//! fetcher                                     owner
//!   connect; same user?
//!   own name, the owner's challenge     ->    same user? right challenge? the process of that name?
//!   right response?                     <-    the owner's response, with its descriptors
//! ```
//!
//! Nothing blocks, so nothing can deadlock. A rank keeps its connection to a peer until it has both
//! fetched from it and served it, so a peer that dies or gives up is noticed at once.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use crate::lobby::Lobby;
use crate::socket::{self, Connection};
use crate::ticket::Token;
use crate::{Error, Ticket};

/// The most unanswered requests in a whole group, or one for each rank if that is more. Linux limits
/// the descriptors that a user has in flight to `RLIMIT_NOFILE`, which is often 1024.
const MAX_REQUESTS: usize = 64;

/// The part of an endpoint that lasts from one exchange to the next.
#[derive(Debug)]
pub(crate) struct Server {
    pub(crate) lobby: Lobby,
    /// Unserved requests with the right challenge, by the name that they gave. Those of quick peers
    /// are for the next exchange.
    pub(crate) requests: Vec<(Token, Connection)>,
}

#[derive(Default)]
struct Peer {
    /// From this rank to the peer's socket.
    link: Option<Connection>,
    is_asked: bool,
    received: Option<Vec<OwnedFd>>,
    /// The connection on which the peer has been served. Closing it early would tell the peer that
    /// this rank has given up.
    served: Option<Connection>,
}

impl Peer {
    fn is_done(&self) -> bool {
        self.received.is_some() && self.served.is_some()
    }

    fn is_silent(&self) -> bool {
        self.is_asked && self.received.is_none()
    }
}

pub(crate) struct Exchange<'a> {
    rank: usize,
    tickets: &'a [Ticket],
    /// This rank's own entry is unused.
    peers: Vec<Peer>,
}

impl<'a> Exchange<'a> {
    pub(crate) fn new(rank: usize, tickets: &'a [Ticket]) -> Self {
        let peers = tickets.iter().map(|_| Peer::default()).collect();
        Self {
            rank,
            tickets,
            peers,
        }
    }

    pub(crate) fn run(
        mut self,
        server: &mut Server,
        mine: &[BorrowedFd],
        deadline: Instant,
    ) -> Result<Vec<Vec<OwnedFd>>, Error> {
        loop {
            self.fetch_from_all()?;
            self.serve(server, mine)?;
            let unfinished = self.peers_where(|peer| !peer.is_done());
            if unfinished.is_empty() {
                let received = self.peers.into_iter().map(|peer| peer.received);
                return Ok(received.map(Option::unwrap_or_default).collect());
            }
            if Instant::now() >= deadline {
                // Peers that have not been asked yet are named only if no other is to blame.
                let silent = self.peers_where(Peer::is_silent);
                let peers = Some(silent).filter(|silent| !silent.is_empty());
                let peers = peers.unwrap_or(unfinished);
                return Err(Error::Late { peers });
            }
            let link = |&peer: &usize| Some(self.peers[peer].link.as_ref()?.fd.as_fd());
            let sockets = (server.lobby.sockets()).chain(unfinished.iter().filter_map(link));
            socket::wait(sockets).map_err(Error::os("wait for the peers"))?;
        }
    }

    /// Goes on after a peer that has gone, so that the error names all of those.
    fn fetch_from_all(&mut self) -> Result<(), Error> {
        let (mut peers, mut cause) = (Vec::new(), None);
        for peer in self.peers_where(|peer| !peer.is_done()) {
            match self.fetch(peer) {
                Err(Error::Gone { source, .. }) => {
                    peers.push(peer);
                    cause.get_or_insert(source);
                }
                other => other?,
            }
        }
        cause.map_or(Ok(()), |source| Err(Error::Gone { peers, source }))
    }

    /// Connects, takes the reply and sends the request, as far as each is due and possible.
    fn fetch(&mut self, peer: usize) -> Result<(), Error> {
        let (own, ticket) = (&self.tickets[self.rank], &self.tickets[peer]);
        let unanswered = self.peers.iter().filter(|peer| peer.is_silent()).count();
        let may_ask = unanswered < (MAX_REQUESTS / self.peers.len()).max(1);
        let state = &mut self.peers[peer];
        let failed = |action| Error::with_peer(peer, action);
        if state.link.is_none() {
            state.link = Connection::to_same_user(&ticket.address(), peer)?;
        }
        let Some(link) = &state.link else {
            return Ok(());
        };
        if let Some(reply) = link.receive().map_err(failed("receive descriptors from"))? {
            if !state.is_silent() || !ticket.response.matches(&reply.bytes) {
                let reason = "does not know that rank's secret";
                return Err(Error::Untrusted { peer, reason });
            }
            state.received = Some(reply.descriptors);
        } else if !state.is_asked && may_ask {
            let request = [own.name.0, ticket.challenge.0].concat();
            state.is_asked = link.send(&request, &[]).map_err(failed("ask"))?;
        }
        Ok(())
    }

    fn serve(&mut self, server: &mut Server, mine: &[BorrowedFd]) -> Result<(), Error> {
        let own = &self.tickets[self.rank];
        let pid_of = |peer: &Peer| peer.link.as_ref().map(|link| link.pid);
        let expected = Vec::from_iter(self.peers.iter().filter_map(pid_of));
        let callers = server.lobby.callers(&expected);
        for (caller, request) in callers.map_err(Error::os("accept a peer's connection"))? {
            if let Some((name, challenge)) = request.bytes.split_first_chunk()
                && own.challenge.matches(challenge)
            {
                server.requests.push((Token(*name), caller));
            }
        }
        for (name, caller) in std::mem::take(&mut server.requests) {
            let peer = self.tickets.iter().position(|ticket| ticket.name == name);
            let is_due = |&peer: &usize| {
                self.peers[peer].served.is_none() && pid_of(&self.peers[peer]) == Some(caller.pid)
            };
            let send = |peer| {
                let sent = caller.send(&own.response.0, mine);
                sent.map_err(Error::with_peer(peer, "send descriptors to"))
            };
            match peer.filter(is_due) {
                Some(peer) if send(peer)? => self.peers[peer].served = Some(caller),
                _ => server.requests.push((name, caller)),
            }
        }
        Ok(())
    }

    fn peers_where(&self, test: impl Fn(&Peer) -> bool) -> Vec<usize> {
        let peers = (0..self.peers.len()).filter(|&peer| peer != self.rank);
        peers.filter(|&peer| test(&self.peers[peer])).collect()
    }
}
