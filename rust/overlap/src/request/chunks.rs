//! A GEMM, and its pieces for ranges of rows.

use std::ops::Range;

use te_overlap_plan::Grain;

use crate::gemm::Reading;
use crate::tensor::{MX_BLOCK, MX_TILE};
use crate::{Operands, Scaling, Tensor};

/// Checked operands for all rows, at the addresses that the plan's GEMMs use.
pub(crate) struct Chunks<'a>(pub Operands<'a>);

impl<'a> Chunks<'a> {
    /// Where the GEMM can be cut if B is one matrix.
    pub fn grain(&self) -> Grain {
        let Self(operands) = self;
        // A bias gradient is a sum over the rows, which no piece can add to.
        let sums_rows = operands.grad && operands.bias.is_some();
        match operands.b.scaling {
            _ if sums_rows || !Reading::of(&operands.b, !operands.transb).k_inner => Grain::Whole,
            Scaling::PerTensor => Grain::Rows(rows_for_alignment(operands)),
            _ => Grain::Rows(MX_TILE),
        }
    }

    /// The operands for `rows` of D.
    pub fn rows(&self, rows: &Range<usize>) -> Operands<'a> {
        let Self(all) = *self;
        if rows.len() == all.d.rows {
            return all;
        }
        let k = if all.transb { all.b.rows } else { all.b.cols };
        let (b_rows, b_cols) = if all.transb {
            (k, rows.len())
        } else {
            (rows.len(), k)
        };
        let scale_offset = rows.start * k.next_multiple_of(MX_TILE) / MX_BLOCK;
        let mut b = all.b.cut(rows.start * k, scale_offset, b_rows, b_cols);
        // The other usage is not cut at the same places, and a GEMM library might prefer it.
        match Reading::of(&b, !all.transb).columnwise {
            true => b.rowwise = Default::default(),
            false => b.columnwise = Default::default(),
        }
        let like_d = |it: Tensor<'a>| it.with(it.cut(rows.start * it.cols, 0, rows.len(), it.cols));
        Operands {
            b: all.b.with(b),
            d: like_d(all.d),
            gelu: all.gelu.map(like_d),
            ..all
        }
    }
}

/// The fewest rows that leave B and D as well aligned as cuBLAS's FP8 and fast kernels need.
fn rows_for_alignment(operands: &Operands) -> usize {
    let k = if operands.transb {
        operands.b.rows
    } else {
        operands.b.cols
    };
    let row_bytes = (k * operands.b.dtype.size()) | operands.d.row_bytes();
    16 >> row_bytes.trailing_zeros().min(4)
}
