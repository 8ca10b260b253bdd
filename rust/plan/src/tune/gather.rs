//! The best library GEMMs behind an all-gather.
//!
//! The rows arrive at times that do not depend on the GEMMs. So a dynamic programme needs to keep only
//! the best way to multiply the first n pieces, for each n.

use std::ops::Range;

use super::cuts::Cuts;
use crate::problem::Transport;
use crate::ring_chunks::RingChunks;

/// The best GEMMs for the first n pieces.
#[derive(Clone, Copy, Default)]
struct Best {
    /// When they end.
    end_us: f64,
    /// The sum of their launch penalties.
    penalties: f64,
    /// The first piece of the last GEMM.
    first_piece: usize,
}

/// The rows of each GEMM. Each is charged `penalty` microseconds.
pub(super) fn search(cuts: &Cuts, penalty: f64) -> Vec<Range<usize>> {
    let overheads = &cuts.hardware.overheads;
    let arrivals = arrivals(cuts);
    let mut best = vec![Best::default()];
    for (last, arrival) in arrivals.iter().enumerate() {
        let options = cuts.gemms_to(last).map(|(first_piece, gemm_us)| {
            let before = best[first_piece];
            let splits_copy = !cuts.starts_slot(first_piece) && cuts.distance(first_piece) > 0;
            Best {
                end_us: before.end_us.max(*arrival) + gemm_us,
                penalties: before.penalties
                    + penalty
                    + if splits_copy { overheads.copy_us } else { 0.0 },
                first_piece,
            }
        });
        let choice =
            options.min_by(|a, b| (a.end_us + a.penalties).total_cmp(&(b.end_us + b.penalties)));
        best.push(choice.expect("a piece alone is a GEMM"));
    }
    let mut gemms = Vec::new();
    let mut end = arrivals.len();
    while end > 0 {
        gemms.push(cuts.rows(best[end].first_piece, end - 1));
        end = best[end].first_piece;
    }
    gemms.reverse();
    gemms
}

/// When a GEMM could start on each piece.
fn arrivals(cuts: &Cuts) -> Vec<f64> {
    if let Some(ring_chunks) = RingChunks::of(cuts.problem, cuts.hardware) {
        return ring_chunks.arrivals_us(&cuts.pieces);
    }
    let overheads = &cuts.hardware.overheads;
    let mut link = overheads.signal_between_lanes_us(1);
    let mut arrivals = vec![0.0; cuts.pieces.len()];
    let remote = || (0..cuts.pieces.len()).filter(|&piece| cuts.distance(piece) > 0);
    for piece in remote() {
        if cuts.starts_slot(piece) {
            link += overheads.copy_us;
        }
        link += cuts.link_us(cuts.pieces[piece].len());
        arrivals[piece] = link + overheads.hop_us;
    }
    // A multicast has brought all slots only when it has brought the last.
    if cuts.problem.transport == Transport::Multicast {
        remote().for_each(|piece| arrivals[piece] = link);
    }
    arrivals
}
