//! Schedules for the fused GEMM ahead of a reduce-scatter.
//!
//! This prices one or two heights of [peer band](super::bands) with each way to end: the kernel sums
//! the rank's own slot, or a sum kernel does, with or without a tail.

use super::bands::Bands;
use super::{Priced, batch_penalty_us, even_swizzle, halves, link_is_busy, tile_group};
use crate::cost::{PROGRESS_US, TileCost};
use crate::fused::TileGroup;
use crate::schedule::{FusedSchedule, Schedule, Tail};

/// The kernel should not have to wait for the peers' parts even if those are this much later than expected.
const SPARE_US: f64 = 15.0;

pub(super) fn propose(cost: &TileCost, tails: &[Tail], found: &mut Vec<Priced>) {
    let (tiling, cluster_size) = (&cost.tiling, cost.tiling.kernel.cluster_size);
    let (beside_copies, is_link_bound) = (link_is_busy(cost), cost.link_us() > cost.gemm_us());
    // Heights are in slots, and multiples of the fewest slots that leave no SM of a cluster idle.
    let fills_clusters = |slots: &usize| (slots * tiling.slot_blocks).is_multiple_of(cluster_size);
    let unit = (1..cluster_size)
        .find(fills_clusters)
        .unwrap_or(cluster_size);
    let height = |blocks: usize| (blocks / tiling.slot_blocks).next_multiple_of(unit);
    // A band as tall as the best swizzle reads the least, and a band of one wave can be sent soonest.
    let tallest = (cost.problem.ranks - 1).next_multiple_of(unit);
    let square = height(cluster_size * cost.costs.best_swizzle).clamp(unit, tallest);
    let one_wave = height(cluster_size * cost.clusters / tiling.columns).clamp(unit, square);
    let square = (square > one_wave && !is_link_bound).then_some(square);

    // The last of the tails holds no rows back, and only signals.
    let (signalled, held) = tails.split_last().expect("there is a tail, or none");
    let held = held.iter().filter(|_| beside_copies);
    let mut endings = Vec::from_iter(held.map(|&tail| (false, tail)));
    if endings.is_empty() || !is_link_bound {
        endings.extend([(true, *signalled), (false, *signalled)]);
    }
    for band_slots in [one_wave].into_iter().chain(square) {
        for &(sums, tail) in &endings {
            found.push(lay_out(&Bands {
                cost,
                band_slots,
                sums,
                tail,
                beside_copies,
            }));
        }
    }
}

/// Each band is made and sent in two halves. The other choices vary with the rank, to try them all.
pub(super) fn finest(cost: &TileCost, tail: Tail) -> Schedule {
    let rank = cost.problem.rank;
    let sums = rank.is_multiple_of(2);
    let peers = if sums { 0 } else { tail.peers };
    let bands = Bands {
        cost,
        band_slots: 1 + rank % 3,
        sums,
        tail: Tail { peers, ..tail },
        beside_copies: rank % 4 < 2,
    };
    let mut groups = Vec::new();
    for blocks in bands.bands() {
        let swizzle = even_swizzle(cost, blocks.len());
        let group = |half| tile_group(blocks.clone(), half, swizzle);
        groups.extend(halves(cost.tiling.columns).map(group));
    }
    groups[0].urgent = true;
    schedule(&bands, groups).with_tail(bands.tail)
}

/// The schedule that has these bands, and its price.
fn lay_out(bands: &Bands) -> Priced {
    let (cost, tail) = (bands.cost, bands.tail);
    let (problem, tiling, overheads) = (cost.problem, &cost.tiling, &cost.hardware.overheads);
    // After the last tile group's copies come the signal for the heads, if there is a tail, and the close.
    let last_band = bands.bands().last().unwrap_or_default();
    let last_peers = tiling.peer_rows(&last_band).count();
    let heads_us = match (tail.rows, tail.peers) {
        (0, _) => 0.0,
        (_, 0) => overheads.signal_us(problem.ranks - 1) + overheads.hop_us,
        _ => overheads.signal_us(last_peers) + overheads.hop_us,
    };
    let closing_us =
        overheads.hop_us + overheads.signal_us(if tail.peers == 0 { last_peers } else { 1 });

    // The link should finish before the sum needs the parts. Where it has time, it gets some to spare.
    let own_tiles_us = cost.start_us(tiling.cluster_tiles(tiling.own_blocks().start));
    let parts_wanted_us = match bands.sums {
        true => own_tiles_us + cost.sum_starts_us(cost.best_tile_us),
        false => cost.gemm_us(),
    };
    let mut wanted_us = parts_wanted_us - heads_us - closing_us - SPARE_US;
    let slower = (cost.gemm_us() / cost.link_us()).sqrt().clamp(1.0, 1.12);
    let cuts = bands.cuts();
    let mut all_sent = bands.tile_groups(&cuts, wanted_us, slower);
    while all_sent.len() >= tiling.kernel.max_flags {
        wanted_us = 1.02 * wanted_us.max(cost.link_us());
        all_sent = bands.tile_groups(&cuts, wanted_us, slower);
    }

    // The first or last tile group is urgent if the link waits for it, and has no time to lose afterwards.
    let (mut groups, mut link_idle) = (Vec::with_capacity(all_sent.len() + 1), 0.0_f64);
    for (index, sent) in all_sent.iter().enumerate() {
        let swizzle = even_swizzle(cost, sent.blocks.len());
        let mut group = tile_group(sent.blocks.clone(), sent.columns.clone(), swizzle);
        group.urgent = ((index == 0 && link_is_busy(cost)) || index + 1 == all_sent.len())
            && (index == 0 || sent.made_us + sent.send_us > wanted_us)
            && tiling.cluster_tiles_in(&group) <= cost.clusters
            && link_idle < sent.made_us;
        link_idle =
            link_idle.max(sent.made_us + cost.store_us(&group) + PROGRESS_US) + sent.send_us;
        groups.push(group);
    }

    let mut fused = schedule(bands, groups);
    let parts_us = link_idle + heads_us + closing_us + PROGRESS_US;
    let kernel_us =
        cost.end_us(&fused.gemm, &[parts_us + SPARE_US], |_| ()) + cost.costs.retry_launch_us;
    let opened_us = overheads.signal_us(problem.ranks - 1);
    fused.hide(all_sent[0].made_us - opened_us, parts_wanted_us - parts_us);
    let sum_us = |rows| (cost.hardware).sum_us(rows * problem.row_bytes, problem.ranks);
    let end_us = if bands.sums {
        kernel_us
    } else if tail.peers == 0 {
        kernel_us.max(link_idle + heads_us + closing_us + overheads.hop_us)
            + sum_us(tiling.slot_rows)
    } else {
        // The heads are summed while the tails travel.
        let tail_bytes = tail.peers * tail.rows * problem.row_bytes;
        let tails_us = 2.0 * overheads.copy_us + cost.hardware.link_us(tail_bytes);
        let heads_there_us = kernel_us.max(link_idle + heads_us + overheads.hop_us);
        let heads_summed_us = heads_there_us + sum_us(tiling.slot_rows - tail.rows);
        let closed_us = link_idle + tails_us.max(heads_us) + closing_us + overheads.hop_us;
        heads_summed_us.max(closed_us) + sum_us(tail.rows)
    };
    let penalties = all_sent.iter().map(|sent| batch_penalty_us(sent.peers));
    Priced {
        schedule: fused.with_tail(tail),
        price_us: end_us + penalties.sum::<f64>(),
    }
}

/// Adds a tile group for the rank's own slot, unless the last band has taken that in.
fn schedule(bands: &Bands, mut tile_groups: Vec<TileGroup>) -> FusedSchedule {
    let (cost, own) = (bands.cost, bands.cost.tiling.own_blocks());
    if tile_groups.iter().all(|group| group.blocks.end < own.end) {
        let swizzle = even_swizzle(cost, own.len());
        tile_groups.push(tile_group(own, 0..cost.tiling.columns, swizzle));
    }
    let gemm = cost.gemm(tile_groups, Vec::new(), bands.sums);
    FusedSchedule::new(gemm, bands.beside_copies)
}
