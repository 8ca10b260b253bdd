//! Gets handles to the other ranks: descriptors over Unix sockets, the rest by the all-gather.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use te_overlap_device::{Error, Handle, Result};
use te_overlap_ipcsocket::{Endpoint, Error as SocketError, Ticket};

use super::record::Origin;
use crate::group::Group;
use crate::identity::Identity;
use crate::process::Peer;

/// The ranks have just left an all-gather together, so this is plenty for a healthy group.
const PATIENCE: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(600);

/// The descriptors that each rank has sent, or why none came.
pub(super) type Descriptors = Result<Vec<Vec<OwnedFd>>, (Origin, Error)>;

/// This rank's socket, and what a round has told it of the others.
pub(super) struct Sockets {
    own: Result<Endpoint>,
    /// Each rank's [`ticket`](Self::ticket).
    pub tickets: Vec<Vec<u8>>,
    /// Whether all ranks share a kernel and a network namespace.
    pub are_reachable: bool,
}

impl Sockets {
    /// A failure shows only in [`exchange`](Self::exchange), as some ways of sharing need no socket.
    pub fn bind() -> Self {
        Self {
            own: Endpoint::bind().map_err(|error| Error::System(error.to_string())),
            tickets: Vec::new(),
            are_reachable: true,
        }
    }

    /// What peers need to reach this rank's socket. Empty if it has none.
    pub fn ticket(&self) -> Vec<u8> {
        (self.own.as_ref()).map_or(Vec::new(), |own| own.ticket().to_bytes().to_vec())
    }

    /// Gives `mine` to all, and returns what each rank gave.
    pub fn exchange(&self, group: &Group, peers: &[Peer], mine: &[BorrowedFd]) -> Descriptors {
        let unavailable = |origin, reason: &str| Err((origin, Error::Unavailable(reason.into())));
        let own = self.own.as_ref().map_err(|it| (Origin::Here, it.clone()))?;
        let parse = |bytes: &Vec<u8>| Some(Ticket::from_bytes(bytes[..].try_into().ok()?));
        let Some(tickets): Option<Vec<_>> = self.tickets.iter().map(parse).collect() else {
            return unavailable(Origin::AtAPeer, "a peer could not bind a socket");
        };
        if !self.are_reachable {
            let reason = "the ranks share no kernel and network namespace";
            return unavailable(Origin::Here, reason);
        }
        let timeout = group.config.timeout.unwrap_or(Duration::MAX);
        let deadline = Instant::now() + timeout.clamp(*PATIENCE.start(), *PATIENCE.end());
        // A rank that fails closes its socket, so a peer that has gone or is late is only a symptom.
        let (ranks, predicate) = match own.exchange(group.rank(), &tickets, mine, deadline) {
            Ok(descriptors) => return Ok(descriptors),
            Err(SocketError::Gone { peers, .. }) => (peers, "has closed its socket"),
            Err(SocketError::Late { peers }) => (peers, "has not answered on its socket in time"),
            Err(error) => return Err((Origin::Here, Error::System(error.to_string()))),
        };
        let who = Identity::each_who(ranks.iter().map(|&rank| &peers[rank].identity), predicate);
        Err((Origin::AtAPeer, Error::System(who)))
    }
}

/// The handle, if it is of the kind that travels by socket.
pub(super) fn descriptor_of(handle: &Option<Handle>) -> Option<BorrowedFd<'_>> {
    match handle {
        Some(Handle::Descriptor(descriptor)) => Some(descriptor.as_fd()),
        _ => None,
    }
}

/// The handle, if it is of the kind that travels in the all-gather. Otherwise empty.
pub(super) fn bytes_of(handle: &Option<Handle>) -> Vec<u8> {
    match handle {
        Some(Handle::Bytes(bytes)) => bytes.to_vec(),
        _ => Vec::new(),
    }
}

/// The handle that `rank` sent: its `bytes` from the all-gather, or else its last descriptor.
pub(super) fn handle_from(rank: usize, bytes: &[u8], sent: &mut Descriptors) -> Result<Handle> {
    if let Ok(bytes) = bytes.try_into() {
        return Ok(Handle::Bytes(bytes));
    }
    let last = sent.as_mut().map_err(|(_, error)| error.clone())?[rank].pop();
    last.map(Handle::Descriptor)
        .ok_or_else(|| Error::System(format!("rank {rank} sent no handle")))
}
