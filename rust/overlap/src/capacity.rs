//! The bytes of a buffer, the shapes that they can hold, and where they are on each rank.

use std::ops::Range;
use std::sync::Arc;

use te_overlap_device::{Address, DType, Result, ensure};
use te_overlap_gemm::{BYTES_PER_SCALE_BYTE, RawTensor};

/// What cuBLAS and the copy engines like best.
const ALIGNMENT: usize = 256;

/// Gathered 1D block scales lie slot by slot, so a GEMM on several slots needs a packed copy of them.
/// Past this many bytes of scales, the slots are large enough for a GEMM each.
const MAX_PACKED_SCALE_BYTES: usize = 1 << 20;

/// What a buffer holds at present. See [`Core::set_shape`](crate::Core::set_shape).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferShape {
    /// A multiple of the number of ranks.
    pub rows: usize,
    /// The columns.
    pub cols: usize,
    /// Operands may have any type of the same size.
    pub dtype: DType,
    /// How many bytes of [`scales`](crate::Core::scales) an all-gather takes from each rank.
    pub scale_bytes: usize,
}

impl BufferShape {
    /// A matrix with no block scales.
    pub fn new(rows: usize, cols: usize, dtype: DType) -> Self {
        Self {
            rows,
            cols,
            dtype,
            scale_bytes: 0,
        }
    }

    /// The smallest capacity that has room for the scales, and for `ranks` full slots even if the
    /// last ranks get fewer rows.
    pub(crate) fn bytes_to_hold(&self, ranks: usize) -> usize {
        let rows = self.rows.next_multiple_of(ranks);
        let data = Self { rows, ..*self }.bytes();
        let scales = self.scale_bytes.saturating_mul(ranks);
        data.max(scales.saturating_mul(BYTES_PER_SCALE_BYTE))
    }

    /// `usize::MAX` if that overflows.
    fn bytes(&self) -> usize {
        let count = self.rows.saturating_mul(self.cols);
        count.saturating_mul(self.dtype.size())
    }
}

impl std::fmt::Display for BufferShape {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "[{}, {}] {}", self.rows, self.cols, self.dtype)
    }
}

/// The memory of an object on each rank.
///
/// ```text
/// | buffer | block scales | a GEMM's packed copy of gathered scales |
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    constructed: BufferShape,
    ranks: usize,
    /// Of the buffer alone.
    pub bytes: usize,
}

impl Capacity {
    pub fn new(constructed: BufferShape, ranks: usize) -> Result<Self> {
        let BufferShape { rows, cols, .. } = constructed;
        ensure!(
            rows > 0 && cols > 0,
            "buffer_shape [{rows}, {cols}] is empty"
        );
        // JAX starts with an object of one element, whatever the group's size, and never calls it.
        ensure!(
            rows.is_multiple_of(ranks) || rows < ranks,
            "buffer_shape [{rows}, {cols}] has rows that {ranks} ranks cannot share equally"
        );
        let bytes = constructed.bytes();
        ensure!(
            isize::try_from(bytes).is_ok(),
            "buffer_shape [{rows}, {cols}] is too large to address"
        );
        Ok(Self {
            constructed,
            ranks,
            bytes,
        })
    }

    /// Where the block scales lie, from the start of the buffer.
    pub fn scales(&self) -> Range<usize> {
        let start = self.bytes.next_multiple_of(ALIGNMENT);
        start..start + self.bytes.div_ceil(BYTES_PER_SCALE_BYTE)
    }

    /// The same for the packed copy. It comes last.
    pub fn packed_scales(&self) -> Range<usize> {
        let start = self.scales().end.next_multiple_of(ALIGNMENT);
        start..start + self.scales().len().min(MAX_PACKED_SCALE_BYTES)
    }

    /// Refuses a shape that does not fit, or that the ranks cannot share. `name` says what has it.
    pub fn check(&self, name: &str, shape: &BufferShape) -> Result<()> {
        let (constructed, ranks) = (self.constructed, self.ranks);
        ensure!(
            shape.rows > 0 && shape.cols > 0,
            "{name} is {shape}, which is empty"
        );
        ensure!(
            shape.rows.is_multiple_of(ranks),
            "{name} is {shape}, whose rows {ranks} ranks cannot share equally"
        );
        ensure!(
            shape.bytes() <= self.bytes,
            "{name} is {shape}, which does not fit the buffer's {} bytes. It was constructed as \
             {constructed}; construct a larger one",
            self.bytes
        );
        let (scale_bytes, room) = (shape.scale_bytes, self.scales().len() / ranks);
        ensure!(
            scale_bytes <= room && scale_bytes.is_multiple_of(size_of::<f32>()),
            "{name} has {scale_bytes} bytes of scales for each rank, and must have a multiple of 4 \
             up to {room}"
        );
        Ok(())
    }
}

/// The memory that a call runs in. An address of 0 means "none".
#[derive(Clone)]
pub(crate) struct Buffers {
    /// Where each rank's buffer starts.
    pub addresses: Arc<[Address]>,
    pub rank: usize,
    pub capacity: Capacity,
    /// Private room of the buffer's size, for the parts of a sum.
    pub staging: Address,
    /// See [`PrivateBytes`](crate::request::PrivateBytes).
    pub zeros: Address,
    pub addend: Address,
}

impl Buffers {
    /// Where this rank's buffer starts.
    pub fn own(&self) -> Address {
        self.addresses[self.rank]
    }

    /// This rank's buffer in `shape`.
    pub fn matrix(&self, shape: &BufferShape) -> RawTensor {
        RawTensor::new(self.own(), shape.rows, shape.cols, shape.dtype)
    }

    /// The block scales that an all-gather of `shape` gathers, as a row of bytes for each rank.
    pub fn scales(&self, shape: &BufferShape) -> RawTensor {
        let (start, ranks) = (self.room_for_scales().start, self.addresses.len());
        RawTensor::new(start, ranks, shape.scale_bytes, DType::Byte)
    }

    /// All of this rank's memory for block scales, whether or not a call gathers any.
    pub fn room_for_scales(&self) -> Range<Address> {
        self.own_range(self.capacity.scales())
    }

    pub fn room_for_packed_scales(&self) -> Range<Address> {
        self.own_range(self.capacity.packed_scales())
    }

    fn own_range(&self, offsets: Range<usize>) -> Range<Address> {
        self.own() + offsets.start..self.own() + offsets.end
    }
}
