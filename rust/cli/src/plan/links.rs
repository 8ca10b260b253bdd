//! The links that `plan` and `verify` assume.

use anyhow::{Context, Result};
use clap::ValueEnum;
use te_overlap_device::Driver;
use te_overlap_plan::{AllGather, GpuLinks, Hardware, Machine, Topology};
use te_overlap_userbuffers::gpu_links;

#[derive(clap::Args)]
pub struct Links {
    /// The speed of the link to a peer, one way
    #[arg(long, value_name = "GB/S", default_value_t = Hardware::H100.link_gbps, value_parser = speed)]
    link_gbps: f64,

    /// Take the links of this kind of machine
    #[arg(long, conflicts_with = "link_gbps")]
    machine: Option<MachineName>,

    /// How an all-gather moves the slots
    #[arg(long, default_value = "auto")]
    all_gather: AllGatherName,
}

#[derive(Clone, Copy, ValueEnum)]
enum MachineName {
    /// This host's GPUs, as NVML reports them
    This,
    /// Hosts of eight GPUs, each with 18 NVLinks to NVSwitches
    H100Sxm,
    /// The same with 8 NVLinks
    H800,
    /// Hosts with two sockets of four GPUs, on PCIe 4.0 x16
    PcieTwoSockets,
    /// The same, with 12 NVLinks within each pair
    BridgedPairs,
    /// Hosts of four GPUs, joined by NVSwitches
    Gb200,
}

#[derive(Clone, Copy, ValueEnum)]
enum AllGatherName {
    /// The ring where fetching from every peer would share a link
    Auto,
    /// Fetch every slot from its owner
    Direct,
    /// Pass slots from neighbour to neighbour
    Ring,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let speed = text.parse().ok().filter(|it| (0.01..=1e6).contains(it));
    speed.ok_or("it must be from 0.01 to 1000000")
}

impl Links {
    /// An H100 among `ranks` on these links.
    pub fn hardware(&self, ranks: usize) -> Result<Hardware> {
        let topology = match self.machine {
            None => Topology::ALONE,
            Some(MachineName::This) => this_host(ranks).context("--machine this")?,
            Some(MachineName::H100Sxm) => Machine::H100Sxm.topology(ranks),
            Some(MachineName::H800) => Machine::H800.topology(ranks),
            Some(MachineName::PcieTwoSockets) => Machine::PcieTwoSockets.topology(ranks),
            Some(MachineName::BridgedPairs) => Machine::BridgedPairs.topology(ranks),
            Some(MachineName::Gb200) => Machine::Gb200.topology(ranks),
        };
        let all_gather = match self.all_gather {
            AllGatherName::Auto => AllGather::Auto,
            AllGatherName::Direct => AllGather::Direct,
            AllGatherName::Ring => AllGather::Ring,
        };
        let hardware = Hardware::H100.with_link_gbps(self.link_gbps);
        Ok(hardware.on(&topology, all_gather))
    }
}

fn this_host(ranks: usize) -> Result<Topology> {
    let gpus = Driver::load()?.identities()?;
    let gpus: Result<Vec<_>, _> = gpus.iter().map(gpu_links).collect();
    Ok(topology_of(&gpus?, ranks))
}

/// That of `ranks` that take the GPUs in turn, as the command's own ranks do.
pub fn topology_of(gpus: &[GpuLinks], ranks: usize) -> Topology {
    let reports = gpus.iter().cycle().take(ranks).cloned().map(Some);
    Topology::of(&Vec::from_iter(reports))
}
