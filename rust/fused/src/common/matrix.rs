//! The operands of the kernel, and how its host twin reads and writes them.

use std::ops::Range;

use te_overlap_device::{Address, DType, host_memory};
use te_overlap_gemm::RawTensor;

/// A dense row-major matrix in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// Its first element.
    pub address: Address,
    /// How many rows.
    pub rows: usize,
    /// Elements in a row.
    pub columns: usize,
    /// Their type.
    pub dtype: DType,
}

impl From<RawTensor> for Matrix {
    /// Its row-wise elements.
    fn from(tensor: RawTensor) -> Self {
        Self {
            address: tensor.rowwise.data,
            rows: tensor.rows,
            columns: tensor.cols,
            dtype: tensor.dtype,
        }
    }
}

pub(crate) fn round(dtype: DType, values: &mut [f32]) {
    let mut bytes = vec![0; values.len() * dtype.size()];
    dtype.encode(values, &mut bytes);
    dtype.decode(&bytes, values);
}

impl Matrix {
    /// Whether each row starts on a multiple of 16 bytes, as TMA and vector loads need.
    pub(crate) fn is_aligned(&self) -> bool {
        (self.address | (self.columns * self.dtype.size())).is_multiple_of(16)
    }

    fn at(&self, row: usize, column: usize) -> Address {
        self.address + (row * self.columns + column) * self.dtype.size()
    }

    /// The values of a rectangle, row by row.
    ///
    /// # Safety
    /// The rectangle must lie within the matrix, and that in the host device's memory.
    pub unsafe fn read(&self, rows: &Range<usize>, columns: &Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; rows.len() * columns.len()];
        let mut bytes = vec![0; columns.len() * self.dtype.size()];
        for (row, values) in rows.clone().zip(values.chunks_mut(columns.len().max(1))) {
            // SAFETY: the caller vouches for the row.
            unsafe { host_memory::read(self.at(row, columns.start), &mut bytes) };
            self.dtype.decode(&bytes, values);
        }
        values
    }

    /// Rounds `values` to the matrix's type, and stores them in a rectangle.
    ///
    /// # Safety
    /// As [`read`](Self::read).
    pub unsafe fn write(&self, rows: &Range<usize>, columns: &Range<usize>, values: &[f32]) {
        let mut bytes = vec![0; columns.len() * self.dtype.size()];
        for (row, values) in rows.clone().zip(values.chunks(columns.len())) {
            self.dtype.encode(values, &mut bytes);
            // SAFETY: the caller vouches for the row.
            unsafe { host_memory::write(self.at(row, columns.start), &bytes) };
        }
    }
}
