//! Tensor formats: how wide the elements are, how their scales are laid out, and where a tensor may
//! be cut. No other module knows a format's numbers.
//!
//! A GEMM reads an input along its contracted dimension, of width `k`. The other dimension is the
//! *outer* one, along which a GEMM is cut into pieces.

use te_overlap_device::{Error, Result, ensure};

use crate::RawTensor;

/// A buffer has room for one byte of scales for so many of elements. None of TE's formats needs more,
/// padding aside.
pub const BYTES_PER_SCALE_BYTE: usize = 32;

/// How FP8 elements are scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// By one `f32`. Types other than FP8 have this too, and ignore it.
    PerTensor,
    /// By an `f32` for each outer index: PyTorch's row-wise scaling, and cuBLAS's outer vectors.
    PerRow,
    /// By a power of two for each 32 elements.
    Mxfp8 {
        /// Whether the scales are in the order that cuBLAS reads.
        swizzled: bool,
    },
    /// By an `f32` for each 128 elements along the contracted dimension: TE's 1D block scaling.
    Block1d,
    /// By an `f32` for each square of 128 x 128 elements: TE's 2D block scaling.
    Block2d,
    /// A format, by name, that only a bulk operation's GEMM may have.
    Other(&'static str),
}

/// Which of a tensor's two stored forms is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// [`RawTensor::rowwise`].
    Rowwise,
    /// [`RawTensor::columnwise`].
    Columnwise,
}

impl std::fmt::Display for Form {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::Rowwise => "row-wise",
            Self::Columnwise => "column-wise",
        })
    }
}

/// Block-scaled FP8's blocks and MXFP8's tiles have this many elements on a side.
const SIDE: usize = 128;
/// Elements that share a scale in MXFP8.
const MX_BLOCK: usize = 32;
/// cuBLAS wants each row of `f32` scales padded to a multiple of this many.
const PITCH_MULTIPLE: usize = 4;

/// The layouts that cuBLAS reads of scales that each cover a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockScales {
    /// A scale for each outer index, whose block is all of `k`.
    Rows,
    /// Bytes, in tiles that follow each other along `k`. Both dimensions are padded to whole tiles.
    Mxfp8,
    /// A row for each block along `k`, with a scale for each outer index. So the scales of some outer
    /// indices are not in one place.
    OneDimensional,
    /// A row for each block of outer indices, with a scale for each block along `k`.
    TwoDimensional,
}

impl std::fmt::Display for BlockScales {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::Rows => "row-scaled FP8",
            Self::Mxfp8 => "MXFP8",
            Self::OneDimensional => "1D block-scaled FP8",
            Self::TwoDimensional => "2D block-scaled FP8",
        })
    }
}

impl BlockScales {
    /// Bytes in a scale.
    pub fn size(self) -> usize {
        match self {
            Self::Mxfp8 => 1,
            Self::Rows | Self::OneDimensional | Self::TwoDimensional => size_of::<f32>(),
        }
    }

    /// The scales' rows and columns, padding included.
    pub fn shape(self, outers: usize, k: usize) -> (usize, usize) {
        let (outer_blocks, k_blocks) = (outers.div_ceil(SIDE), k.div_ceil(SIDE));
        match self {
            Self::Rows => (outers, 1),
            Self::Mxfp8 => (outer_blocks * SIDE, k_blocks * (SIDE / MX_BLOCK)),
            Self::OneDimensional => (k_blocks, outers.next_multiple_of(PITCH_MULTIPLE)),
            Self::TwoDimensional => (outer_blocks, k_blocks.next_multiple_of(PITCH_MULTIPLE)),
        }
    }

    /// How many scales there are, padding included.
    pub fn count(self, outers: usize, k: usize) -> usize {
        let (rows, cols) = self.shape(outers, k);
        rows.saturating_mul(cols)
    }

    /// How many bytes they take.
    pub fn bytes(self, outers: usize, k: usize) -> usize {
        self.count(outers, k).saturating_mul(self.size())
    }

    /// Where cuBLAS looks for the scale of element `inner` of outer index `outer`.
    pub fn index(self, outer: usize, inner: usize, outers: usize, k: usize) -> usize {
        let (_, pitch) = self.shape(outers, k);
        match self {
            Self::Rows => outer,
            Self::Mxfp8 => {
                // In a tile, the runs of so many outer indices are interleaved.
                const RUN: usize = 32;
                let tile = outer / SIDE * k.div_ceil(SIDE) + inner / SIDE;
                let row = outer % RUN * (SIDE / RUN) + outer % SIDE / RUN;
                (tile * SIDE + row) * (SIDE / MX_BLOCK) + inner % SIDE / MX_BLOCK
            }
            Self::OneDimensional => inner / SIDE * pitch + outer,
            Self::TwoDimensional => outer / SIDE * pitch + inner / SIDE,
        }
    }

    /// Whether one GEMM can read a tensor with these scales and one with `other`.
    pub fn go_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Rows | Self::Mxfp8, _) | (_, Self::Rows | Self::Mxfp8) => self == other,
            _ => self == Self::OneDimensional || other == Self::OneDimensional,
        }
    }
}

impl RawTensor {
    /// Whether the whole tensor has at most one scale.
    pub fn has_one_scale(&self) -> bool {
        self.scaling == Scaling::PerTensor
    }

    /// Whether only the caller's GEMM knows the layout.
    pub fn is_opaque(&self) -> bool {
        matches!(self.scaling, Scaling::Other(_))
    }

    /// The layout of its scales, if it has one for each block and we know it.
    pub fn block_scales(&self) -> Option<BlockScales> {
        match self.scaling {
            Scaling::PerRow => Some(BlockScales::Rows),
            Scaling::Mxfp8 { .. } => Some(BlockScales::Mxfp8),
            Scaling::Block1d => Some(BlockScales::OneDimensional),
            Scaling::Block2d => Some(BlockScales::TwoDimensional),
            Scaling::PerTensor | Scaling::Other(_) => None,
        }
    }

    /// Whether the column-wise form holds the transpose. MXFP8's holds the same rows, scaled down the
    /// columns.
    pub fn columnwise_is_transposed(&self) -> bool {
        self.dtype.is_fp8() && self.block_scales() != Some(BlockScales::Mxfp8)
    }

    /// The shape of the row-wise or the column-wise scales, padded as cuBLAS wants them.
    pub fn scales_shape(&self, columnwise: bool) -> (usize, usize) {
        let Some(scales) = self.block_scales() else {
            return (1, 1);
        };
        let (outers, k) = swapped_if(columnwise, (self.rows, self.cols));
        let is_turned_back = columnwise && !self.columnwise_is_transposed();
        swapped_if(is_turned_back, scales.shape(outers, k))
    }

    /// Bytes in a scale.
    pub fn scale_size(&self) -> usize {
        self.block_scales()
            .map_or(size_of::<f32>(), BlockScales::size)
    }

    /// The scales allow a cut at each multiple of this many outer indices.
    pub fn cut_multiple(&self) -> usize {
        match self.block_scales() {
            None => 1,
            // cuBLAS wants a piece's scales aligned to 16 bytes.
            Some(BlockScales::Rows) => PITCH_MULTIPLE,
            // The scales would allow any. TE's GEMM takes no other count of rows.
            Some(BlockScales::OneDimensional) => 8,
            Some(BlockScales::Mxfp8 | BlockScales::TwoDimensional) => SIDE,
        }
    }

    /// Whether a piece's scales lie among the other pieces', and must be copied out for its GEMM.
    pub fn interleaves_scales(&self) -> bool {
        self.block_scales() == Some(BlockScales::OneDimensional)
    }

    /// How many scales come before those of outer index `outer`, which is a place for a cut. Scales
    /// that would be interleaved must have been stored piece by piece.
    pub fn scales_before(&self, outer: usize, k: usize) -> usize {
        self.block_scales()
            .map_or(0, |scales| scales.count(outer, k))
    }

    /// The `rows` x `cols` matrix that starts `offset` elements in, in each usage.
    pub fn chunk(&self, offset: usize, rows: usize, cols: usize) -> Result<Self> {
        self.check_cuttable("the tensor")?;
        self.check_scale_order("the tensor")?;
        // Only MXFP8's scales follow the elements, and only if both dimensions are whole tiles.
        let scales = match self.block_scales() {
            None => 0,
            Some(BlockScales::Mxfp8) => offset / MX_BLOCK,
            Some(other) => {
                return Err(Error::Invalid(format!(
                    "the tensor is in {other}, which cannot be cut into chunks by their offsets"
                )));
            }
        };
        let (tile, sizes) = (self.cut_multiple(), [self.rows, self.cols, rows, cols]);
        ensure!(
            sizes.iter().all(|size| size.is_multiple_of(tile))
                && offset.is_multiple_of(tile * tile),
            "MXFP8 is cut only on multiples of {tile}, so {self} has no chunk [{rows}, {cols}] at element {offset}"
        );
        Ok(self.skip(offset, scales).with_shape(rows, cols))
    }

    /// Refuses the formats that cannot be cut at all. `name` is the tensor's.
    pub fn check_cuttable(&self, name: &str) -> Result<()> {
        match self.scaling {
            Scaling::Other(format) => Err(Error::Invalid(format!(
                "{name} is in {format}, which cannot be cut into chunks; use per-tensor FP8, \
                 block-scaled FP8 or MXFP8"
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses scales that are not in the order in which a GEMM reads them.
    pub fn check_scale_order(&self, name: &str) -> Result<()> {
        ensure!(
            self.scaling != Scaling::Mxfp8 { swizzled: false },
            "{name}'s MXFP8 scales are not swizzled for the GEMM"
        );
        Ok(())
    }
}

/// A matrix's shape, or that of its transpose.
pub fn swapped_if(swap: bool, (rows, cols): (usize, usize)) -> (usize, usize) {
    if swap { (cols, rows) } else { (rows, cols) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(scaling: Scaling) -> RawTensor {
        let plain = RawTensor::new(0, 130, 650, te_overlap_device::DType::E4M3);
        RawTensor { scaling, ..plain }
    }

    #[test]
    fn mxfp8_scales_lie_where_cublas_documents_them() {
        let index = |outer, inner| BlockScales::Mxfp8.index(outer, inner, 256, 256);
        assert_eq!([index(0, 31), index(0, 32), index(0, 127)], [0, 1, 3]);
        assert_eq!([index(1, 0), index(32, 0), index(127, 127)], [16, 4, 511]);
        assert_eq!([index(0, 128), index(128, 0)], [512, 1024]);
    }

    #[test]
    fn a_piece_finds_its_scales_where_the_whole_has_them() {
        for scaling in [
            Scaling::PerRow,
            Scaling::Mxfp8 { swizzled: true },
            Scaling::Block2d,
        ] {
            let format = tensor(scaling);
            let (scales, cut) = (format.block_scales().unwrap(), 2 * format.cut_multiple());
            for k in [32, 128, 160, 640] {
                for (outer, inner) in [(0, 0), (37, k / 2), (200, k - 1)] {
                    assert_eq!(
                        format.scales_before(cut, k) + scales.index(outer, inner, 256, k),
                        scales.index(cut + outer, inner, cut + 256, k)
                    );
                }
            }
        }
    }

    /// As `Float8BlockQuantizer.get_scale_shape` gives them for a tensor of [130, 650].
    #[test]
    fn block_scaled_fp8_has_the_shapes_of_scales_that_te_gives_it() {
        let shape = |scaling, columnwise| tensor(scaling).scales_shape(columnwise);
        assert_eq!(shape(Scaling::Block1d, false), (6, 132));
        assert_eq!(shape(Scaling::Block1d, true), (2, 652));
        assert_eq!(shape(Scaling::Block2d, false), (2, 8));
        assert_eq!(shape(Scaling::Block2d, true), (6, 4));
    }
}
