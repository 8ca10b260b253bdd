//! Cuts a reduce-scatter's tiles into the tile groups that are sent.
//!
//! The kernel makes the peers' slots in *peer bands* of one or more slots, column by column. A taller
//! band reads the weight less often, and each of its tile groups takes more copies. A band may be *cut*
//! where a wave ends. A dynamic programme over the cuts finds how soon the link can finish, and the
//! tile groups are then made as large as that allows.

use std::ops::Range;

use super::{MIN_COPY_WIDTH, batch_penalty_us, even_swizzle};
use crate::cost::{PROGRESS_US, TileCost};
use crate::schedule::Tail;

/// A band of more waves than this may be cut at only some of them, which lie closest at its two ends.
const MAX_CUTS: usize = 8;

/// What is settled before the tile groups are chosen.
pub(super) struct Bands<'a> {
    pub cost: &'a TileCost<'a>,
    /// Slots in a band.
    pub band_slots: usize,
    /// Whether the kernel sums the rank's own slot.
    pub sums: bool,
    pub tail: Tail,
    pub beside_copies: bool,
}

/// A place where a tile group may end.
pub(super) struct Cut {
    /// The band's row blocks.
    blocks: Range<usize>,
    /// The index of the band's first cut.
    first: usize,
    /// How many peers the band has rows for.
    peers: usize,
    /// The link's time for one column of the band's tiles.
    column_us: f64,
    /// How many of the band's columns lie before the cut.
    column: usize,
    /// When the last MMA before the cut ends.
    made_us: f64,
}

/// A tile group that is sent, and what that takes.
pub(super) struct Sent {
    pub blocks: Range<usize>,
    pub columns: Range<usize>,
    /// One copy goes to each.
    pub peers: usize,
    /// When its last MMA ends.
    pub made_us: f64,
    /// The link's time, with that of starting the copies.
    pub send_us: f64,
}

impl Bands<'_> {
    /// The row blocks of each band. The last takes in the rank's own slot if it would otherwise leave
    /// SMs of a cluster idle, unless the kernel sums that slot.
    pub fn bands(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let tiling = &self.cost.tiling;
        let (own, height) = (tiling.own_blocks(), self.band_slots * tiling.slot_blocks);
        let takes_own = !own.start.is_multiple_of(tiling.kernel.cluster_size) && !self.sums;
        let band = move |start| match start + height {
            end if end < own.start => start..end,
            _ if takes_own => start..own.end,
            _ => start..own.start,
        };
        (0..own.start).step_by(height).map(band)
    }

    /// The cuts of all bands, in order.
    pub fn cuts(&self) -> Vec<Cut> {
        let (cost, tiling) = (self.cost, &self.cost.tiling);
        let min_columns = MIN_COPY_WIDTH.div_ceil(tiling.tile_row_bytes);
        let (mut cuts, mut tiles_before) = (Vec::new(), 0);
        let (mut waves_before, mut made_us) = (0, cost.costs.start_us);
        for blocks in self.bands() {
            let tile_us = cost.tile_us(even_swizzle(cost, blocks.len()));
            let slots = tiling.peer_rows(&blocks);
            let heads = slots.map(|slot| self.tail.sent_first(cost.problem, slot.distance).len());
            let (peers, rows) = heads.fold((0, 0), |(peers, all), rows| (peers + 1, all + rows));
            let column_us =
                cost.hardware.link_us(rows * cost.problem.row_bytes) / tiling.columns as f64;

            let tiles_after = tiles_before + tiling.cluster_tiles(blocks.len());
            let waves = tiles_before / cost.clusters + 1..tiles_after.div_ceil(cost.clusters) + 1;
            let (first, mut column) = (cuts.len(), 0);
            for wave in waves.clone() {
                made_us += (wave - waves_before) as f64 * tile_us;
                waves_before = wave;
                let tiles = wave * cost.clusters - tiles_before;
                let made = (tiles / tiling.cluster_rows(blocks.len())).min(tiling.columns);
                let from_end = (wave + 1 - waves.start).min(waves.end - wave);
                let may_cut = (waves.len() <= MAX_CUTS || from_end.is_power_of_two())
                    && (made - column).min(tiling.columns - made) >= min_columns
                    && cost.hardware.has_fast_pitched_copies();
                if made == tiling.columns || may_cut {
                    column = made;
                    cuts.push(Cut {
                        blocks: blocks.clone(),
                        first,
                        peers,
                        column_us,
                        column,
                        made_us,
                    });
                }
            }
            tiles_before = tiles_after;
        }
        cuts
    }

    /// The tile group that spans the cuts `span`, which are of one band.
    fn sent(&self, cuts: &[Cut], span: &Range<usize>) -> Sent {
        let (overheads, last) = (&self.cost.hardware.overheads, &cuts[span.end - 1]);
        let before = (span.start > last.first).then(|| cuts[span.start - 1].column);
        let columns = before.unwrap_or(0)..last.column;
        let further_us = overheads.further_copy_us(columns.len() < self.cost.tiling.columns);
        let waiting_us = if self.beside_copies { 0.0 } else { PROGRESS_US };
        let starting_us = waiting_us + overheads.copy_us + further_us * (last.peers - 1) as f64;
        Sent {
            blocks: last.blocks.clone(),
            peers: last.peers,
            made_us: last.made_us,
            send_us: starting_us + last.column_us * columns.len() as f64,
            columns,
        }
    }

    /// The largest tile groups with which the link still finishes by `wanted_us`, or else as soon as
    /// it can. The link is taken to be `slower` times as slow as expected.
    pub fn tile_groups(&self, cuts: &[Cut], wanted_us: f64, slower: f64) -> Vec<Sent> {
        let price_us = |sent: &Sent| slower * sent.send_us + batch_penalty_us(sent.peers);
        let end_us = |idle_us: f64, sent: &Sent| idle_us.max(sent.made_us) + price_us(sent);
        // Each tile group that ends with cut `end - 1`, the largest first, and the cut that it starts at.
        let ending_at = |end: usize| {
            (cuts[end - 1].first..end).map(move |start| (start, self.sent(cuts, &(start..end))))
        };
        // The earliest time at which the tiles before each cut can have been sent.
        let mut earliest_us = vec![0.0_f64];
        for end in 1..=cuts.len() {
            let ends_us = ending_at(end).map(|(start, sent)| end_us(earliest_us[start], &sent));
            earliest_us.push(ends_us.fold(f64::INFINITY, f64::min));
        }

        // Going backwards, take the largest tile group that keeps the deadline.
        let mut deadline_us = wanted_us.max(earliest_us[cuts.len()] + batch_penalty_us(1));
        let (mut groups, mut end) = (Vec::new(), cuts.len());
        while end > 0 {
            let in_time = ending_at(end)
                .find(|(start, sent)| end_us(earliest_us[*start], sent) <= deadline_us);
            let (start, sent) =
                in_time.unwrap_or_else(|| (end - 1, self.sent(cuts, &(end - 1..end))));
            (deadline_us, end) = (deadline_us - price_us(&sent), start);
            groups.push(sent);
        }
        groups.reverse();
        groups
    }
}
