//! Where callers wait until they have said something, so that a silent one holds nobody up.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::message::Message;
use crate::socket::{Connection, Listener, Received};

/// How many callers may wait, beyond the ranks expected.
const SPARE_SEATS: usize = 64;

/// A caller of the same user, with its first message.
#[derive(Debug)]
pub(crate) struct Caller {
    pub(crate) connection: Connection,
    pub(crate) message: Message,
    pub(crate) descriptors: Vec<OwnedFd>,
}

#[derive(Debug)]
pub(crate) struct Lobby {
    listener: Listener,
    /// Oldest first.
    silent: Vec<Connection>,
}

impl Lobby {
    pub(crate) fn open(address: &str) -> io::Result<Self> {
        Ok(Self {
            listener: Listener::bind(address)?,
            silent: Vec::new(),
        })
    }

    /// The callers that have spoken since last time, in the order they connected. Other users and
    /// callers that talk nonsense are dropped. When too many keep silent the oldest go, those from
    /// the processes in `expected` last.
    pub(crate) fn callers(&mut self, expected: &[libc::pid_t]) -> io::Result<Vec<Caller>> {
        // Bounded, so that a flood of callers cannot keep the deadline from being looked at.
        for _ in 0..SPARE_SEATS {
            match self.listener.accept()? {
                Some(connection) if connection.same_user => self.silent.push(connection),
                Some(_) => {}
                None => break,
            }
        }
        let mut callers = Vec::new();
        for connection in std::mem::take(&mut self.silent) {
            match connection.receive() {
                Ok(Received::Nothing) => self.silent.push(connection),
                Ok(Received::Message(message, descriptors)) => callers.push(Caller {
                    connection,
                    message,
                    descriptors,
                }),
                Err(error) if error.kind() != io::ErrorKind::ConnectionReset => return Err(error),
                Ok(Received::Garbage) | Err(_) => {}
            }
        }
        while self.silent.len() > expected.len() + SPARE_SEATS {
            let stranger = |it: &Connection| !expected.contains(&it.pid);
            let oldest = self.silent.iter().position(stranger).unwrap_or(0);
            self.silent.remove(oldest);
        }
        Ok(callers)
    }

    pub(crate) fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// What to wait on for the next caller.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let silent = self.silent.iter().map(AsFd::as_fd);
        silent.chain([self.listener()])
    }
}
