//! Memory of either device, and the handles by which processes share it.

use std::fmt;
use std::os::fd::OwnedFd;

use crate::error::{Error, Result};

/// An address in a device's memory.
pub type Address = usize;

/// Frees a resource when it is dropped.
pub(crate) type Guard = Box<dyn Send + Sync>;

/// A way to map another process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// A file descriptor, passed over a Unix socket.
    Descriptor,
    /// A fabric handle, which works across the hosts of an NVLink domain.
    Fabric,
    /// A legacy CUDA IPC handle.
    Ipc,
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Descriptor => "descriptor",
            Self::Fabric => "fabric",
            Self::Ipc => "ipc",
        })
    }
}

/// What another process needs to map an allocation.
pub enum Handle {
    /// For [`Sharing::Descriptor`].
    Descriptor(OwnedFd),
    /// For the other ways.
    Bytes([u8; 64]),
}

impl Handle {
    /// The descriptor, if it is one.
    pub fn descriptor(self) -> Result<OwnedFd> {
        match self {
            Self::Descriptor(fd) => Ok(fd),
            Self::Bytes(_) => Err(Error::System("a peer sent no descriptor".into())),
        }
    }

    /// The bytes, if it is no descriptor.
    pub fn bytes(self) -> Result<[u8; 64]> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Descriptor(_) => Err(Error::System("a peer sent no handle".into())),
        }
    }
}

/// Device memory that is unmapped when dropped. Its owner must first let queued work finish.
pub struct Memory {
    address: Address,
    _owner: Guard,
}

impl Memory {
    pub(crate) fn new(address: Address, owner: impl Send + Sync + 'static) -> Self {
        let _owner = Box::new(owner);
        Self { address, _owner }
    }

    /// Where it starts.
    pub fn address(&self) -> Address {
        self.address
    }
}
