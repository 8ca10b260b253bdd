//! One all-to-all exchange: a single loop that moves every pair of ranks along.
//!
//! ```text
//! giver                                    taker
//!   connect; same user?
//!   Hello (own name, taker's knock)  ->    same user? right knock? the process behind that name?
//!   right answer?                    <-    Ready (taker's answer), to one giver at a time
//!   Descriptors                      ->
//! ```
//!
//! Each rank is a giver and a taker to every other. Nothing blocks, so nothing can deadlock, and an
//! open connection to every unfinished peer shows its death at once. Linux limits the descriptors
//! that a user has in flight to `RLIMIT_NOFILE`, often 1024; taking from one giver at a time keeps
//! them to four a rank.

use std::io;
use std::mem::replace;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use crate::lobby::Lobby;
use crate::message::Message;
use crate::socket::{self, Connection, Received, TICK};
use crate::ticket::Token;
use crate::{Error, Ticket};

/// The part of an endpoint that lasts from one exchange to the next.
#[derive(Debug)]
pub(crate) struct Door {
    lobby: Lobby,
    /// Callers that knew the knock, by the name they gave. A quick peer may be here for the next
    /// exchange already.
    greeted: Vec<(Token, Connection)>,
}

impl Door {
    pub(crate) fn open(ticket: &Ticket) -> io::Result<Self> {
        Ok(Self {
            lobby: Lobby::open(&ticket.address())?,
            greeted: Vec::new(),
        })
    }
}

/// This rank's descriptors on their way to a peer.
enum Give {
    Unconnected,
    Connected(Connection),
    Greeted(Connection),
    Invited(Connection),
    Done,
}

/// A peer's descriptors on their way here.
enum Take {
    Unheard,
    Queued(Connection),
    Invited(Connection),
    Done(Vec<OwnedFd>),
}

struct Peer {
    /// The process that listens under the peer's name, known once connected.
    pid: Option<libc::pid_t>,
    give: Give,
    take: Take,
}

pub(crate) struct Exchange<'a> {
    door: &'a mut Door,
    own: Ticket,
    tickets: &'a [Ticket],
    mine: &'a [BorrowedFd<'a>],
    peers: Vec<Peer>,
    /// Whether a step was taken in this pass, after which another may be possible without news.
    moved: bool,
}

impl<'a> Exchange<'a> {
    pub(crate) fn new(
        door: &'a mut Door,
        rank: usize,
        tickets: &'a [Ticket],
        mine: &'a [BorrowedFd<'a>],
    ) -> Self {
        let unmet = |_| Peer {
            pid: None,
            give: Give::Unconnected,
            take: Take::Unheard,
        };
        let mut peers: Vec<_> = tickets.iter().map(unmet).collect();
        peers[rank].give = Give::Done;
        peers[rank].take = Take::Done(Vec::new());
        Self {
            door,
            own: tickets[rank],
            tickets,
            mine,
            peers,
            moved: false,
        }
    }

    pub(crate) fn run(mut self, deadline: Instant) -> Result<Vec<Vec<OwnedFd>>, Error> {
        loop {
            self.moved = false;
            self.pass()?;
            let unfinished =
                |it: &Peer| !matches!((&it.give, &it.take), (Give::Done, Take::Done(_)));
            if !self.peers.iter().any(unfinished) {
                break;
            }
            if Instant::now() >= deadline {
                // Peers that merely wait their turn are named only if nobody else is to blame.
                let mut peers = self.silent();
                if peers.is_empty() {
                    peers = self.ranks_where(unfinished);
                }
                return Err(Error::Late { peers });
            }
            if !self.moved {
                self.sleep(deadline)?;
            }
        }
        let received = self.peers.into_iter().map(|peer| match peer.take {
            Take::Done(descriptors) => descriptors,
            _ => unreachable!("the loop ends when every peer is done"),
        });
        Ok(received.collect())
    }

    /// Tries one step with each peer in each direction.
    fn pass(&mut self) -> Result<(), Error> {
        self.admit()?;
        let mut gone = Vec::new();
        let mut cause = None;
        for peer in 0..self.peers.len() {
            match self.give(peer).and_then(|()| self.take(peer)) {
                Err(Error::Gone { source, .. }) => {
                    gone.push(peer);
                    cause.get_or_insert(source);
                }
                other => other?,
            }
        }
        let Some(source) = cause else { return Ok(()) };
        let mut silent = self.silent();
        silent.retain(|peer| !gone.contains(peer));
        Err(Error::Gone {
            peers: gone,
            silent,
            source,
        })
    }

    /// Matches callers to ranks.
    fn admit(&mut self) -> Result<(), Error> {
        let expected: Vec<_> = self.peers.iter().filter_map(|peer| peer.pid).collect();
        let callers = self.door.lobby.callers(&expected);
        for caller in callers.map_err(Error::os("accept a peer's connection"))? {
            if let Message::Hello { from, knock } = caller.message
                && knock == self.own.knock
            {
                self.door.greeted.push((from, caller.connection));
            }
        }
        for (from, connection) in std::mem::take(&mut self.door.greeted) {
            let rank = self.tickets.iter().position(|ticket| ticket.name == from);
            match rank.map(|rank| &mut self.peers[rank]) {
                Some(Peer { pid: Some(pid), .. }) if *pid != connection.pid => {}
                Some(Peer {
                    pid: Some(_),
                    take: take @ Take::Unheard,
                    ..
                }) => *take = Take::Queued(connection),
                _ => self.door.greeted.push((from, connection)),
            }
        }
        Ok(())
    }

    fn give(&mut self, peer: usize) -> Result<(), Error> {
        let ticket = self.tickets[peer];
        let failed = |action| Error::with_peer(peer, action);
        let untrusted = |reason| Err(Error::Untrusted { peer, reason });
        let state = &mut self.peers[peer];
        let before = std::mem::discriminant(&state.give);
        state.give = match replace(&mut state.give, Give::Done) {
            Give::Unconnected => {
                match Connection::to(&ticket.address()).map_err(failed("connect to"))? {
                    None => Give::Unconnected,
                    Some(link) if link.same_user => Give::Connected(link),
                    Some(_) => return untrusted("runs as another user"),
                }
            }
            Give::Connected(link) => {
                let hello = Message::Hello {
                    from: self.own.name,
                    knock: ticket.knock,
                };
                if link.send(hello, &[]).map_err(failed("greet"))? {
                    // Only now may the peer be invited, so that if this rank dies after taking,
                    // the peer has a connection from it on which to notice.
                    state.pid = Some(link.pid);
                    Give::Greeted(link)
                } else {
                    Give::Connected(link)
                }
            }
            Give::Greeted(link) => match link.receive().map_err(failed("hear from"))? {
                Received::Nothing => Give::Greeted(link),
                Received::Message(Message::Ready { answer }, _) if answer == ticket.answer => {
                    Give::Invited(link)
                }
                _ => return untrusted("does not know that rank's secret"),
            },
            Give::Invited(link) => {
                let count = u8::try_from(self.mine.len()).expect("checked by the endpoint");
                let sent = link.send(Message::Descriptors { count }, self.mine);
                if sent.map_err(failed("send descriptors to"))? {
                    Give::Done
                } else {
                    Give::Invited(link)
                }
            }
            Give::Done => Give::Done,
        };
        self.moved |= before != std::mem::discriminant(&state.give);
        Ok(())
    }

    fn take(&mut self, peer: usize) -> Result<(), Error> {
        let failed = |action| Error::with_peer(peer, action);
        let state = &self.peers[peer].take;
        let (Take::Queued(link) | Take::Invited(link)) = state else {
            return Ok(());
        };
        let invited = |take: &Take| matches!(take, Take::Invited(_));
        match link.receive().map_err(failed("receive descriptors from"))? {
            Received::Message(Message::Descriptors { .. }, descriptors) if invited(state) => {
                self.peers[peer].take = Take::Done(descriptors);
                self.moved = true;
            }
            Received::Nothing if !self.peers.iter().any(|it| invited(&it.take)) => {
                let answer = self.own.answer;
                let sent = link.send(Message::Ready { answer }, &[]);
                if sent.map_err(failed("invite"))? {
                    let take = &mut self.peers[peer].take;
                    if let Take::Queued(link) = replace(take, Take::Unheard) {
                        *take = Take::Invited(link);
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn sleep(&self, deadline: Instant) -> Result<(), Error> {
        let mut limit = deadline.saturating_duration_since(Instant::now());
        let mut sockets: Vec<_> = self.door.lobby.sockets().collect();
        for peer in &self.peers {
            match &peer.give {
                Give::Greeted(link) => sockets.push(link.as_fd()),
                Give::Done => {}
                _ => limit = limit.min(TICK),
            }
            if let Take::Queued(link) | Take::Invited(link) = &peer.take {
                sockets.push(link.as_fd());
            }
        }
        if !self
            .peers
            .iter()
            .any(|it| matches!(it.take, Take::Invited(_)))
            && self
                .peers
                .iter()
                .any(|it| matches!(it.take, Take::Queued(_)))
        {
            // An invitation could not be sent.
            limit = limit.min(TICK);
        }
        socket::wait(sockets.into_iter(), limit).map_err(Error::os("wait for the peers"))
    }

    /// The peers whose turn it is to speak.
    fn silent(&self) -> Vec<usize> {
        self.ranks_where(|peer| matches!(peer.take, Take::Unheard | Take::Invited(_)))
    }

    fn ranks_where(&self, test: impl Fn(&Peer) -> bool) -> Vec<usize> {
        let ranks = 0..self.peers.len();
        ranks.filter(|&rank| test(&self.peers[rank])).collect()
    }
}
