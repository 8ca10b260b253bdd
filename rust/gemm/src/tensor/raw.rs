//! A matrix in device memory, described by its addresses.

use std::fmt;
use std::ops::Range;

use te_overlap_device::{Address, DType, Result, ensure};

use crate::format::{Form, Format, Scaling};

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

/// Where a part of a tensor starts.
#[derive(Clone, Copy)]
pub struct Offset {
    /// The elements before it.
    pub elements: usize,
    /// The scales before it.
    pub scales: usize,
}

impl RawTensor {
    /// A row-major matrix with no scales.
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
    pub fn count(&self) -> usize {
        self.rows.saturating_mul(self.cols)
    }

    /// Its element type and scaling.
    pub fn format(&self) -> Format {
        Format {
            dtype: self.dtype,
            scaling: self.scaling,
        }
    }

    /// The same tensor with `usage` as its only form.
    pub fn only(&self, form: Form, usage: Usage) -> Self {
        let (rowwise, columnwise) = match form {
            Form::Rowwise => (usage, Usage::default()),
            Form::Columnwise => (Usage::default(), usage),
        };
        Self {
            rowwise,
            columnwise,
            ..*self
        }
    }

    /// Bytes in a row.
    pub fn row_bytes(&self) -> usize {
        self.format().bytes(self.cols)
    }

    /// The same memory with another shape. Nothing is checked.
    pub fn with_shape(&self, rows: usize, cols: usize) -> Self {
        Self {
            rows,
            cols,
            ..*self
        }
    }

    /// The addresses of its row-wise elements.
    pub fn addresses(&self) -> Range<Address> {
        self.extent(self.rowwise)
    }

    /// The addresses of one usage's elements; empty if it has none.
    pub fn extent(&self, usage: Usage) -> Range<Address> {
        match usage.data {
            0 => 0..0,
            start => start..start.saturating_add(self.format().bytes(self.count())),
        }
    }

    /// The addresses of one usage's scales; empty if it has none.
    pub fn scales_extent(&self, usage: Usage) -> Range<Address> {
        let bytes = usage
            .scales
            .max(1)
            .saturating_mul(self.format().scale_size());
        match usage.scale_inv {
            0 => 0..0,
            start => start..start.saturating_add(bytes),
        }
    }

    /// The shape of the row-wise or the column-wise scales, padded as cuBLAS wants them.
    pub fn scales_shape(&self, columnwise: bool) -> (usize, usize) {
        let form = if columnwise {
            Form::Columnwise
        } else {
            Form::Rowwise
        };
        self.format().scales_shape(self.rows, self.cols, form)
    }

    /// The `rows` x `cols` matrix that starts `offset` elements in, in each usage.
    pub fn chunk(&self, offset: usize, rows: usize, cols: usize) -> Result<Self> {
        let format = self.format();
        format.check_cuttable("the tensor")?;
        format.check_scale_order("the tensor")?;
        let scales = format.scales_before_element(offset)?;
        let tile = format.cut_multiple();
        let sizes = [self.rows, self.cols, rows, cols];
        ensure!(
            sizes.iter().all(|size| size.is_multiple_of(tile))
                && offset.is_multiple_of(tile * tile),
            "MXFP8 is cut only on multiples of {tile}, so {self} has no chunk [{rows}, {cols}] at element {offset}"
        );
        let start = Offset {
            elements: offset,
            scales,
        };
        Ok(self.part(start, rows, cols))
    }

    /// Rows of a row-major tensor that has at most one scale. The range is not checked.
    pub fn some_rows(&self, rows: &Range<usize>) -> Self {
        let start = Offset {
            elements: rows.start * self.cols,
            scales: 0,
        };
        self.part(start, rows.len(), self.cols)
    }

    /// The `rows` x `cols` matrix at `start` in each usage. Nothing is checked.
    pub fn part(&self, start: Offset, rows: usize, cols: usize) -> Self {
        let moved = |address: Address, bytes: usize| match address {
            0 => 0,
            _ => address.wrapping_add(bytes),
        };
        let part_of = |usage: Usage| Usage {
            data: moved(usage.data, self.format().bytes(start.elements)),
            scale_inv: moved(usage.scale_inv, start.scales * self.format().scale_size()),
            scales: usage.scales.saturating_sub(start.scales),
        };
        Self {
            rows,
            cols,
            rowwise: part_of(self.rowwise),
            columnwise: part_of(self.columnwise),
            ..*self
        }
    }
}

impl fmt::Display for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{}, {}] {}", self.rows, self.cols, self.dtype)
    }
}

/// Whether two ranges have an address in common.
pub fn overlap(a: &Range<Address>, b: &Range<Address>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The addresses of an `f32`; empty for the address 0, which means "none".
pub fn scalar_extent(address: Address) -> Range<Address> {
    match address {
        0 => 0..0,
        _ => address..address + size_of::<f32>(),
    }
}
