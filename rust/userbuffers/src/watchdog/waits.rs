//! How long a group's ranks have waited for each other.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::tags::Tag;
use crate::identity::Identity;

/// A GEMM can hide the waits for a rank that is always a little behind. They come to less than this
/// share of the time, except in layers with hardly any other work.
const SLOW_SHARE: f64 = 0.1;
/// How many times as long as for the median peer the group waits for a slow rank.
const SLOW_FACTOR: u32 = 3;
/// Fewer samples than this time has could be chance.
const SLOW_MINIMUM: Duration = Duration::from_millis(500);

/// How long one rank has kept others waiting, while it waited for no peer itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delay {
    /// In all. Ranks that are late together share the time. A GEMM may have hidden some of it.
    pub total: Duration,
    /// The part of that after a wait had lasted from one sample to the next.
    pub stalled: Duration,
    /// The longest that it has stalled them at once.
    pub longest: Duration,
}

/// What one rank's watchdog has sampled.
#[derive(Clone, Debug)]
pub struct Waits {
    /// The group's ranks. Empty until it has a window.
    pub ranks: Vec<Identity>,
    /// This rank's place among them.
    pub rank: usize,
    /// Whether the ranks share a page. Otherwise only this rank's waits are seen, and the peer that
    /// one is put down to may itself be waiting.
    pub sees_all_ranks: bool,
    /// When the first call was seen.
    pub(super) since: Option<Instant>,
    /// How long the group has been watched from then on.
    pub watched: Duration,
    /// For each of `ranks`.
    pub delays: Vec<Delay>,
    /// This rank's own waits, by the call's tag and the place of the rank that caused them.
    pub own: BTreeMap<(Tag, usize), Duration>,
}

impl Waits {
    /// Of none so far.
    pub fn new(ranks: Vec<Identity>, rank: usize, sees_all_ranks: bool) -> Self {
        Self {
            delays: vec![Delay::default(); ranks.len()],
            ranks,
            rank,
            sees_all_ranks,
            since: None,
            watched: Duration::ZERO,
            own: BTreeMap::new(),
        }
    }

    /// Whether both are one rank's, among the same peers.
    pub fn is_of_same_ranks(&self, other: &Self) -> bool {
        (&self.ranks, self.rank) == (&other.ranks, other.rank)
    }

    /// Adds the waits of another group [of the same ranks](Self::is_of_same_ranks).
    pub fn add(&mut self, other: &Self) {
        let spans = [&*self, other].map(|it| Some((it.since?, it.since? + it.watched)));
        let end = spans.iter().flatten().map(|span| span.1).max();
        self.since = spans.iter().flatten().map(|span| span.0).min();
        if let Some((since, end)) = self.since.zip(end) {
            self.watched = end - since;
        }
        self.sees_all_ranks &= other.sees_all_ranks;
        for (delay, more) in self.delays.iter_mut().zip(&other.delays) {
            delay.total += more.total;
            delay.stalled += more.stalled;
            delay.longest = delay.longest.max(more.longest);
        }
        for (&key, &time) in &other.own {
            *self.own.entry(key).or_default() += time;
        }
    }

    /// The places of the ranks that are waited for far longer than most. None can be told without a
    /// view of all ranks.
    pub fn slow_ranks(&self) -> Vec<usize> {
        let totals = Vec::from_iter(self.delays.iter().map(|delay| delay.total));
        match self.sees_all_ranks {
            true => slow_ranks(&totals, self.watched),
            false => Vec::new(),
        }
    }
}

/// `totals` has each rank's delay during the time `watched`.
pub(super) fn slow_ranks(totals: &[Duration], watched: Duration) -> Vec<usize> {
    let mut sorted = totals.to_vec();
    sorted.sort();
    // The median of the ranks other than the slowest.
    let Some(&usual) = sorted.get(totals.len().saturating_sub(2) / 2) else {
        return Vec::new();
    };
    let least = (watched.mul_f64(SLOW_SHARE)).max(SLOW_MINIMUM.max(SLOW_FACTOR * usual));
    Vec::from_iter((0..totals.len()).filter(|&rank| totals[rank] >= least))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_rank_stands_out_from_its_peers_and_from_the_time_watched() {
        let slow = |seconds: &[f64], watched| {
            let totals = Vec::from_iter(seconds.iter().copied().map(Duration::from_secs_f64));
            slow_ranks(&totals, Duration::from_secs(watched))
        };
        assert_eq!(slow(&[1.0, 20.0], 100), [1]);
        assert_eq!(slow(&[1.0, 20.0, 2.0, 15.0], 100), [1, 3]);
        assert!(slow(&[15.0, 20.0], 100).is_empty());
        assert!(slow(&[0.0, 5.0], 100).is_empty());
        assert!(slow(&[0.0, 0.3], 1).is_empty());
        assert!(slow(&[], 1).is_empty());
    }
}
