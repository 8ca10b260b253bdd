//! The best GEMMs behind an all-gather. Arrivals do not depend on the GEMMs, so the earliest end
//! for each number of pieces is all that the search must keep.

use std::ops::Range;

use super::cuts::Cuts;
use crate::Transport;
use crate::hardware::{COPY_US, HOP_US, signal_us};

pub(super) fn search(cuts: &Cuts, toll: f64) -> Vec<Range<usize>> {
    let arrivals = arrivals(cuts);
    // For the first n pieces: when their GEMMs end, the tolls so far, and the last GEMM's first piece.
    let mut best = vec![(0.0_f64, 0.0, 0)];
    for (last, arrival) in arrivals.iter().enumerate() {
        let options = cuts.gemms_to(last).map(|(first, gemm_us)| {
            let (free, tolls, _) = best[first];
            let splits_copy = !cuts.starts_slot(first) && cuts.distance(first) > 0;
            let tolls = tolls + toll + if splits_copy { COPY_US } else { 0.0 };
            (free.max(*arrival) + gemm_us, tolls, first)
        });
        let choice = options.min_by(|a, b| (a.0 + a.1).total_cmp(&(b.0 + b.1)));
        best.push(choice.expect("a piece alone is a GEMM"));
    }
    let mut gemms = Vec::new();
    let mut end = arrivals.len();
    while end > 0 {
        gemms.push(cuts.rows(best[end].2, end - 1));
        end = best[end].2;
    }
    gemms.reverse();
    gemms
}

/// When a GEMM could start on each piece.
fn arrivals(cuts: &Cuts) -> Vec<f64> {
    let mut link = signal_us(1) + 2.0 * HOP_US;
    let mut arrivals = vec![0.0; cuts.pieces.len()];
    let remote = || (0..cuts.pieces.len()).filter(|&it| cuts.distance(it) > 0);
    for piece in remote() {
        if cuts.starts_slot(piece) {
            link += COPY_US;
        }
        link += cuts.link_us(cuts.pieces[piece].len());
        arrivals[piece] = link + HOP_US;
    }
    if cuts.problem.transport == Transport::Multicast {
        remote().for_each(|piece| arrivals[piece] = link);
    }
    arrivals
}
