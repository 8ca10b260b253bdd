//! The fused GEMM before a reduce-scatter.
//!
//! Its tiles are sent in the pieces that [`bands`](super::bands) finds. Here the heights of peer band
//! and the ways to end are priced.

use std::ops::Range;

use super::bands::Bands;
use super::{Effort, MAX_SWIZZLE_PAIRS, Priced, piece_penalty_us};
use super::{even_groups, gemm_us, link_is_busy, link_us};
use crate::cost::{PROGRESS_US, RETRY_LAUNCH_US, TileCost};
use crate::fused::{FusedGemm, MAX_FLAGS, TileGroup};
use crate::schedule::{FusedSchedule, Schedule, Tail};

/// The kernel is not to wait for its sum's parts if the peers are this much later than expected.
const SPARE_US: f64 = 15.0;

pub(super) fn propose(cost: &TileCost, tails: &[Tail], effort: Effort, found: &mut Vec<Priced>) {
    let (problem, busy) = (cost.problem, link_is_busy(cost));
    let (each, peers) = (problem.slot_blocks(), problem.ranks - 1);
    // Row blocks are taken in pairs, so slots with an odd number are too.
    let shortest = 1 + each % 2;
    let square = (2 * MAX_SWIZZLE_PAIRS / each).next_multiple_of(shortest);
    let square = square.clamp(shortest, peers.next_multiple_of(shortest));
    // Where there are few waves, a peer band for each lets the first go soonest.
    let wave_slots = 2 * cost.clusters / cost.columns / each;
    let mut heights = vec![
        wave_slots
            .next_multiple_of(shortest)
            .clamp(shortest, square),
    ];
    let is_link_bound = link_us(cost) > gemm_us(cost) && effort == Effort::Quick;
    if !is_link_bound {
        heights.push(square);
    }
    if effort == Effort::Thorough {
        heights.extend([
            shortest,
            (square / 2).next_multiple_of(shortest).max(shortest),
        ]);
    }
    heights.sort_unstable();
    heights.dedup();

    // A tail that no peer holds back is always on offer, and is the last.
    let (signalled, held) = tails.split_last().expect("there is a tail, or none");
    let held = held.iter().filter(|_| busy || effort == Effort::Thorough);
    let mut endings = Vec::from_iter(held.map(|&tail| (false, tail)));
    if endings.is_empty() || !is_link_bound {
        endings.extend([(true, *signalled), (false, *signalled)]);
    }
    for band_slots in heights {
        for &(sums, tail) in &endings {
            let layout = |beside_copies| Bands {
                cost,
                band_slots,
                sums,
                tail,
                beside_copies,
            };
            found.push(layout(busy).priced());
            if effort == Effort::Thorough {
                found.push(layout(!busy).priced());
            }
        }
    }
}

/// Each peer band is made and sent in two halves.
pub(super) fn finest(cost: &TileCost, tail: Tail, sums: bool) -> Schedule {
    let (problem, columns) = (cost.problem, cost.columns);
    let layout = Bands {
        cost,
        band_slots: 1 + problem.rank % 3,
        sums,
        tail: if sums {
            Tail { peers: 0, ..tail }
        } else {
            tail
        },
        beside_copies: problem.rank % 4 < 2,
    };
    let halves = |blocks: Range<usize>| {
        let halves = [0..columns / 2, columns / 2..columns].into_iter();
        let halves = halves.filter(|half| !half.is_empty());
        halves.map(move |half| tile_group(blocks.clone(), half))
    };
    let mut tile_groups = Vec::from_iter(layout.bands().flat_map(halves));
    tile_groups[0].urgent = true;
    layout.schedule(tile_groups).with_tail(layout.tail)
}

fn tile_group(blocks: Range<usize>, columns: Range<usize>) -> TileGroup {
    TileGroup {
        swizzle_pairs: even_groups(blocks.len().div_ceil(2)),
        blocks,
        columns,
        urgent: false,
    }
}

impl Bands<'_> {
    fn priced(&self) -> Priced {
        let (cost, problem) = (self.cost, self.cost.problem);
        let overheads = &cost.hardware.overheads;
        let cuts = self.cuts();
        let peers_closed_last = match self.tail.peers {
            0 => cuts[cuts.len() - 1].peers,
            _ => 1,
        };
        let heads_us = match (self.tail.rows, self.tail.peers) {
            (0, _) => 0.0,
            (_, 0) => overheads.signal_us(problem.ranks - 1) + overheads.hop_us,
            _ => overheads.signal_us(cuts[cuts.len() - 1].peers) + overheads.hop_us,
        };
        let closing_us = overheads.hop_us + overheads.signal_us(peers_closed_last);

        let tile_us = cost.best_tile_us;
        let pairs_sent = problem.own_blocks().start.div_ceil(2) * cost.columns;
        let parts_wanted_us = match self.sums {
            true => cost.start_us(pairs_sent, tile_us) + cost.sum_starts_us(tile_us),
            false => gemm_us(cost),
        };
        let mut wanted_us = parts_wanted_us - heads_us - closing_us - SPARE_US;
        let slower = (gemm_us(cost) / link_us(cost)).sqrt().clamp(1.0, 1.12);
        let mut pieces = self.pieces(&cuts, wanted_us, slower);
        while pieces.len() >= MAX_FLAGS {
            wanted_us = 1.02 * wanted_us.max(link_us(cost));
            pieces = self.pieces(&cuts, wanted_us, slower);
        }

        // A piece is urgent if the link waits for it, and has no time to lose afterwards.
        let (mut tile_groups, mut link_idle) = (Vec::with_capacity(pieces.len() + 1), 0.0_f64);
        for (index, span) in pieces.iter().enumerate() {
            let last = &cuts[span.end - 1];
            let mut tile_group = tile_group(last.blocks.clone(), Self::columns(&cuts, span));
            let is_edge = (index == 0 && link_is_busy(cost)) || index + 1 == pieces.len();
            let send_us = self.send_us(&cuts, span);
            let is_late = index == 0 || last.stored_us + send_us > wanted_us;
            let is_one_wave = tile_group.pairs() <= cost.clusters;
            tile_group.urgent = is_edge && is_late && is_one_wave && link_idle < last.stored_us;
            let counted_us = last.stored_us + TileCost::store_us(&tile_group) + PROGRESS_US;
            link_idle = link_idle.max(counted_us) + send_us;
            tile_groups.push(tile_group);
        }

        let penalty_us = |span: &Range<usize>| piece_penalty_us(cuts[span.end - 1].peers);
        let penalties_us: f64 = pieces.iter().map(penalty_us).sum();
        let mut fused = self.schedule(tile_groups);
        let flag_set_us = link_idle + heads_us + closing_us + PROGRESS_US;
        // A kernel that sums is to have time to spare before it needs the parts.
        let retry_end_us =
            cost.end_us(&fused.gemm, &[flag_set_us + SPARE_US], |_| ()) + RETRY_LAUNCH_US;
        let opened_us = overheads.signal_us(problem.ranks - 1);
        let first_stored_us = cuts[pieces[0].end - 1].stored_us;
        fused.hide(first_stored_us - opened_us, parts_wanted_us - flag_set_us);
        let sum_us = |rows| (cost.hardware).sum_us(rows * problem.row_bytes, problem.ranks);
        let slot_rows = problem.slots().block();
        let end_us = if self.sums {
            retry_end_us
        } else if self.tail.peers == 0 {
            retry_end_us.max(link_idle + heads_us + closing_us + overheads.hop_us)
                + sum_us(slot_rows)
        } else {
            let tail_bytes = self.tail.peers * self.tail.rows * problem.row_bytes;
            let tails_us = 2.0 * overheads.copy_us + cost.hardware.link_us(tail_bytes);
            let heads_there_us = retry_end_us.max(link_idle + heads_us + overheads.hop_us);
            let heads_summed_us = heads_there_us + sum_us(slot_rows - self.tail.rows);
            let closed_us = link_idle + tails_us.max(heads_us) + closing_us + overheads.hop_us;
            heads_summed_us.max(closed_us) + sum_us(self.tail.rows)
        };
        Priced {
            schedule: fused.with_tail(self.tail),
            price_us: end_us + penalties_us,
        }
    }

    /// Adds the rank's own slot to the `tile_groups` that are sent, unless they have it.
    fn schedule(&self, mut tile_groups: Vec<TileGroup>) -> FusedSchedule {
        let (cost, own) = (self.cost, self.cost.problem.own_blocks());
        if tile_groups
            .last()
            .is_none_or(|last| last.blocks.end < own.end)
        {
            tile_groups.push(tile_group(own, 0..cost.columns));
        }
        let gemm = FusedGemm {
            width: cost.width,
            clusters: cost.clusters,
            tile_groups,
            input_chunks: Vec::new(),
            sums: self.sums,
        };
        FusedSchedule {
            gemm: gemm.into(),
            beside_copies: self.beside_copies,
            hidden: &[],
        }
    }
}
