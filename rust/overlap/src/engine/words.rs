//! The few words of device memory that an engine keeps in its window, after the buffer.

use te_overlap_device::{Address, DType, Result};
use te_overlap_fused::ProgressWords;
use te_overlap_userbuffers::Window;

use crate::capacity::{BufferShape, Buffers, Capacity};

const ALIGNMENT: usize = 256;

/// Their offsets in each rank's window. All are 0 at first.
///
/// ```text
/// | buffer and its scales | an FP8 scale for each rank | a scratch word | the fused GEMM's words |
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Words {
    scales: usize,
    scratch: usize,
}

impl Words {
    pub fn after(capacity: &Capacity, ranks: usize) -> Self {
        let scales = capacity.packed_scales().end.next_multiple_of(ALIGNMENT);
        let scratch = scales + (size_of::<f32>() * ranks).next_multiple_of(ALIGNMENT);
        Self { scales, scratch }
    }

    /// The bytes that the window needs.
    pub fn end(self) -> usize {
        self.scratch + ALIGNMENT + ProgressWords::BYTES
    }

    /// The table of scales in the memory of `rank`: an `f32` for each rank.
    pub fn scales(self, window: &Window, rank: usize) -> Address {
        window.buffer(rank) + self.scales
    }

    /// All ranks' tables of scales, in place of the buffers in `buffers`.
    pub fn scale_table(self, window: &Window, buffers: &Buffers) -> Result<Buffers> {
        let ranks = buffers.addresses.len();
        Ok(Buffers {
            addresses: (0..ranks).map(|rank| self.scales(window, rank)).collect(),
            capacity: Capacity::new(BufferShape::new(ranks, 1, DType::F32), ranks)?,
            ..buffers.clone()
        })
    }

    /// An `f32` of this rank's.
    pub fn scratch(self, window: &Window) -> Address {
        window.buffer(window.group().rank()) + self.scratch
    }

    /// The words through which this rank's fused GEMM and streams see each other.
    pub fn progress(self, window: &Window) -> ProgressWords {
        ProgressWords(self.scratch(window) + ALIGNMENT)
    }
}
