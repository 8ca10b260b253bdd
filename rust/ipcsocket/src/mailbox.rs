//! Passing descriptors with no ticket, as Transformer Engine's own Userbuffers does.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use crate::Error;
use crate::lobby::Lobby;
use crate::socket::{self, Connection, TICK};

/// The packet that a descriptor comes with.
const DELIVERY: &[u8] = b"te-overlap";

/// What launchers set alike for all ranks of a job, and differently for two jobs on a host.
const LAUNCHER_VARIABLES: [&str; 3] = ["MASTER_PORT", "SLURM_JOB_ID", "PMIX_NAMESPACE"];

/// A socket that peers find by rank and group number alone.
///
/// The name also holds the user and the job. The job is `TE_OVERLAP_JOB` if that is set, and
/// otherwise `MASTER_PORT`, `SLURM_JOB_ID` and `PMIX_NAMESPACE` together. Descriptors never pass
/// between users. There is no secret, so **every process of the same user is trusted**; an
/// [`Endpoint`](crate::Endpoint) has no such limit.
#[derive(Debug)]
pub struct Mailbox {
    lobby: Lobby,
    delivered: VecDeque<OwnedFd>,
}

impl Mailbox {
    /// Opens the mailbox of `rank` in `group`.
    pub fn bind(rank: usize, group: u64) -> Result<Self, Error> {
        let lobby = Lobby::open(&address(rank, group)).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::Taken { rank },
            _ => Error::os("listen on a Unix socket")(error),
        })?;
        let delivered = VecDeque::new();
        Ok(Self { lobby, delivered })
    }

    /// The listening socket.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.lobby.listener.as_fd()
    }

    /// Leaves `descriptor` in the open mailbox of `peer`, without waiting for it to be taken.
    pub fn send(
        descriptor: BorrowedFd,
        peer: usize,
        group: u64,
        deadline: Instant,
        aborted: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let mut link = None;
        loop {
            if link.is_none() {
                link = Connection::to_same_user(&address(peer, group), peer)?;
            }
            let sent = (link.as_ref()).map_or(Ok(false), |it| it.send(DELIVERY, &[descriptor]));
            if sent.map_err(Error::with_peer(peer, "send a descriptor to"))? {
                return Ok(());
            } else if aborted() {
                return Err(Error::Aborted);
            } else if Instant::now() >= deadline {
                return Err(Error::Late { peers: vec![peer] });
            }
            std::thread::sleep(TICK);
        }
    }

    /// Takes the descriptor that came first, waiting for one until `deadline` or until `aborted`.
    pub fn receive(
        &mut self,
        deadline: Instant,
        aborted: impl Fn() -> bool,
    ) -> Result<OwnedFd, Error> {
        loop {
            let callers = self.lobby.callers(&[]);
            for (_, packet) in callers.map_err(Error::os("receive a descriptor"))? {
                if packet.bytes == DELIVERY && packet.descriptors.len() == 1 {
                    self.delivered.extend(packet.descriptors);
                }
            }
            if let Some(descriptor) = self.delivered.pop_front() {
                return Ok(descriptor);
            } else if aborted() {
                return Err(Error::Aborted);
            } else if Instant::now() >= deadline {
                return Err(Error::Empty);
            }
            socket::wait(self.lobby.sockets()).map_err(Error::os("wait for a descriptor"))?;
        }
    }
}

pub(crate) fn address(rank: usize, group: u64) -> String {
    let mut job = DefaultHasher::new();
    match std::env::var_os("TE_OVERLAP_JOB").filter(|name| !name.is_empty()) {
        Some(name) => name.hash(&mut job),
        None => LAUNCHER_VARIABLES.map(std::env::var_os).hash(&mut job),
    }
    let user = nix::unistd::geteuid();
    format!("te-overlap/{user}/{:x}/{group:x}/{rank}", job.finish())
}
