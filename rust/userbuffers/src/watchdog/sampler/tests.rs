//! Waits are written on a page by hand, and time passes only as the test says.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use te_overlap_device::{Mapping, open_host};
use te_overlap_plan::{Peers, Phase};

use super::*;
use crate::process::Peer;
use crate::signals::call_id::CallId;
use crate::signals::page::Page;
use crate::signals::stream_ops::Signals;
use crate::signals::wait_word::{SEEN, Wait};

const RANKS: usize = 4;
const SECOND: Duration = Duration::from_secs(1);

/// One rank's view of a group with two windows.
struct Rig {
    monitors: [Arc<Monitor>; 2],
    sampler: Sampler,
}

impl Rig {
    fn new(rank: usize, are_on_page: bool) -> Self {
        let monitors = [0, 1].map(|object| {
            let mapping = Arc::new(Mapping::private(Page::bytes(RANKS)).unwrap());
            let pinned = open_host(1).pin(mapping.clone()).unwrap();
            let signals = Signals {
                are_on_page,
                ..Signals::on_page(Page::new(mapping, &pinned, RANKS), rank)
            };
            let peers = (0..RANKS).map(|rank| Peer::new(Identity::in_job(rank, RANKS)));
            let monitor = Monitor::new(signals, object, peers.collect());
            monitor.calls.store(1000, SeqCst);
            Arc::new(monitor)
        });
        let mut sampler = Sampler::new();
        sampler.meet(&monitors[0]);
        Self { monitors, sampler }
    }

    /// Has `rank` wait for all peers, of which only those in `late` have not signalled.
    fn show(&self, object: usize, number: u64, rank: usize, late: &[usize]) {
        let (page, ring) = (
            &self.monitors[object].signals.page,
            Peers { rank, ranks: RANKS },
        );
        let (call, phase) = (CallId::new(number, []), Phase::Open);
        for distance in ring.distances() {
            let has_signalled = !late.contains(&phase.sender(ring, distance));
            let flag = u32::from(has_signalled) * call.signature;
            page.flag(rank, phase, distance).store(flag, SeqCst);
        }
        let distances = ring.distances();
        let wait = Wait {
            call,
            phase,
            distances,
        };
        page.row(rank).wait_word.store(wait.encode() | SEEN, SeqCst);
    }

    fn sample(&mut self, seconds: Range<u64>) -> Vec<(u64, String)> {
        let mut warnings = Vec::new();
        for second in seconds {
            let new = (self.sampler).sample(&self.monitors, SECOND, Some(600 * SECOND));
            warnings.extend(new.into_iter().map(|warning| (second, warning)));
        }
        warnings
    }

    fn waits(&self) -> Waits {
        lock(&self.sampler.waits).clone()
    }

    fn totals(&self) -> Vec<u64> {
        Vec::from_iter(self.waits().delays.iter().map(|it| it.total.as_secs()))
    }
}

#[test]
fn a_rank_that_is_held_up_on_another_object_passes_the_blame_on() {
    let mut rig = Rig::new(0, true);
    rig.monitors[0].tags.set(CallId::new(1, []), false, 5);
    rig.show(0, 1, 0, &[1]);
    rig.show(1, 1, 1, &[3]);
    rig.sample(0..4);
    assert_eq!(rig.totals(), [0, 0, 0, 4]);
    let waits = rig.waits();
    assert_eq!(waits.own, [((5, 3), 4 * SECOND)].into());
    assert_eq!(waits.delays[3].longest, 3 * SECOND);
    assert_eq!(waits.slow_ranks(), [3]);
}

#[test]
fn ranks_that_are_late_together_share_the_time_and_signals_under_way_are_nobodys() {
    let mut rig = Rig::new(0, true);
    rig.show(0, 1, 0, &[2, 3]);
    rig.sample(0..4);
    assert_eq!(rig.totals(), [0, 0, 2, 2]);
    rig.show(0, 2, 0, &[1]);
    rig.show(0, 2, 1, &[0]);
    rig.show(0, 2, 2, &[]);
    rig.sample(0..4);
    assert_eq!(rig.totals(), [0, 0, 2, 2]);
}

#[test]
fn only_the_first_waiting_rank_warns_of_a_stall_and_ever_more_seldom() {
    let warnings = |rank| {
        let mut rig = Rig::new(rank, true);
        (1..RANKS).for_each(|waiting| rig.show(0, 1, waiting, &[0]));
        rig.sample(0..170)
    };
    let of_first = warnings(1);
    assert_eq!(
        Vec::from_iter(of_first.iter().map(|it| it.0)),
        [30, 60, 120]
    );
    assert!((of_first[0].1).starts_with("rank 0 has kept its group waiting for 30s (host "));
    assert_eq!([warnings(0), warnings(2)], [[], []]);
}

#[test]
fn many_short_waits_are_no_stall_and_get_one_warning_after_minutes() {
    let (mut rig, mut warnings) = (Rig::new(0, true), Vec::new());
    for second in 0..600 {
        rig.show(0, 1 + second, 1, if second % 4 == 0 { &[] } else { &[2] });
        warnings.extend(rig.sample(second..second + 1));
    }
    let [(179, warning)] = &warnings[..] else {
        panic!("{warnings:?}");
    };
    assert!(warning.starts_with("rank 2 has been slow") && warning.contains("75%"));
    assert_eq!(rig.waits().delays[2].stalled, Duration::ZERO);
}

#[test]
fn without_a_shared_page_no_rank_is_called_slow() {
    let mut rig = Rig::new(0, false);
    rig.show(0, 1, 0, &[1]);
    let warnings = rig.sample(0..200);
    assert_eq!(rig.totals(), [0, 200, 0, 0]);
    assert_eq!((rig.waits().slow_ranks(), warnings.len()), (vec![], 3));
    assert!(
        warnings
            .iter()
            .all(|it| it.1.contains("or is itself waiting"))
    );
}
