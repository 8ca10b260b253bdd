//! What has overlapped, what has not and why, and who has been waited for.
//!
//! A report is made from this process's memory alone. It involves neither a peer nor the GPU. Its
//! types are its JSON.

mod ending;
mod text;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use itertools::iproduct;
use serde::{Deserialize, Serialize};
use te_overlap_device::{Error, Result, lock};
use te_overlap_plan::Operation;
use te_overlap_userbuffers::{Waits, launchers_rank};

use super::ledger::{self, Carrier, Multiplier, ledger};
pub(super) use ending::follow_variable;
pub use ending::{end_job, skip_ending};

/// The state of one process.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    version: String,
    /// The process's rank in the job, as far as that is known. A group may count only its own ranks.
    rank: Option<usize>,
    /// The sums over the layers.
    overlapped: u64,
    not_overlapped: u64,
    checked: u64,
    layers: Vec<Layer>,
    groups: Vec<Group>,
}

#[derive(Default, Serialize, Deserialize)]
struct Layer {
    name: String,
    overlapped: Vec<Path>,
    not_overlapped: Vec<FallBack>,
    checked: u64,
    /// This rank's own, the longest first.
    waits: Vec<Wait>,
}

#[derive(Serialize, Deserialize)]
struct Path {
    operation: String,
    gemm: Option<String>,
    transport: String,
    calls: u64,
}

#[derive(Serialize, Deserialize)]
struct FallBack {
    reason: String,
    calls: u64,
    /// Whether there may be more, which never pass through code that could count them.
    has_uncounted_calls: bool,
}

#[derive(Serialize, Deserialize)]
struct Wait {
    rank: usize,
    place: String,
    seconds: f64,
}

/// See [`Waits`].
#[derive(Serialize, Deserialize)]
struct Group {
    /// This process's.
    rank: usize,
    watched_seconds: f64,
    sees_all_ranks: bool,
    ranks: Vec<Member>,
}

/// See [`te_overlap_userbuffers::Delay`].
#[derive(Serialize, Deserialize)]
struct Member {
    rank: usize,
    place: String,
    waited_for_seconds: f64,
    stalled_seconds: f64,
    longest_stall_seconds: f64,
    is_slow: bool,
}

/// To the millisecond, which is finer than the samples.
fn seconds(time: Duration) -> f64 {
    (1e3 * time.as_secs_f64()).round() / 1e3
}

impl Report {
    /// As things stand.
    pub fn now() -> Self {
        let mut groups: Vec<Waits> = Vec::new();
        for waits in lock(&ledger().groups).iter().map(|waits| lock(waits)) {
            match groups.iter_mut().find(|it| it.is_of_same_ranks(&waits)) {
                Some(known) => known.add(&waits),
                None => groups.push(waits.clone()),
            }
        }
        let layers = Vec::from_iter(lock(&ledger().layers).values().copied());
        let layers = layers.into_iter().map(|layer| Layer::of(layer, &groups));
        Self::of(layers.collect(), groups.iter().map(Group::of).collect())
    }

    fn of(mut layers: Vec<Layer>, groups: Vec<Group>) -> Self {
        layers.retain(|it| it.overlapped.len() + it.not_overlapped.len() + it.waits.len() > 0);
        let fall_backs = layers.iter().flat_map(|layer| &layer.not_overlapped);
        let in_groups = groups.iter().map(|group| group.rank);
        Self {
            rank: in_groups
                .chain(launchers_rank().map(|(_, rank)| rank))
                .max(),
            version: env!("CARGO_PKG_VERSION").into(),
            overlapped: layers.iter().map(Layer::calls).sum(),
            not_overlapped: fall_backs.map(|fall_back| fall_back.calls).sum(),
            checked: layers.iter().map(|layer| layer.checked).sum(),
            layers,
            groups,
        }
    }

    /// With the reports of the process's other copies of the library, given as a JSON array.
    pub fn joined_with(mut self, others: &str) -> Result<Self> {
        let unreadable =
            |why| Error::Invalid(format!("another copy's report is unreadable: {why}"));
        for other in serde_json::from_str::<Vec<Self>>(others).map_err(unreadable)? {
            self.layers.extend(other.layers);
            self.groups.extend(other.groups);
        }
        Ok(Self::of(self.layers, self.groups))
    }

    /// On one line.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only strings, numbers and lists")
    }
}

impl Layer {
    fn of(layer: &ledger::Layer, groups: &[Waits]) -> Self {
        let path = |(operation, gemm, carrier)| {
            let calls = layer.path(operation, gemm, carrier).total();
            (calls > 0).then(|| Path::of(operation, gemm, carrier, calls))
        };
        let fall_back = |its: &&ledger::FallBack| {
            let (calls, has_uncounted_calls) = (its.calls.total(), its.has_uncounted.load(Relaxed));
            (calls > 0 || has_uncounted_calls).then(|| FallBack {
                reason: its.reason.clone(),
                calls,
                has_uncounted_calls,
            })
        };
        let mut not_overlapped =
            Vec::from_iter(lock(&layer.fall_backs).iter().filter_map(fall_back));
        let alone = FallBack {
            reason: "the collective ran by itself, apart from PyTorch's GEMM".into(),
            calls: layer.alone.total(),
            has_uncounted_calls: false,
        };
        not_overlapped.extend((alone.calls > 0).then_some(alone));
        let mut waits = Vec::new();
        for group in groups {
            let own = group.own.range((layer.tag, 0)..(layer.tag, usize::MAX));
            waits.extend(own.map(|(&(_, cause), &time)| Wait {
                rank: group.ranks[cause].rank(),
                place: group.ranks[cause].place(),
                seconds: seconds(time),
            }));
        }
        waits.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
        let paths = iproduct!(Operation::ALL, Multiplier::ALL, Carrier::ALL);
        Self {
            name: layer.name.clone(),
            overlapped: paths.filter_map(path).collect(),
            not_overlapped,
            checked: layer.checked.total(),
            waits,
        }
    }

    fn calls(&self) -> u64 {
        self.overlapped.iter().map(|path| path.calls).sum()
    }
}

impl Path {
    const FUSED: &str = "fused";

    fn of(operation: Operation, gemm: Multiplier, carrier: Carrier, calls: u64) -> Self {
        let name = match operation {
            Operation::GatherGemm => "all-gather + GEMM",
            Operation::GemmScatter => "GEMM + reduce-scatter",
            Operation::GemmAllReduce => "GEMM + all-reduce",
            Operation::BulkGather => "bulk all-gather",
            Operation::BulkScatter => "bulk reduce-scatter",
        };
        let gemm = match gemm {
            Multiplier::Library => "library",
            Multiplier::Fused => Self::FUSED,
        };
        let transport = match carrier {
            Carrier::SharedBuffers => "shared buffers",
            Carrier::Nccl => "NCCL",
            Carrier::CublasMp => "cuBLASMp",
        };
        Self {
            operation: name.into(),
            gemm: (!operation.is_bulk()).then(|| gemm.into()),
            transport: transport.into(),
            calls,
        }
    }
}

impl Group {
    fn of(waits: &Waits) -> Self {
        let slow = waits.slow_ranks();
        let members = waits.ranks.iter().zip(&waits.delays).enumerate();
        let members = members.map(|(place, (identity, delay))| Member {
            rank: identity.rank(),
            place: identity.place(),
            waited_for_seconds: seconds(delay.total),
            stalled_seconds: seconds(delay.stalled),
            longest_stall_seconds: seconds(delay.longest),
            is_slow: slow.contains(&place),
        });
        Self {
            rank: waits.ranks[waits.rank].rank(),
            watched_seconds: seconds(waits.watched),
            sees_all_ranks: waits.sees_all_ranks,
            ranks: members.collect(),
        }
    }

    fn is_led_here(&self) -> bool {
        self.ranks
            .first()
            .is_some_and(|first| first.rank == self.rank)
    }
}
