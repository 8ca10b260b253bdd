//! Set-up over the caller's NCCL communicator.

use std::sync::Arc;

use te_overlap_device::{Address, Memory};
use te_overlap_userbuffers::{Communicator, Identity};

use super::grow_only::GrowOnly;
use crate::{Bootstrap, Device, OwnedStream, Result};

pub(super) struct OverNccl {
    communicator: Arc<Communicator>,
    device: Arc<dyn Device>,
    stream: OwnedStream,
    records: GrowOnly<Memory>,
    rank: usize,
    ranks: usize,
}

impl OverNccl {
    pub fn new(device: Arc<dyn Device>, communicator: Communicator) -> Result<Self> {
        let (rank, ranks) = communicator.place()?;
        Ok(Self {
            communicator: Arc::new(communicator),
            stream: device.create_stream(0)?,
            records: GrowOnly::new(),
            device,
            rank,
            ranks,
        })
    }
}

impl Bootstrap for OverNccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let (device, stream) = (&*self.device, self.stream.stream());
        let allocate = |bytes| device.allocate(bytes);
        let start = self.records.get(all.len(), false, allocate)?.address();
        let own = start + self.rank * mine.len();
        // SAFETY: `all` has a record for each rank, and so has the memory. Both slices outlive the
        // wait, which is reached after any error too.
        let queued = unsafe {
            let communicator = &self.communicator;
            device
                .copy(own, mine.as_ptr() as Address, mine.len(), stream)
                .and_then(|()| communicator.all_gather(device, own, start, mine.len(), stream))
                .and_then(|()| device.copy(all.as_mut_ptr() as Address, start, all.len(), stream))
        };
        queued.and(device.finish_stream(stream))
    }

    fn identity(&self) -> Identity {
        Identity::in_group(self.rank, self.ranks).on(&*self.device)
    }

    fn communicator(&self) -> Option<Arc<Communicator>> {
        Some(self.communicator.clone())
    }
}
