//! A matrix in device memory, described by its addresses.

use std::fmt;
use std::ops::Range;

use te_overlap_device::{Address, DType};

use crate::format::{Form, Scaling};

/// One of the two forms in which a tensor may be stored. An address of 0 means "none".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The elements.
    pub data: Address,
    /// What FP8 elements are multiplied by when they are read.
    pub scale_inv: Address,
    /// How many scales there are.
    pub scales: usize,
}

/// A dense matrix, by address. An address of 0 means "none".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawTensor {
    /// The product of all dimensions but the last.
    pub rows: usize,
    /// The last dimension.
    pub cols: usize,
    /// The elements' type.
    pub dtype: DType,
    /// How they are scaled.
    pub scaling: Scaling,
    /// Stored row by row.
    pub rowwise: Usage,
    /// FP8 stored as the transpose, or MXFP8 stored row by row and scaled down the columns.
    pub columnwise: Usage,
    /// An `f32` by which an FP8 result is multiplied before it is rounded.
    pub scale: Address,
    /// An `f32` that gets the largest magnitude of an FP8 result.
    pub amax: Address,
}

impl RawTensor {
    /// A row-major matrix with no scales.
    #[inline]
    pub fn new(data: Address, rows: usize, cols: usize, dtype: DType) -> Self {
        Self {
            rows,
            cols,
            dtype,
            scaling: Scaling::PerTensor,
            rowwise: Usage {
                data,
                ..Usage::default()
            },
            columnwise: Usage::default(),
            scale: 0,
            amax: 0,
        }
    }

    /// How many elements it has.
    #[inline]
    pub fn count(&self) -> usize {
        self.rows.saturating_mul(self.cols)
    }

    /// The same tensor with `usage` as its only form.
    pub fn only(mut self, form: Form, usage: Usage) -> Self {
        (self.rowwise, self.columnwise) = match form {
            Form::Rowwise => (usage, Usage::default()),
            Form::Columnwise => (Usage::default(), usage),
        };
        self
    }

    /// Bytes in a row.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.cols.saturating_mul(self.dtype.size())
    }

    /// The same memory with another shape. Nothing is checked.
    pub fn with_shape(mut self, rows: usize, cols: usize) -> Self {
        (self.rows, self.cols) = (rows, cols);
        self
    }

    /// The addresses of its row-wise elements.
    #[inline]
    pub fn addresses(&self) -> Range<Address> {
        self.extent(self.rowwise)
    }

    /// The addresses of one usage's elements; empty if it has none.
    #[inline]
    pub fn extent(&self, usage: Usage) -> Range<Address> {
        extent(usage.data, self.count(), self.dtype.size())
    }

    /// The addresses of one usage's scales; empty if it has none.
    #[inline]
    pub fn scales_extent(&self, usage: Usage) -> Range<Address> {
        extent(usage.scale_inv, usage.scales.max(1), self.scale_size())
    }

    /// Rows of a row-major tensor that has at most one scale. The range is not checked.
    pub fn some_rows(&self, rows: &Range<usize>) -> Self {
        let rest = self.skip(rows.start * self.cols, 0);
        rest.with_shape(rows.len(), self.cols)
    }

    /// The tensor that starts so many `elements` and `scales` later in each usage. Nothing is checked.
    pub fn skip(&self, elements: usize, scales: usize) -> Self {
        let moved = |address: Address, bytes: usize| match address {
            0 => 0,
            _ => address.wrapping_add(bytes),
        };
        let mut rest = *self;
        for usage in [&mut rest.rowwise, &mut rest.columnwise] {
            usage.data = moved(usage.data, elements.saturating_mul(self.dtype.size()));
            usage.scale_inv = moved(usage.scale_inv, scales * self.scale_size());
            usage.scales = usage.scales.saturating_sub(scales);
        }
        rest
    }
}

impl fmt::Display for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{}, {}] {}", self.rows, self.cols, self.dtype)
    }
}

/// Whether two ranges have an address in common.
#[inline]
pub fn overlap(a: &Range<Address>, b: &Range<Address>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The addresses of an `f32`; empty for the address 0, which means "none".
#[inline]
pub fn scalar_extent(address: Address) -> Range<Address> {
    extent(address, 1, size_of::<f32>())
}

fn extent(start: Address, count: usize, size: usize) -> Range<Address> {
    match start {
        0 => 0..0,
        _ => start..start.saturating_add(count.saturating_mul(size)),
    }
}
