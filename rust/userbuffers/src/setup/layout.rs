//! What a window keeps in each rank's allocation besides the buffer.

use te_overlap_device::{Error, Result};

use crate::signals::flags::flags_bytes;

/// Offsets in a rank's allocation.
///
/// ```text
/// | buffer | a probe word for each rank | outgoing, alarm | flags, or signatures that NCCL carries |
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    probes: usize,
    /// The word that this rank copies to its peers' flags.
    pub outgoing: usize,
    /// The word in which a peer that shares no page sounds the alarm.
    pub alarm: usize,
    pub flags: usize,
    /// The size of the whole.
    pub bytes: usize,
}

impl Layout {
    pub fn new(buffer_bytes: usize, ranks: usize) -> Result<Self> {
        if buffer_bytes > usize::MAX / 4 {
            return Err(Error::OutOfMemory(buffer_bytes));
        }
        let probes = buffer_bytes.next_multiple_of(256);
        let outgoing = probes + (size_of::<u32>() * ranks).next_multiple_of(256);
        let (alarm, flags) = (outgoing + 128, outgoing + 256);
        Ok(Self {
            probes,
            outgoing,
            alarm,
            flags,
            bytes: flags + flags_bytes(ranks),
        })
    }

    /// The offset of the word by which set-up tests that `rank` can reach the allocation.
    pub fn probe_of(&self, rank: usize) -> usize {
        self.probes + size_of::<u32>() * rank
    }
}
