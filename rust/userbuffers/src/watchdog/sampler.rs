//! Samples who waits for whom at each of the watchdog's ticks, and warns of a rank that is late.
//!
//! Streams write their wait words anyway, so this costs the GPU nothing and sees a graph's replays.
//! A wait is put down to the ranks at the ends of its chains, which wait for no peer themselves.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use te_overlap_device::lock;

use super::monitor::{Monitor, Waiting, ends_of_chains};
use super::waits::{Waits, slow_ranks};
use crate::identity::Identity;

/// A stall gets a warning after a quarter of the timeout, within these bounds.
const FIRST_WARNING: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(30)];
/// A rank gets a warning, once, if it is slow in so many periods in a row. One checkpoint is not.
const SLOW_PERIODS: u32 = 3;
const PERIOD: Duration = Duration::from_secs(60);

/// What is kept of one rank from sample to sample.
#[derive(Clone, Default)]
struct Track {
    /// The waits that it was the cause of in the latest sample, each as its rank and word.
    caused: Vec<(usize, u64)>,
    /// How long it has been stalling a peer without a break.
    stall: Duration,
    in_period: Duration,
    slow_periods: u32,
    is_known_slow: bool,
}

/// Keeps one group's [`Waits`].
pub(crate) struct Sampler {
    pub waits: Arc<Mutex<Waits>>,
    tracks: Vec<Track>,
    period: Duration,
    /// The longest stall that has had a warning. The next must be twice as long, so that they stay few.
    warned_of: Duration,
}

impl Sampler {
    pub fn new() -> Self {
        Self {
            waits: Arc::new(Mutex::new(Waits::new(Vec::new(), 0, false))),
            tracks: Vec::new(),
            period: Duration::ZERO,
            warned_of: Duration::ZERO,
        }
    }

    /// Learns the ranks from the group's first window. A later one may be on a safer path.
    pub fn meet(&mut self, monitor: &Monitor) {
        let (signals, waits) = (&monitor.signals, &mut *lock(&self.waits));
        if self.tracks.is_empty() {
            let ranks = monitor.identities();
            self.tracks = vec![Track::default(); ranks.len()];
            *waits = Waits::new(ranks, signals.rank, true);
        }
        waits.sees_all_ranks &= signals.are_on_page || !monitor.is_sampled;
    }

    /// Takes a sample that stands for the time `interval`, and returns what to warn of.
    pub fn sample(
        &mut self,
        monitors: &[Arc<Monitor>],
        interval: Duration,
        timeout: Option<Duration>,
    ) -> Vec<String> {
        let sampled = monitors.iter().filter(|monitor| monitor.is_sampled);
        let waiting = Vec::from_iter(sampled.flat_map(|monitor| monitor.waiting()));
        let shared = self.waits.clone();
        let waits = &mut *lock(&shared);
        if waits.since.is_none() {
            if waiting.is_empty() && !monitors.iter().any(|monitor| monitor.has_had_calls()) {
                return Vec::new();
            }
            waits.since = Some(Instant::now());
        }
        self.add(waits, &waiting, interval);
        let stall = self.stall_warning(waits, &waiting, timeout);
        Vec::from_iter(stall.into_iter().chain(self.slow_warning(waits, interval)))
    }

    fn add(&mut self, waits: &mut Waits, waiting: &[Waiting], interval: Duration) {
        waits.watched += interval;
        let awaited_by = |rank| {
            let its_waits = waiting.iter().filter(|wait| wait.rank == rank);
            Vec::from_iter(its_waits.flat_map(|wait| wait.awaited.iter().copied()))
        };
        let share = |among: usize| interval / u32::try_from(among).unwrap_or(u32::MAX);
        let mut caused = vec![Vec::new(); self.tracks.len()];
        let mut stalling = BTreeSet::new();
        for wait in waiting {
            let causes = ends_of_chains(wait.rank, wait.awaited.clone(), awaited_by);
            for &cause in &causes {
                caused[cause].push((wait.rank, wait.word));
                if wait.is_seen && self.tracks[cause].caused.contains(&(wait.rank, wait.word)) {
                    stalling.insert(cause);
                }
                if let Some(tag) = wait.tag {
                    *waits.own.entry((tag, cause)).or_default() += share(causes.len());
                }
            }
        }
        let causes = caused.iter().filter(|its| !its.is_empty()).count();
        for (rank, (track, caused)) in self.tracks.iter_mut().zip(caused).enumerate() {
            let delay = &mut waits.delays[rank];
            if !caused.is_empty() {
                delay.total += share(causes);
                track.in_period += share(causes);
            }
            if stalling.contains(&rank) {
                track.stall += interval;
                delay.stalled += share(causes);
                delay.longest = delay.longest.max(track.stall);
            } else {
                track.stall = Duration::ZERO;
            }
            track.caused = caused;
        }
    }

    /// Of the ranks that see each other wait, only the first warns.
    fn stall_warning(
        &mut self,
        waits: &Waits,
        waiting: &[Waiting],
        timeout: Option<Duration>,
    ) -> Option<String> {
        let [soonest, latest] = FIRST_WARNING;
        let first = timeout.map_or(latest, |timeout| (timeout / 4).clamp(soonest, latest));
        let due = first.max(2 * self.warned_of);
        let late = (self.tracks.iter().zip(&waits.ranks)).filter(|(track, _)| track.stall >= due);
        let late = Vec::from_iter(late.map(|(_, identity)| identity));
        if late.is_empty() {
            return None;
        }
        self.warned_of = due;
        let first_waiting = waiting.iter().min_by_key(|wait| wait.rank);
        let own = first_waiting.filter(|wait| wait.rank == waits.rank)?;
        let predicate = match waits.sees_all_ranks {
            true => format!("has kept its group waiting for {due:.0?}"),
            false => format!("is {due:.0?} late, or is itself waiting for a peer"),
        };
        let limit = timeout.map_or("no timeout".into(), |it| format!("a timeout of {it:?}"));
        Some(format!(
            "{}. The wait goes on, with {limit}, on {}",
            Identity::each_who(late.into_iter(), &predicate),
            own.position()
        ))
    }

    /// All ranks that share a page see the same, so only the first warns.
    fn slow_warning(&mut self, waits: &Waits, interval: Duration) -> Option<String> {
        self.period += interval;
        if self.period < PERIOD || waits.rank != 0 || !waits.sees_all_ranks {
            return None;
        }
        let take = |track: &mut Track| std::mem::take(&mut track.in_period);
        let totals = Vec::from_iter(self.tracks.iter_mut().map(take));
        let period = std::mem::take(&mut self.period);
        let (slow, mut sentences) = (slow_ranks(&totals, period), Vec::new());
        for (rank, track) in self.tracks.iter_mut().enumerate() {
            track.slow_periods = u32::from(slow.contains(&rank)) * (track.slow_periods + 1);
            if track.slow_periods == SLOW_PERIODS && !track.is_known_slow {
                track.is_known_slow = true;
                let percent = 100.0 * totals[rank].div_duration_f64(period);
                sentences.push(format!(
                    "{}: its group has waited for it {percent:.0}% of the last minute",
                    waits.ranks[rank].who(&format!("has been slow for {SLOW_PERIODS} minutes"))
                ));
            }
        }
        (!sentences.is_empty()).then(|| sentences.join(". "))
    }
}

#[cfg(test)]
mod tests;
