//! The product of FP8 inputs that have a scale for each row, with or without a bias.

use te_overlap_device::{Address, DType};

use super::{Epilogue, EpilogueKind, Tile};
use crate::common::Matrix;

static ROW_SCALES: EpilogueKind = EpilogueKind {
    suffix: " with row scales",
    source: concat!("#define HAS_BIAS 0\n", include_str!("row_scales.cuh")),
    twin,
};

static ROW_SCALES_AND_BIAS: EpilogueKind = EpilogueKind {
    suffix: " with row scales and a bias",
    source: concat!("#define HAS_BIAS 1\n", include_str!("row_scales.cuh")),
    twin,
};

impl Epilogue {
    /// `scales` has the addresses of an `f32` for each of the result's rows, and of one for each of
    /// its columns. The call must have no scales of its own. `None` if [`bias`](Self::bias) would be.
    pub fn row_scales(result: Matrix, scales: [Address; 2], bias: Option<Matrix>) -> Option<Self> {
        let kind = match bias {
            Some(bias) => Self::bias(result, bias).map(|_| &ROW_SCALES_AND_BIAS)?,
            None => &ROW_SCALES,
        };
        let vector = |address, columns| Matrix {
            address,
            rows: 1,
            columns,
            dtype: DType::F32,
        };
        let (of_x, of_w) = (
            vector(scales[0], result.rows),
            vector(scales[1], result.columns),
        );
        Some(Self {
            kind,
            operands: [Some(of_x), Some(of_w), bias],
            ..Self::plain(result)
        })
    }
}

unsafe fn twin(epilogue: &Epilogue, tile: &mut Tile) {
    let read = |index: usize, range| match epilogue.operands[index] {
        // SAFETY: the vectors have the product's rows or columns, and the caller vouches for their memory.
        Some(vector) => unsafe { vector.read(&(0..1), range) },
        // Adding -0 changes nothing.
        None => vec![-0.0; tile.columns.len()],
    };
    let (of_x, of_w, bias) = (
        read(0, &tile.rows),
        read(1, &tile.columns),
        read(2, &tile.columns),
    );
    for (row, of_x) in tile.values.chunks_mut(of_w.len()).zip(of_x) {
        for ((value, of_w), &bias) in row.iter_mut().zip(&of_w).zip(&bias) {
            *value = (*value * of_w).mul_add(of_x, bias);
        }
    }
}
