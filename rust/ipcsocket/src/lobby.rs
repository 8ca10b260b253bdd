//! Accepted connections that have sent nothing yet. They are polled, so none holds up another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::socket::{self, Connection, Packet};

/// How many silent connections are kept, besides one for each expected process.
const MAX_STRANGERS: usize = 64;

#[derive(Debug)]
pub(crate) struct Lobby {
    pub(crate) listener: OwnedFd,
    /// Oldest first.
    silent: Vec<Connection>,
}

impl Lobby {
    pub(crate) fn open(address: &str) -> io::Result<Self> {
        let (listener, silent) = (socket::listen(address)?, Vec::new());
        Ok(Self { listener, silent })
    }

    /// The connections whose first packet has come since the last call, in the order in which they
    /// were made. Those of other users are closed. If too many are silent the oldest are closed too,
    /// those from the processes in `expected` last.
    pub(crate) fn callers(&mut self, expected: &[i32]) -> io::Result<Vec<(Connection, Packet)>> {
        // Bounded, so that a flood of callers cannot keep the deadline from being looked at.
        for _ in 0..MAX_STRANGERS {
            match socket::accept(&self.listener)? {
                Some(connection) if connection.same_user => self.silent.push(connection),
                Some(_) => {}
                None => break,
            }
        }
        let mut callers = Vec::new();
        for connection in std::mem::take(&mut self.silent) {
            match connection.receive() {
                Ok(None) => self.silent.push(connection),
                Ok(Some(packet)) => callers.push((connection, packet)),
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                Err(error) => return Err(error),
            }
        }
        while self.silent.len() > expected.len() + MAX_STRANGERS {
            let stranger = |it: &Connection| !expected.contains(&it.pid);
            let oldest = self.silent.iter().position(stranger).unwrap_or(0);
            self.silent.remove(oldest);
        }
        Ok(callers)
    }

    /// What to wait on for the next caller.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let silent = self.silent.iter().map(|it| it.fd.as_fd());
        silent.chain([self.listener.as_fd()])
    }
}
