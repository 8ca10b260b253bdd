//! Looks among the planner's candidates for a faster schedule than the one it chose.
//!
//! Each candidate gets a few samples. The fastest of many noisy figures is too good to be true, so
//! the finalists are then measured afresh, in turn with the row's other contenders.

use std::cmp::Ordering;

use super::contender::{Contender, Subject};
use super::team::Reply;
use crate::case::{Case, Mode};
use crate::record::Timing;
use crate::stats::median;

const FINALISTS: usize = 2;

/// Candidates get more than one sample each while all of a rank's fit in this time.
const BUDGET_US: f64 = 200_000.0;

impl Timing {
    pub fn of(reply: &Reply, rank: u32, index: Option<u32>) -> Option<Self> {
        Some(Self {
            rank,
            index,
            of: reply.candidates,
            schedule: reply.schedule.clone(),
            predicted_us: reply.predicted_us.filter(|&us| us > 0.0),
            measured_us: median(&reply.gpu_us)?,
            samples: reply.gpu_us.len(),
        })
    }

    pub fn by_time(&self, other: &Self) -> Ordering {
        self.measured_us.total_cmp(&other.measured_us)
    }
}

/// Times the first `limit` candidates briefly, up to the first that fails.
pub fn screen(
    contender: &mut Contender,
    case: &Case,
    mode: Mode,
    limit: u32,
    rest_us: f64,
) -> Vec<Timing> {
    let rank = contender.rank(case.ranks);
    let mut time = |index, count| {
        let reply = contender.time(
            Subject::Call {
                mode,
                candidate: index,
            },
            count,
            rest_us,
        )?;
        Timing::of(&reply, rank, index)
    };
    let Some(planned) = time(None, 1) else {
        return Vec::new();
    };
    let candidates = planned.of.min(limit);
    let fits = |&count: &u32| {
        let each_us = planned.measured_us + f64::from(count) * (planned.measured_us + rest_us);
        f64::from(candidates) * each_us <= BUDGET_US
    };
    let count = [5, 3].into_iter().find(fits).unwrap_or(1);
    (0..candidates)
        .map_while(|index| time(Some(index), count))
        .collect()
}

/// The indices of the fastest candidates.
pub fn finalists(tried: &[Timing]) -> impl Iterator<Item = u32> {
    let mut sorted: Vec<&Timing> = tried.iter().collect();
    sorted.sort_by(|a, b| a.by_time(b));
    let fastest = sorted.into_iter().take(FINALISTS);
    fastest.filter_map(|timing| timing.index)
}

/// Puts the finalists' full measurements in place of their brief ones.
pub fn replace(tried: &mut [Timing], finalists: &[Timing]) {
    for brief in tried {
        let same = |full: &&Timing| (full.rank, full.index) == (brief.rank, brief.index);
        if let Some(full) = finalists.iter().find(same) {
            brief.clone_from(full);
        }
    }
}
