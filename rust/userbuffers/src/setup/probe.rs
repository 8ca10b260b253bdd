//! Tries a mapping of a peer's memory, with copies each way, before it is trusted.
//!
//! Each allocation has a probe word for each rank, and a rank writes only its own words.

use te_overlap_device::{Address, Device, Error, Result, Stream};

use super::layout::Layout;
use crate::group::Group;

/// The size of an entry.
pub(super) const WORD_BYTES: usize = size_of::<u32>();

/// One rank's probes of allocations that have one layout.
pub(super) struct Probe<'a> {
    device: &'a dyn Device,
    layout: Layout,
    rank: usize,
    stream: Stream<'a>,
}

impl<'a> Probe<'a> {
    pub fn of(group: &'a Group, layout: Layout, stream: Stream<'a>) -> Self {
        Self {
            device: &**group.device(),
            layout,
            rank: group.rank(),
            stream,
        }
    }

    /// Reads `rank`'s entry in `allocation`.
    ///
    /// # Safety
    /// The allocation must be mapped, and nothing else may write the entry meanwhile.
    pub unsafe fn read(&self, allocation: Address, rank: usize) -> Result<u32> {
        let (mut word, entry) = (0_u32, allocation + self.layout.probe_of(rank));
        // SAFETY: the word outlives the wait, and the caller vouches for the entry.
        unsafe {
            self.device
                .copy(&raw mut word as Address, entry, WORD_BYTES, self.stream)?
        };
        self.device.finish_stream(self.stream).map(|()| word)
    }

    /// Writes `mark` to this rank's entry in its `own` allocation, while no peer is reading it.
    pub fn write_mark(&self, own: Address, mark: u32) -> Result<()> {
        let entry = own + self.layout.probe_of(self.rank);
        // SAFETY: the mark outlives the wait, and no call has used the entry yet.
        unsafe {
            self.device
                .copy(entry, &raw const mark as Address, WORD_BYTES, self.stream)?
        };
        self.device.finish_stream(self.stream)
    }

    /// Reads each peer's mark. Only once that is right does it copy a word to that peer, as a signal
    /// between hosts does, and read it back.
    pub fn try_peers(&self, allocations: &[Address], marks: &[u32]) -> Result<()> {
        let rank = self.rank;
        let our_entry_at = |owner: usize| allocations[owner] + self.layout.probe_of(rank);
        for peer in (0..allocations.len()).filter(|&peer| peer != rank) {
            let fault = |what| {
                Err(Error::System(format!(
                    "the buffer of its group's rank {peer} maps, but {what}"
                )))
            };
            // SAFETY: the allocation is mapped, the peer has written its mark, and only this rank
            // writes its own entry.
            unsafe {
                if self.read(allocations[peer], peer)? != marks[peer] {
                    return fault("does not hold what that rank wrote");
                }
                self.device.copy(
                    our_entry_at(peer),
                    our_entry_at(rank),
                    WORD_BYTES,
                    self.stream,
                )?;
                if self.read(allocations[peer], rank)? != marks[rank] {
                    return fault("takes no copies");
                }
            }
        }
        Ok(())
    }
}
