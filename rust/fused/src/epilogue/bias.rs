//! The product with a bias added to each row.

use super::{Epilogue, EpilogueKind, Tile};
use crate::common::Matrix;

static BIAS: EpilogueKind = EpilogueKind {
    suffix: " with a bias",
    source: include_str!("bias.cuh"),
    twin,
};

impl Epilogue {
    /// `None` unless the bias is one row like those of `result`, of the same 16-bit type.
    pub fn bias(result: Matrix, bias: Matrix) -> Option<Self> {
        let fits = (bias.rows, bias.columns, bias.dtype) == (1, result.columns, result.dtype);
        (fits && result.dtype.size() == 2).then_some(Self {
            kind: &BIAS,
            operands: [Some(bias), None, None],
            ..Self::plain(result)
        })
    }
}

unsafe fn twin(epilogue: &Epilogue, tile: &mut Tile) {
    let bias = epilogue.operands[0].expect("the constructor has set it");
    // SAFETY: the bias has the product's columns, and the caller vouches for its memory.
    let bias = unsafe { bias.read(&(0..1), &tile.columns) };
    (tile.values.iter_mut().zip(bias.iter().cycle())).for_each(|(value, bias)| *value += bias);
}
