//! Multicast on the host. It keeps CUDA's rules for set-up, and copies to each peer in turn.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::stream::HostStream;
use crate::device::{Multicast, OpenMulticast};
use crate::error::{Error, Result};
use crate::host_memory;
use crate::identity::DeviceId;
use crate::mapping::Mapping;
use crate::memory::{Address, Handle};
use crate::stream::Stream;

pub(super) struct HostMulticast {
    device: DeviceId,
    /// The shared object: a count of the members that have joined.
    joined: Mapping,
    members: usize,
    own: Address,
    peers: Vec<Address>,
}

impl HostMulticast {
    /// As [`Device::open_multicast`](crate::Device::open_multicast).
    pub fn open(device: DeviceId, members: usize, theirs: Option<Handle>) -> Result<OpenMulticast> {
        let (joined, file) = match theirs {
            Some(handle) => (Mapping::open(handle.descriptor()?, size_of::<u64>())?, None),
            None => Mapping::shared(size_of::<u64>()).map(|(new, file)| (new, Some(file)))?,
        };
        let multicast = Self {
            device,
            joined,
            members,
            own: 0,
            peers: Vec::new(),
        };
        Ok((Box::new(multicast), file.map(Handle::Descriptor)))
    }
}

impl Multicast for HostMulticast {
    fn join(&mut self) -> Result<()> {
        self.joined.word::<AtomicU64>(0).fetch_add(1, SeqCst);
        Ok(())
    }

    fn bind(&mut self, member: usize, buffers: &[Address]) -> Result<()> {
        let (joined, members) = (self.joined.word::<AtomicU64>(0).load(SeqCst), self.members);
        if joined != members as u64 {
            return Err(Error::System(format!(
                "{joined} of {members} devices have joined the multicast"
            )));
        }
        self.peers = buffers.to_vec();
        self.own = self.peers.remove(member);
        Ok(())
    }

    unsafe fn send(&self, offset: usize, bytes: usize, stream: Stream) -> Result<()> {
        let (from, peers) = (self.own + offset, self.peers.clone());
        // SAFETY: the caller keeps the range valid on all members until the work has run.
        let copy = move |peer: &Address| unsafe { host_memory::copy(peer + offset, from, bytes) };
        HostStream::of(stream, self.device)?.run(move || peers.iter().for_each(copy))
    }
}
