//! A GEMM, and its pieces for ranges of rows.

use std::ops::Range;

use te_overlap_device::{Address, CopyColumns};
use te_overlap_gemm::{BlockScales, RawOperands, Reading, swapped_if};
use te_overlap_plan::Grain;

/// Checked operands for all rows, at the addresses that the plan's GEMMs use.
///
/// B's 1D block scales lie among those of other rows, so a piece gets a packed copy of its own.
pub(crate) struct Pieces {
    pub all: RawOperands,
    /// B has a matrix of scales for each run of this many rows: all of them, or a gathered slot's.
    run_rows: usize,
    /// Each piece in turn may have its scales here.
    room: Range<Address>,
}

/// One of a call's GEMMs.
pub(crate) struct Piece {
    pub operands: RawOperands,
    /// To be queued first: it puts B's scales where the operands have them.
    pub scales: Option<CopyColumns>,
}

impl Pieces {
    pub fn new(all: RawOperands, run_rows: usize, room: Range<Address>) -> Self {
        Self {
            all,
            run_rows,
            room,
        }
    }

    /// Other operands of the same shapes and formats, to be cut alike.
    pub fn with(&self, all: RawOperands) -> Self {
        Self::new(all, self.run_rows, self.room.clone())
    }

    /// Where the GEMM can be cut if B is one matrix, and a slot has `slot_rows`.
    pub fn grain(&self, slot_rows: usize) -> Grain {
        let operands = &self.all;
        // A bias gradient is a sum over the rows, which no piece can add to.
        if operands.has_bias_gradient() || !Reading::of(&operands.b, !operands.transb).k_inner {
            return Grain::Whole;
        }
        // Both are powers of two.
        let multiple = rows_for_alignment(operands).max(operands.b.cut_multiple());
        let (rows, k) = (operands.d.rows, operands.shape().k);
        let scales_fit = |rows| BlockScales::OneDimensional.bytes(rows, k) <= self.room.len();
        let slots_fit = || scales_fit(slot_rows) && slot_rows.is_multiple_of(multiple);
        if !operands.b.interleaves_scales() || scales_fit(rows) {
            Grain::Rows(multiple)
        } else if self.run_rows < rows || slots_fit() {
            Grain::Slots
        } else {
            Grain::Whole
        }
    }

    /// The GEMM in one piece.
    pub fn whole(&self) -> Piece {
        Piece {
            operands: self.all,
            scales: None,
        }
    }

    /// The GEMM for `rows` of D, which are cut as the [`grain`](Self::grain) allows.
    pub fn rows(&self, rows: &Range<usize>) -> Piece {
        let all = self.all;
        let is_one_run = rows.len() == self.run_rows && rows.start.is_multiple_of(self.run_rows);
        let packs_scales = all.b.interleaves_scales() && !is_one_run;
        if rows.len() == all.d.rows && !packs_scales {
            return self.whole();
        }
        let k = all.shape().k;
        let (b_rows, b_cols) = swapped_if(all.transb, (rows.len(), k));
        let scales_before = all.b.scales_before(rows.start, k);
        let b = all.b.skip(rows.start * k, scales_before);
        let b = b.with_shape(b_rows, b_cols);
        // The other usage is not cut at the same places, and a GEMM library might prefer it.
        let reading = Reading::of(&b, !all.transb);
        let scales = packs_scales.then(|| self.scales_of(rows));
        let mut usage = reading.usage;
        if let Some(copy) = scales {
            (usage.scale_inv, usage.scales) = (copy.to, copy.rows * copy.to_pitch);
        }
        let mut operands = all;
        (operands.b, operands.d) = (b.only(reading.form, usage), all.d.some_rows(rows));
        operands.gelu = all.gelu.map(|gelu| gelu.some_rows(rows));
        Piece { operands, scales }
    }

    /// Takes the scales of `rows` from among B's.
    fn scales_of(&self, rows: &Range<usize>) -> CopyColumns {
        let (all, layout) = (&self.all, BlockScales::OneDimensional);
        let (k, [_, b]) = (all.shape().k, all.readings());
        let (k_blocks, block_columns) = layout.shape(self.run_rows, k);
        let (_, to_pitch) = layout.shape(rows.len(), k);
        CopyColumns {
            to: self.room.start,
            to_pitch,
            from: b.usage.scale_inv,
            block_columns,
            first: rows.start,
            rows: k_blocks,
            columns: rows.len(),
        }
    }
}

/// The fewest rows that leave B and D as well aligned as cuBLAS's FP8 and fast kernels need.
fn rows_for_alignment(operands: &RawOperands) -> usize {
    let row_bytes = (operands.shape().k * operands.b.dtype.size()) | operands.d.row_bytes();
    16 >> row_bytes.trailing_zeros().min(4)
}
