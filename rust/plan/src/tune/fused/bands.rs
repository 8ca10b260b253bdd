//! How a reduce-scatter's tiles leave the fused GEMM.
//!
//! The peers' slots are made in *peer bands* of one or more. A taller peer band reads the weight less
//! often, and a piece of it takes more copies. Each peer band may be cut where a wave ends. A dynamic
//! programme finds how soon the link can finish, and then pieces are made as large as that allows.

use std::ops::Range;

use super::{MIN_COPY_WIDTH, even_groups, piece_penalty_us};
use crate::cost::{PROGRESS_US, TileCost};
use crate::schedule::Tail;

/// A peer band of more waves is cut at only some of them, which are closest at its ends.
const MAX_CUTS: usize = 8;

/// What is settled before the pieces are chosen.
#[derive(Clone, Copy)]
pub(super) struct Bands<'a> {
    pub cost: &'a TileCost<'a>,
    /// Slots in a peer band.
    pub band_slots: usize,
    /// Whether the kernel sums.
    pub sums: bool,
    pub tail: Tail,
    pub beside_copies: bool,
}

/// A place where a piece may end.
pub(super) struct Cut {
    /// The peer band's row blocks.
    pub blocks: Range<usize>,
    column: usize,
    /// When all before it has been stored.
    pub stored_us: f64,
    /// The first cut of its peer band.
    first: usize,
    /// How many peers the peer band has rows for, and the link's time for each column of them.
    pub peers: usize,
    column_us: f64,
}

impl Bands<'_> {
    /// The row blocks of each peer band. Where the last has an odd number and the kernel does not sum, it
    /// takes in the rank's own slot.
    pub fn bands(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let problem = self.cost.problem;
        let (own, height) = (
            problem.own_blocks(),
            self.band_slots * problem.slot_blocks(),
        );
        let takes_own = own.start % 2 == 1 && !self.sums;
        (0..own.start)
            .step_by(height)
            .map(move |start| match start + height {
                end if end < own.start => start..end,
                _ if takes_own => start..own.end,
                _ => start..own.start,
            })
    }

    pub fn cuts(&self) -> Vec<Cut> {
        let (cost, problem) = (self.cost, self.cost.problem);
        let least_columns = MIN_COPY_WIDTH.div_ceil(2 * cost.width);
        let (mut cuts, mut pairs_before) = (Vec::<Cut>::new(), 0);
        let (mut waves_before, mut wave_end_us) = (0, cost.start_us(0, 0.0));
        for blocks in self.bands() {
            let row_pairs = blocks.len().div_ceil(2);
            let tile_us = cost.tile_us(even_groups(row_pairs));
            let slots = problem.rows_of(&blocks).filter(|slot| slot.distance > 0);
            let sent_first = slots.map(|slot| self.tail.sent_first(problem, slot.distance).len());
            let (peers, rows) =
                sent_first.fold((0, 0), |(peers, all), rows| (peers + 1, all + rows));
            let column_us = cost.hardware.link_us(rows * problem.row_bytes) / cost.columns as f64;

            let pairs_after = pairs_before + row_pairs * cost.columns;
            let waves = pairs_before / cost.clusters + 1..pairs_after.div_ceil(cost.clusters) + 1;
            let (first, mut column) = (cuts.len(), 0);
            for wave in waves.clone() {
                wave_end_us += (wave - waves_before) as f64 * tile_us;
                waves_before = wave;
                let made = cost
                    .columns
                    .min((wave * cost.clusters - pairs_before) / row_pairs);
                let from_edge = (wave + 1 - waves.start).min(waves.end - wave);
                let is_kept = waves.len() <= MAX_CUTS || from_edge.is_power_of_two();
                let is_wide =
                    made >= column + least_columns && made + least_columns <= cost.columns;
                let may_cut = is_kept && is_wide && cost.hardware.has_fast_pitched_copies();
                if made == cost.columns || may_cut {
                    column = made;
                    cuts.push(Cut {
                        blocks: blocks.clone(),
                        column,
                        stored_us: wave_end_us,
                        first,
                        peers,
                        column_us,
                    });
                }
            }
            pairs_before = pairs_after;
        }
        cuts
    }

    /// The columns of the piece that has the cuts `span`.
    pub fn columns(cuts: &[Cut], span: &Range<usize>) -> Range<usize> {
        let last = &cuts[span.end - 1];
        let before = (span.start > last.first).then(|| cuts[span.start - 1].column);
        before.unwrap_or(0)..last.column
    }

    /// The link's time for the piece that has the cuts `span`.
    pub fn send_us(&self, cuts: &[Cut], span: &Range<usize>) -> f64 {
        let (overheads, last) = (&self.cost.hardware.overheads, &cuts[span.end - 1]);
        let columns = Self::columns(cuts, span).len();
        let further_us = overheads.further_copy_us(columns < self.cost.columns);
        let waiting_us = if self.beside_copies { 0.0 } else { PROGRESS_US };
        let starting_us = waiting_us + overheads.copy_us + further_us * (last.peers - 1) as f64;
        starting_us + last.column_us * columns as f64
    }

    /// The largest pieces under which the link still finishes by `wanted_us`, or else as soon as it
    /// can, if it is `slower` times as slow as expected. Each is a range of cuts.
    pub fn pieces(&self, cuts: &[Cut], wanted_us: f64, slower: f64) -> Vec<Range<usize>> {
        let send_us = |span: &Range<usize>| {
            slower * self.send_us(cuts, span) + piece_penalty_us(cuts[span.end - 1].peers)
        };
        // The earliest time at which all before each cut can have been sent.
        let mut earliest_us = vec![0.0_f64; cuts.len() + 1];
        let end_us = |earliest_us: &[f64], span: &Range<usize>| {
            earliest_us[span.start].max(cuts[span.end - 1].stored_us) + send_us(span)
        };
        let ending_at = |end: usize| (cuts[end - 1].first..end).map(move |start| start..end);
        for end in 1..=cuts.len() {
            let ends_us = ending_at(end).map(|span| end_us(&earliest_us, &span));
            earliest_us[end] = ends_us.fold(f64::INFINITY, f64::min);
        }

        let mut deadline_us = wanted_us.max(earliest_us[cuts.len()] + piece_penalty_us(1));
        let (mut pieces, mut end) = (Vec::new(), cuts.len());
        while end > 0 {
            let in_time = |span: &Range<usize>| end_us(&earliest_us, span) <= deadline_us;
            let span = ending_at(end).find(in_time).unwrap_or(end - 1..end);
            (deadline_us, end) = (deadline_us - send_us(&span), span.start);
            pieces.push(span);
        }
        pieces.reverse();
        pieces
    }
}
