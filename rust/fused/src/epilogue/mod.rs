//! Epilogues: what becomes of a tile's fp32 sums before they are rounded and stored.
//!
//! Each has a `.cuh` file for the GPU, and beside it a Rust file with its host twin and a constructor.
//! `interface.cuh` says what the `.cuh` file defines.

mod bias;
mod plain;
mod row_scales;

use std::ops::Range;

use crate::common::Matrix;

/// The most operands that an epilogue takes besides its result.
pub(crate) const MAX_OPERANDS: usize = 3;

/// An epilogue with its operands.
#[derive(Clone, Copy)]
pub struct Epilogue {
    /// The code.
    pub kind: &'static EpilogueKind,
    /// What it writes. The planner learns only how many bytes that is.
    pub result: Matrix,
    /// Its values are rounded to the result's type and added to those that the result holds, as cuBLASLt does.
    pub adds_to_result: bool,
    /// Its further operands, which the kernel finds in `Arguments::operands`.
    pub operands: [Option<Matrix>; MAX_OPERANDS],
}

/// An epilogue's code. Its address identifies it, so it must be a `static`.
pub struct EpilogueKind {
    /// What follows the result's type in a variant's name.
    pub suffix: &'static str,
    /// The text of its `.cuh` file.
    pub source: &'static str,
    /// Does the same to a tile on the CPU. The epilogue's matrices are the host device's.
    pub twin: unsafe fn(&Epilogue, &mut Tile),
}

impl PartialEq for EpilogueKind {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// A rectangle of the product, as a host twin gets it.
pub struct Tile {
    /// Counted in the whole product.
    pub rows: Range<usize>,
    /// Counted in elements.
    pub columns: Range<usize>,
    /// Row by row, multiplied by the call's FP8 scales.
    pub values: Vec<f32>,
}
