//! An array whose type is known only when a kernel runs.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::host_memory::{self, read_f32};
use crate::kernel::{Grid, Source};
use crate::memory::Address;
use crate::source;

pub(super) const HEADERS: &[Source] = &[source!("elements.cuh"), source!("values.cuh")];

const THREADS: u32 = 256;

/// Elements that follow each other in memory.
#[derive(Clone, Copy, Debug)]
pub struct Values {
    /// Where they start.
    pub start: Address,
    /// How many there are.
    pub count: usize,
    /// Their type.
    pub dtype: DType,
    /// An `f32` by which they were multiplied before they were stored, or 0.
    pub scale: Address,
}

/// The same as `Values` in `values.cuh`.
#[repr(C)]
pub(super) struct RawValues {
    start: Address,
    scale: Address,
    dtype: u32,
    size: u32,
}

impl Values {
    /// With no scale.
    pub fn new(start: Address, count: usize, dtype: DType) -> Self {
        Self {
            start,
            count,
            dtype,
            scale: 0,
        }
    }

    /// As many of the same kind, at `start`.
    pub fn at(self, start: Address) -> Self {
        Self { start, ..self }
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    #[allow(clippy::cast_possible_truncation, reason = "at most 4")]
    pub(super) fn raw(&self) -> RawValues {
        RawValues {
            start: self.start,
            scale: self.scale,
            dtype: self.dtype as u32,
            size: self.dtype.size() as u32,
        }
    }

    /// A thread for each element.
    pub(super) fn grid(&self) -> Result<Grid> {
        let blocks = u32::try_from(self.count.div_ceil(THREADS as usize).max(1));
        let blocks = blocks.map_err(|_| Error::Invalid("too many values for one kernel".into()))?;
        Ok(Grid::new(blocks, THREADS))
    }

    /// Their bytes, and their values as they are stored.
    ///
    /// # Safety
    /// They must be valid host memory.
    pub(super) unsafe fn read(&self) -> (Vec<u8>, Vec<f32>) {
        let (mut bytes, mut stored) = (vec![0; self.bytes()], vec![0.0; self.count]);
        // SAFETY: the caller's promise is passed on.
        unsafe { host_memory::read(self.start, &mut bytes) };
        self.dtype.decode(&bytes, &mut stored);
        (bytes, stored)
    }

    /// The magnitude of the scale.
    ///
    /// # Safety
    /// Any scale must be valid host memory.
    pub(super) unsafe fn factor(&self) -> f32 {
        match self.scale {
            0 => 1.0,
            // SAFETY: the caller's promise is passed on.
            scale => unsafe { read_f32(scale) }.abs(),
        }
    }
}
