//! The fused GEMM before a reduce-scatter.
//!
//! The peers' slots are made in *stripes* of one or more. A taller stripe reads the weight less
//! often, and a piece of it takes more copies. Each stripe may be cut where a wave ends. A dynamic
//! programme finds how soon the link can finish, and then pieces are made as large as that allows.

use std::ops::Range;

use super::{Effort, LEAST_COPY_WIDTH, MOST_GROUP_PAIRS, Priced, TOLL_US};
use super::{even_groups, gemm_us, link_is_busy, link_us};
use crate::cost::{PITCHED_US, PROGRESS_US, RESUME_US, TileCost};
use crate::fused::{FusedGemm, MOST_PIECES, Sweep};
use crate::schedule::{FusedSchedule, Schedule, Tail};

/// The most cuts in a stripe. They are closest at its ends, where they matter.
const MOST_CUTS: usize = 8;
/// The kernel is not to wait for its sum's parts if the peers are this much later than expected.
const LATER_US: f64 = 15.0;

/// What is settled before the pieces are chosen.
#[derive(Clone, Copy)]
struct Layout<'a> {
    cost: &'a TileCost<'a>,
    /// Slots in a stripe.
    stripe_slots: usize,
    /// Whether the kernel sums.
    sums: bool,
    tail: Tail,
    beside_copies: bool,
}

/// A place where a piece may end.
struct Cut {
    /// The stripe's row blocks.
    blocks: Range<usize>,
    column: usize,
    /// When all before it has been stored.
    stored_us: f64,
    /// The first cut of its stripe.
    first: usize,
    /// How many peers the stripe has rows for, and the link's time for each column of them.
    peers: usize,
    column_us: f64,
}

pub(super) fn propose(cost: &TileCost, tails: &[Tail], effort: Effort, found: &mut Vec<Priced>) {
    let (problem, busy) = (cost.problem, link_is_busy(cost));
    let (each, peers) = (problem.slot_blocks(), problem.ranks - 1);
    // Row blocks are taken in pairs, so slots with an odd number are too.
    let shortest = 1 + each % 2;
    let square = (2 * MOST_GROUP_PAIRS / each).next_multiple_of(shortest);
    let mut heights = vec![square.clamp(shortest, peers.next_multiple_of(shortest))];
    if busy || effort == Effort::Thorough {
        heights.push(shortest);
    }
    if effort == Effort::Thorough {
        heights.push((heights[0] / 2).next_multiple_of(shortest).max(shortest));
    }
    heights.sort_unstable();
    heights.dedup();

    // A tail that no peer holds back is always on offer, and is the last.
    let (signalled, held) = tails.split_last().expect("there is a tail, or none");
    let held = held.iter().filter(|_| busy || effort == Effort::Thorough);
    let stored = held.chain([signalled]).map(|&tail| (false, tail));
    let endings = Vec::from_iter([(true, *signalled)].into_iter().chain(stored));
    for stripe_slots in heights {
        for &(sums, tail) in &endings {
            let layout = Layout {
                cost,
                stripe_slots,
                sums,
                tail,
                beside_copies: busy,
            };
            found.push(layout.priced());
            if effort == Effort::Thorough {
                let beside_copies = !busy;
                found.push(
                    Layout {
                        beside_copies,
                        ..layout
                    }
                    .priced(),
                );
            }
        }
    }
}

/// Each stripe is made and sent in two halves.
pub(super) fn finest(cost: &TileCost, tail: Tail, sums: bool) -> Schedule {
    let (problem, columns) = (cost.problem, cost.columns);
    let layout = Layout {
        cost,
        stripe_slots: 1 + problem.rank % 3,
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
        halves.map(move |half| sweep(blocks.clone(), half))
    };
    let mut sweeps = Vec::from_iter(layout.stripes().flat_map(halves));
    sweeps[0].urgent = true;
    layout.schedule(sweeps).with_tail(layout.tail)
}

fn sweep(blocks: Range<usize>, columns: Range<usize>) -> Sweep {
    Sweep {
        group_pairs: even_groups(blocks.len().div_ceil(2)),
        blocks,
        columns,
        urgent: false,
    }
}

impl Layout<'_> {
    /// The row blocks of each stripe. Where the last has an odd number and the kernel does not sum, it
    /// takes in the rank's own slot.
    fn stripes(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let problem = self.cost.problem;
        let (own, height) = (
            problem.own_blocks(),
            self.stripe_slots * problem.slot_blocks(),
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

    fn cuts(&self) -> Vec<Cut> {
        let (cost, problem) = (self.cost, self.cost.problem);
        let least_columns = LEAST_COPY_WIDTH.div_ceil(2 * cost.width);
        let (mut cuts, mut pairs_before) = (Vec::<Cut>::new(), 0);
        let (mut waves_before, mut wave_end_us) = (0, cost.start_us(0, 0.0));
        for blocks in self.stripes() {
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
                let is_kept = waves.len() <= MOST_CUTS || from_edge.is_power_of_two();
                let is_wide =
                    made >= column + least_columns && made + least_columns <= cost.columns;
                if made == cost.columns || (is_kept && is_wide) {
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
    fn columns(cuts: &[Cut], span: &Range<usize>) -> Range<usize> {
        let last = &cuts[span.end - 1];
        let before = (span.start > last.first).then(|| cuts[span.start - 1].column);
        before.unwrap_or(0)..last.column
    }

    /// The link's time for the piece that has the cuts `span`.
    fn send_us(&self, cuts: &[Cut], span: &Range<usize>) -> f64 {
        let (overheads, last) = (&self.cost.hardware.overheads, &cuts[span.end - 1]);
        let columns = Self::columns(cuts, span).len();
        let further_us = match columns < self.cost.columns {
            true => PITCHED_US,
            false => overheads.batched_us,
        };
        let waiting_us = if self.beside_copies { 0.0 } else { PROGRESS_US };
        let starting_us = waiting_us + overheads.copy_us + further_us * (last.peers - 1) as f64;
        starting_us + last.column_us * columns as f64
    }

    /// The largest pieces under which the link still finishes by `wanted_us`, or else as soon as it
    /// can, if it is `slower` times as slow as expected. Each is a range of cuts.
    fn pieces(&self, cuts: &[Cut], wanted_us: f64, slower: f64) -> Vec<Range<usize>> {
        let send_us = |span: &Range<usize>| slower * self.send_us(cuts, span) + TOLL_US;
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

        let mut deadline_us = wanted_us.max(earliest_us[cuts.len()] + TOLL_US);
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

    fn priced(&self) -> Priced {
        let (cost, problem) = (self.cost, self.cost.problem);
        let overheads = &cost.hardware.overheads;
        let cuts = self.cuts();
        let peers_closed_last = match self.tail.peers {
            0 => cuts[cuts.len() - 1].peers,
            _ => 1,
        };
        let heads_us = match self.tail.rows {
            0 => 0.0,
            _ => overheads.signal_us(problem.ranks - 1) + overheads.hop_us,
        };
        let closing_us = overheads.hop_us + overheads.signal_us(peers_closed_last);

        let tile_us = cost.tile_us(MOST_GROUP_PAIRS);
        let pairs_sent = problem.own_blocks().start.div_ceil(2) * cost.columns;
        let parts_wanted_us = match self.sums {
            true => cost.start_us(pairs_sent, tile_us) + tile_us,
            false => gemm_us(cost),
        };
        let mut wanted_us = parts_wanted_us - heads_us - closing_us - LATER_US;
        let slower = (gemm_us(cost) / link_us(cost)).sqrt().clamp(1.0, 1.12);
        let mut pieces = self.pieces(&cuts, wanted_us, slower);
        while pieces.len() >= MOST_PIECES {
            wanted_us = 1.02 * wanted_us.max(link_us(cost));
            pieces = self.pieces(&cuts, wanted_us, slower);
        }

        // A piece is urgent if the link waits for it, and has no time to lose afterwards.
        let (mut sweeps, mut link_idle) = (Vec::with_capacity(pieces.len() + 1), 0.0_f64);
        for (index, span) in pieces.iter().enumerate() {
            let last = &cuts[span.end - 1];
            let mut sweep = sweep(last.blocks.clone(), Self::columns(&cuts, span));
            let is_edge = (index == 0 && link_is_busy(cost)) || index + 1 == pieces.len();
            let send_us = self.send_us(&cuts, span);
            let is_late = index == 0 || last.stored_us + send_us > wanted_us;
            let is_one_wave = sweep.pairs() <= cost.clusters;
            sweep.urgent = is_edge && is_late && is_one_wave && link_idle < last.stored_us;
            let counted_us = last.stored_us + TileCost::store_us(&sweep) + PROGRESS_US;
            link_idle = link_idle.max(counted_us) + send_us;
            sweeps.push(sweep);
        }

        let tolls_us = TOLL_US * pieces.len() as f64;
        let mut fused = self.schedule(sweeps);
        let announced_us = link_idle + heads_us + closing_us + PROGRESS_US;
        let resumed_us = cost.end_us(&fused.gemm, &[announced_us], |_| ()) + RESUME_US;
        let opened_us = overheads.signal_us(problem.ranks - 1);
        let first_stored_us = cuts[pieces[0].end - 1].stored_us;
        fused.hide(first_stored_us - opened_us, parts_wanted_us - announced_us);
        let sum_us = |rows| (cost.hardware).sum_us(rows * problem.row_bytes, problem.ranks);
        let slot_rows = problem.slots().block();
        let end_us = if self.sums {
            resumed_us
        } else if self.tail.peers == 0 {
            resumed_us.max(link_idle + heads_us + closing_us + overheads.hop_us) + sum_us(slot_rows)
        } else {
            let tail_bytes = self.tail.peers * self.tail.rows * problem.row_bytes;
            let tails_us = 2.0 * overheads.copy_us + cost.hardware.link_us(tail_bytes);
            let heads_there_us = resumed_us.max(link_idle + heads_us + overheads.hop_us);
            let heads_summed_us = heads_there_us + sum_us(slot_rows - self.tail.rows);
            let closed_us = link_idle + tails_us.max(heads_us) + closing_us + overheads.hop_us;
            heads_summed_us.max(closed_us) + sum_us(self.tail.rows)
        };
        Priced {
            schedule: fused.with_tail(self.tail),
            price_us: end_us + tolls_us,
        }
    }

    /// Adds the rank's own slot to the `sweeps` that are sent, unless they have it.
    fn schedule(&self, mut sweeps: Vec<Sweep>) -> FusedSchedule {
        let (cost, own) = (self.cost, self.cost.problem.own_blocks());
        if sweeps.last().is_none_or(|last| last.blocks.end < own.end) {
            sweeps.push(sweep(own, 0..cost.columns));
        }
        let gemm = FusedGemm {
            width: cost.width,
            clusters: cost.clusters,
            sweeps,
            arrivals: Vec::new(),
            sums: self.sums,
        };
        FusedSchedule {
            gemm: gemm.into(),
            beside_copies: self.beside_copies,
            hidden: &[],
        }
    }
}
