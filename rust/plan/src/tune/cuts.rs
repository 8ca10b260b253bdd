//! The places where a library GEMM may be cut, in the order in which a rank passes them.

use std::ops::Range;

use crate::cost::Hardware;
use crate::problem::{Problem, Transport};

/// Cuts inside a slot fall on multiples of this, the height of a library's usual tile.
const TILE_ROWS: usize = 128;
/// Slots are subdivided until there are about this many pieces, which bounds the search.
const PIECES: usize = 32;

/// The rows between neighbouring cuts are *pieces*. No piece spans two slots, and a GEMM takes one or more.
pub(super) struct Cuts<'a> {
    pub problem: &'a Problem,
    pub hardware: &'a Hardware,
    pub pieces: Vec<Range<usize>>,
    /// For each piece, the time of each GEMM that can end with it, the shortest first.
    gemm_us: Vec<Vec<f64>>,
}

impl<'a> Cuts<'a> {
    /// `align` must divide the slots' size.
    pub fn new(problem: &'a Problem, hardware: &'a Hardware, align: usize) -> Self {
        let slots = problem.slots();
        let stride = match problem.transport {
            Transport::Messages => slots.block(),
            Transport::Copies | Transport::Multicast => (slots.padded_rows() / PIECES).max(1),
        };
        let stride = stride.next_multiple_of(TILE_ROWS).next_multiple_of(align);
        let cut = |slot: Range<usize>| {
            let starts = slot.clone().step_by(stride);
            starts.map(move |start| start..slot.end.min(start + stride))
        };
        let mut pieces = Vec::from_iter(slots.all().flat_map(cut));
        let first = pieces.partition_point(|piece| piece.start < problem.first_row());
        pieces.rotate_left(first);
        let gemm_us = gemm_times(problem, hardware, &pieces);
        Self {
            problem,
            hardware,
            pieces,
            gemm_us,
        }
    }

    /// The GEMMs that can end with piece `last`: the first piece of each, and its time.
    pub fn gemms_to(&self, last: usize) -> impl Iterator<Item = (usize, f64)> {
        (0..=last).rev().zip(self.gemm_us[last].iter().copied())
    }

    /// The rows of pieces `first` to `last`.
    pub fn rows(&self, first: usize, last: usize) -> Range<usize> {
        self.pieces[first].start..self.pieces[last].end
    }

    /// How far ahead the owner of a piece is.
    pub fn distance(&self, piece: usize) -> usize {
        let owner = self.problem.slots().owner(self.pieces[piece].start);
        self.problem.peers().distance_to(owner)
    }

    /// Whether a piece is the first of its slot, and so starts a transfer in any case.
    pub fn starts_slot(&self, piece: usize) -> bool {
        (self.pieces[piece].start).is_multiple_of(self.problem.slots().block())
    }

    pub fn link_us(&self, rows: usize) -> f64 {
        self.hardware.link_us(rows * self.problem.row_bytes)
    }
}

/// Fills [`Cuts::gemm_us`]. A GEMM takes neighbouring rows, so none goes round the end of the buffer.
fn gemm_times(problem: &Problem, hardware: &Hardware, pieces: &[Range<usize>]) -> Vec<Vec<f64>> {
    // GEMMs of n pieces have only a few different heights, so `known[n - 1]` remembers their times.
    let mut known: Vec<Vec<(usize, f64)>> = vec![Vec::new(); pieces.len()];
    let times_to = |(index, last): (usize, &Range<usize>)| {
        let firsts = pieces[..=index].iter().rev();
        let firsts = firsts.take_while(|first| first.start < last.end);
        let time = |(first, known): (&Range<usize>, &mut Vec<(usize, f64)>)| {
            let rows = last.end - first.start;
            if let Some(&(_, time)) = known.iter().find(|(height, _)| *height == rows) {
                return time;
            }
            let time = hardware.gemm_us(rows, problem.m, problem.k, problem.operand_bytes);
            known.push((rows, time));
            time
        };
        firsts.zip(&mut known).map(time).collect()
    };
    pieces.iter().enumerate().map(times_to).collect()
}
