//! How a group's GPUs are linked, and what follows from that for its plans.
//!
//! Each rank reports its own [`GpuLinks`], and all derive the same [`Topology`] from all reports.
//! In every plan the ranks work at one distance at a time, so a topology comes down to a speed for
//! each distance: that of the slowest transfer while all ranks make theirs.

mod described;
mod links;
mod route;

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter};

use crate::cost::Hardware;
pub use described::Machine;
pub use links::{BusId, GpuLinks, OtherGpu, Pcie, PciePath};
use route::Route;

/// The ring takes more signals and CPU time, so its link must be this much faster to be chosen.
const RING_MUST_GAIN: f64 = 1.1;

/// How an all-gather moves the slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllGather {
    /// `Ring` where fetching from every peer would share a link, and otherwise `Direct`.
    #[default]
    Auto,
    /// Each rank fetches every slot from its owner.
    Direct,
    /// Each rank passes slots on to one neighbour.
    Ring,
}

/// How a group's GPUs are linked.
#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    /// Each kind of route that joins some two ranks, or why the links have no say in the plans.
    description: Cow<'static, str>,
    /// The speed over all distances in turn, and to the rank behind. `None` where they have no say.
    gbps: Option<[f64; 2]>,
    /// Two ranks of which the first may not reach the second's memory.
    refused: Option<[usize; 2]>,
}

impl Topology {
    /// That of a rank with no peers, which changes no speed.
    pub const ALONE: Self = Self::unknown(Cow::Borrowed("one GPU"));

    /// From each rank's report, in rank order. `None` is a rank without NVML.
    pub fn of(reports: &[Option<GpuLinks>]) -> Self {
        match reports.len() {
            0 | 1 => Self::ALONE,
            _ => Routes::of(reports).map_or_else(Self::unknown, |routes| routes.summarise()),
        }
    }

    const fn unknown(reason: Cow<'static, str>) -> Self {
        Self {
            description: reason,
            gbps: None,
            refused: None,
        }
    }

    /// Why the ranks should not try to map each other's memory, if the driver has said so.
    pub fn no_peer_access(&self) -> Option<String> {
        let [from, to] = self.refused?;
        Some(format!(
            "NVML reports no peer access from rank {from}'s GPU to rank {to}'s"
        ))
    }
}

impl Hardware {
    /// The same GPU on these links. Where they are unknown, the speed stays that of its generation.
    pub fn on(self, topology: &Topology, all_gather: AllGather) -> Self {
        let [link_gbps, ring_gbps] = topology.gbps.unwrap_or([self.link_gbps; 2]);
        let takes_ring = match all_gather {
            AllGather::Auto => ring_gbps > RING_MUST_GAIN * link_gbps,
            AllGather::Direct => false,
            AllGather::Ring => true,
        };
        Self {
            link_gbps,
            ring_gbps: takes_ring.then_some(ring_gbps),
            ..self
        }
    }
}

/// The route from each rank to each other.
struct Routes<'a> {
    gpus: Vec<&'a GpuLinks>,
    /// By the sender, then by the distance less 1.
    ahead: Vec<Vec<Route>>,
}

impl<'a> Routes<'a> {
    /// The error says why they are unknown.
    fn of(reports: &'a [Option<GpuLinks>]) -> Result<Self, Cow<'static, str>> {
        let ranks = reports.len();
        let no_report = |rank| {
            Cow::from(format!(
                "unknown links, as NVML does not report rank {rank}'s"
            ))
        };
        let gpus = (0..ranks).map(|rank| reports[rank].as_ref().ok_or_else(|| no_report(rank)));
        let gpus: Vec<_> = gpus.collect::<Result<_, _>>()?;
        let route = |rank: usize, distance: usize| {
            let (from, to) = (gpus[rank], gpus[(rank + distance) % ranks]);
            match (from.host, from.bus) == (to.host, to.bus) {
                true => Err("ranks share a GPU".into()),
                false => Route::between(from, to).ok_or_else(|| no_report(rank)),
            }
        };
        let from = |rank| (1..ranks).map(|distance| route(rank, distance)).collect();
        let ahead = (0..ranks).map(from).collect::<Result<_, _>>()?;
        Ok(Self { gpus, ahead })
    }

    fn summarise(&self) -> Topology {
        let ranks = self.gpus.len();
        let speeds: Vec<_> = (1..ranks).map(|distance| self.gbps_at(distance)).collect();
        let ring_gbps = speeds[ranks - 2];
        // Times are taken relative to the ring's, so that equal speeds have exactly that mean.
        let relative_time: f64 = speeds.iter().map(|gbps| ring_gbps / gbps).sum();
        let mut routes = Vec::new();
        for route in self.ahead.iter().flatten() {
            if !routes.contains(route) {
                routes.push(*route);
            }
        }
        let mut pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| [from, to]));
        let direct_gbps = ring_gbps * (speeds.len() as f64 / relative_time);
        Topology {
            description: Vec::from_iter(routes.iter().map(Route::to_string))
                .join(", ")
                .into(),
            gbps: Some([direct_gbps, ring_gbps]),
            refused: pairs.find(|&[from, to]| self.seen(from, to).is_some_and(|gpu| gpu.refused)),
        }
    }

    /// The slowest transfer's speed while every rank sends to the rank `distance` ahead.
    fn gbps_at(&self, distance: usize) -> f64 {
        let speed = |rank: usize| {
            let sharers = [PciePath::Switches, PciePath::HostBridge]
                .map(|within| self.leaving_together(rank, distance, within));
            let alone = self.ahead[rank][distance - 1].gbps(self.gpus[rank]);
            alone / sharers[0].max(sharers[1]) as f64
        };
        let speeds = (0..self.gpus.len()).map(speed);
        speeds.fold(f64::INFINITY, f64::min)
    }

    /// How many transfers, with that of `rank`, leave its PCIe switch or its socket. They share the
    /// way out, which is taken to be as fast as one GPU's slot.
    fn leaving_together(&self, rank: usize, distance: usize, within: PciePath) -> usize {
        let leaves = |sender: usize| self.ahead[sender][distance - 1].leaves(within);
        if !leaves(rank) {
            return 1;
        }
        let is_near = |other| self.seen(rank, other).is_some_and(|gpu| gpu.path <= within);
        let others = (0..self.gpus.len()).filter(|&other| is_near(other) && leaves(other));
        1 + others.count()
    }

    /// What rank `from` has reported of the GPU of rank `to`.
    fn seen(&self, from: usize, to: usize) -> Option<&OtherGpu> {
        let (from, to) = (self.gpus[from], self.gpus[to]);
        let is_it = |other: &&OtherGpu| from.host == to.host && other.bus == to.bus;
        from.others.iter().find(is_it)
    }
}

impl Display for Topology {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.description)
    }
}
