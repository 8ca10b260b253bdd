//! What a window keeps in each rank's allocation besides the buffer.

use te_overlap_device::{Error, ProgressWords, Result};

use crate::signals::flags::flags_bytes;

/// Offsets in a rank's allocation.
///
/// ```text
/// | buffer | a scale for each rank | a scratch word | the fused GEMM's words | outgoing, alarm | flags, or signatures that NCCL carries |
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub scales: usize,
    pub scratch: usize,
    pub progress: usize,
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
        let scales = buffer_bytes.next_multiple_of(256);
        let scratch = scales + (size_of::<f32>() * ranks).next_multiple_of(256);
        let progress = scratch + 256;
        let outgoing = progress + ProgressWords::BYTES.next_multiple_of(256);
        let (alarm, flags) = (outgoing + 128, outgoing + 256);
        Ok(Self {
            scales,
            scratch,
            progress,
            outgoing,
            alarm,
            flags,
            bytes: flags + flags_bytes(ranks),
        })
    }

    /// The offset of `rank`'s entry in the table of scales.
    pub fn scale_of(&self, rank: usize) -> usize {
        self.scales + size_of::<f32>() * rank
    }
}
