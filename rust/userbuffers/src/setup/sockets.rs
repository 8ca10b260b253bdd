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
pub(super) type Descriptors = Result<Vec<Vec<OwnedFd>>, Fault>;

/// Why sockets do not join the ranks.
#[derive(Clone)]
pub(super) struct Fault {
    pub error: Error,
    pub origin: Origin,
}

impl Fault {
    fn new(origin: Origin, error: Error) -> Self {
        Self { error, origin }
    }

    /// A rank that fails closes its sockets, so a peer that has gone or is late is only a symptom.
    fn of_exchange(error: &SocketError, peers: &[Peer]) -> Self {
        let (ranks, predicate) = match error {
            SocketError::Gone { peers, .. } => (peers, "has closed its socket"),
            SocketError::Late { peers } => (peers, "has not answered on its socket in time"),
            _ => return Self::new(Origin::Here, Error::System(error.to_string())),
        };
        let named = ranks.iter().map(|&rank| &peers[rank].identity);
        Self::new(
            Origin::AtAPeer,
            Error::System(Identity::each_who(named, predicate)),
        )
    }
}

/// Where a rank's socket is.
pub(super) struct Contact<'a> {
    /// Empty if the rank could not bind one.
    pub ticket: &'a [u8],
    /// Whether it shares this rank's kernel and network namespace.
    pub is_reachable: bool,
}

struct Connected {
    endpoint: Endpoint,
    tickets: Vec<Ticket>,
}

/// This rank's socket with all ranks' tickets, or why sockets cannot join the ranks.
pub(super) struct Sockets(Result<Connected, Fault>);

impl Sockets {
    pub fn new(endpoint: Result<Endpoint>, contacts: &[Contact]) -> Self {
        let ticket = |contact: &Contact| Some(Ticket::from_bytes(contact.ticket.try_into().ok()?));
        let one_host = contacts.iter().all(|contact| contact.is_reachable);
        let unavailable =
            |origin, reason: &str| Err(Fault::new(origin, Error::Unavailable(reason.into())));
        Self(match (endpoint, contacts.iter().map(ticket).collect()) {
            (Err(error), _) => Err(Fault::new(Origin::Here, error)),
            (Ok(endpoint), Some(tickets)) if one_host => Ok(Connected { endpoint, tickets }),
            (_, Some(_)) => unavailable(
                Origin::Here,
                "the ranks share no kernel and network namespace",
            ),
            (_, None) => unavailable(Origin::AtAPeer, "a peer could not bind a socket"),
        })
    }

    /// Gives `mine` to all, and returns what each rank gave.
    pub fn exchange(&self, group: &Group, peers: &[Peer], mine: &[BorrowedFd]) -> Descriptors {
        let Connected { endpoint, tickets } = self.0.as_ref().map_err(Fault::clone)?;
        let timeout = group.config().timeout.unwrap_or(Duration::MAX);
        let deadline = Instant::now() + timeout.clamp(*PATIENCE.start(), *PATIENCE.end());
        endpoint
            .exchange(group.rank(), tickets, mine, deadline)
            .map_err(|error| Fault::of_exchange(&error, peers))
    }
}

/// The handle, if it is of the kind that travels by socket.
pub(super) fn descriptor_of(handle: Option<&Handle>) -> Option<BorrowedFd<'_>> {
    match handle? {
        Handle::Descriptor(descriptor) => Some(descriptor.as_fd()),
        Handle::Bytes(_) => None,
    }
}

/// The handle, if it is of the kind that travels in the all-gather. Otherwise nothing.
pub(super) fn bytes_of(handle: Option<&Handle>) -> Vec<u8> {
    match handle {
        Some(Handle::Bytes(bytes)) => bytes.to_vec(),
        Some(Handle::Descriptor(_)) | None => Vec::new(),
    }
}

/// The handle that `rank` sent: its `bytes` from the all-gather, or else its last descriptor.
pub(super) fn handle_from(
    rank: usize,
    bytes: &[u8],
    descriptors: &mut Descriptors,
) -> Result<Handle> {
    if let Ok(bytes) = bytes.try_into() {
        return Ok(Handle::Bytes(bytes));
    }
    let last = descriptors.as_mut().map_err(|fault| fault.error.clone())?[rank].pop();
    last.map(Handle::Descriptor)
        .ok_or_else(|| Error::System(format!("rank {rank} sent no handle")))
}
