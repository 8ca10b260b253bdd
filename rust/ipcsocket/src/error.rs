//! What can go wrong, and with which peer.

use std::io;

/// Why descriptors could not be passed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments make no sense.
    #[error("{0}")]
    Invalid(String),

    /// A system call failed.
    #[error("cannot {action}: {source}")]
    Os {
        /// What was being done, and with which peer.
        action: String,
        /// The system's answer.
        source: io::Error,
    },

    /// Peers closed their sockets. One failure makes others give up, so there may be several.
    #[error(
        "{} exited or given up, or cannot be reached from this host and network namespace \
         ({source})",
        subject(peers)
    )]
    Gone {
        /// The ranks that were found gone.
        peers: Vec<usize>,
        /// The system's answer for the first of `peers`.
        source: io::Error,
    },

    /// The deadline passed.
    #[error("{} not answered on the descriptor socket in time", subject(peers))]
    Late {
        /// The ranks that held the call up.
        peers: Vec<usize>,
    },

    /// A peer's socket is held by a process that must not be given a descriptor.
    #[error("the socket of rank {peer} is held by a process that {reason}")]
    Untrusted {
        /// The peer's rank.
        peer: usize,
        /// Which check it failed.
        reason: &'static str,
    },

    /// A [`Mailbox`](crate::Mailbox) of that name is open already.
    #[error(
        "the descriptor socket of rank {rank} is in use, probably by another job on this host; \
         give each job its own value of TE_OVERLAP_JOB"
    )]
    Taken {
        /// The rank that was to be bound.
        rank: usize,
    },

    /// Nothing came to a [`Mailbox`](crate::Mailbox) before the deadline.
    #[error("no rank has sent a descriptor in time")]
    Empty,

    /// The caller asked a [`Mailbox`](crate::Mailbox) to stop waiting.
    #[error("aborted by the caller")]
    Aborted,
}

impl Error {
    pub(crate) fn os(action: &str) -> impl FnOnce(io::Error) -> Self {
        let action = action.to_owned();
        move |source| Self::Os { action, source }
    }

    /// Distinguishes a peer that has closed its socket from a failure on this side.
    pub(crate) fn with_peer(peer: usize, action: &'static str) -> impl FnOnce(io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        move |source| match source.kind() {
            BrokenPipe | ConnectionRefused | ConnectionReset => Self::Gone {
                peers: vec![peer],
                source,
            },
            _ => Self::os(&format!("{action} rank {peer}"))(source),
        }
    }
}

/// "rank 1 has" or "rank 1, rank 2 have".
fn subject(ranks: &[usize]) -> String {
    let names: Vec<_> = ranks.iter().map(|rank| format!("rank {rank}")).collect();
    let verb = if ranks.len() == 1 { "has" } else { "have" };
    format!("{} {verb}", names.join(", "))
}
