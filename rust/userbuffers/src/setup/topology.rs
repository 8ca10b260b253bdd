//! What the ranks tell each other of their GPUs and links, and what all conclude from it.

use serde::{Deserialize, Serialize};
use te_overlap_device::{DeviceKind, Error, Result};
use te_overlap_plan::{GpuLinks, Hardware, Topology};

use crate::config::MIN_RATE;
use crate::group::Group;
use crate::hardware::gpu_links;

/// One rank's GPU and links. JSON of over 2000 bytes may cost set-up a further all-gather.
#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    hardware: Hardware,
    links: Option<GpuLinks>,
    /// The speed that the user has set, which overrides the topology's.
    link_gbps: Option<f64>,
}

impl Description {
    pub fn of(group: &Group) -> Self {
        let info = group.device().info();
        let gpu = info.gpu.as_ref().filter(|_| info.kind == DeviceKind::Cuda);
        let unknown = |cause: &Error| log::info!("the GPU's links are unknown: {cause}");
        Self {
            hardware: group.config.hardware,
            links: gpu.and_then(|gpu| gpu_links(gpu).inspect_err(unknown).ok()),
            link_gbps: group.config.link_gbps,
        }
    }
}

fn topology(ranks: &[Description]) -> Topology {
    Topology::of(&Vec::from_iter(ranks.iter().map(|rank| rank.links.clone())))
}

/// What all ranks plan for: rank 0's GPU on the group's links. It refuses rates with which the cost
/// model could not plan.
pub(super) fn hardware(
    group: &Group,
    ranks: &[Description],
    copies_signals: bool,
) -> Result<Hardware> {
    let (first, topology) = (&ranks[0], topology(ranks));
    let found = first.hardware.on(&topology, group.config.all_gather);
    let hardware = (first.link_gbps).map_or(found, |gbps| found.with_link_gbps(gbps));
    if group.rank() == 0 {
        log::info!("{topology}; plans assume {}", hardware.describe_link());
    }
    let rates @ [sm, memory, link] = [hardware.sm_gflops, hardware.memory_gbps, hardware.link_gbps];
    match rates.iter().all(|&rate| rate >= MIN_RATE) {
        true if copies_signals => Ok(hardware.signalling_by_copies()),
        true => Ok(hardware),
        false => Err(Error::Setup(format!(
            "the group's rank 0 has {sm:?} GFLOP/s an SM, memory of {memory:?} GB/s and a link of \
             {link:?} GB/s; each must be at least {MIN_RATE}"
        ))),
    }
}

/// Why NCCL suits these links better than shared buffers, if it does.
pub(super) fn reason_for_nccl(ranks: &[Description]) -> Option<String> {
    topology(ranks).no_peer_access()
}

#[cfg(test)]
mod tests {
    use te_overlap_device::open_host;
    use te_overlap_plan::{AllGather, BusId, Machine, OtherGpu, PciePath};

    use super::*;
    use crate::config::{Backend, Config, FirstContact, OnFailure, SharingChoice};

    /// Eight ranks of a described machine, as they are after a round.
    fn described(machine: Machine) -> Vec<Description> {
        let describe = |gpu| Description {
            hardware: Hardware::H100,
            links: machine.report(gpu),
            link_gbps: None,
        };
        let sent = serde_json::to_string(&Vec::from_iter((0..8).map(describe))).unwrap();
        serde_json::from_str(&sent).unwrap()
    }

    fn planned_for(ranks: &[Description], all_gather: AllGather, copies_signals: bool) -> Hardware {
        let config = Config {
            backend: Backend::Auto,
            sharing: SharingChoice::Auto,
            multicast: false,
            on_failure: OnFailure::Nan,
            first_contact: FirstContact::Off,
            timeout: None,
            separate_hosts: false,
            hardware: Hardware::H100,
            link_gbps: None,
            all_gather,
            terms: Vec::new(),
        };
        hardware(
            &Group::new(open_host(1), config, 5, 8, false).unwrap(),
            ranks,
            copies_signals,
        )
        .unwrap()
    }

    #[test]
    fn the_links_choose_the_ring_unless_the_user_says_otherwise() {
        let mut ranks = described(Machine::PcieTwoSockets);
        let ring = |ranks: &[_], choice| planned_for(ranks, choice, false).ring_gbps;
        assert_eq!(ring(&ranks, AllGather::Auto), Some(24.0));
        assert_eq!(ring(&ranks, AllGather::Direct), None);
        (ranks[0].link_gbps, ranks[5].link_gbps) = (Some(19.0), Some(3.0));
        assert_eq!(ring(&ranks, AllGather::Auto), Some(19.0));
    }

    #[test]
    fn an_h100_on_nvswitch_differs_only_by_where_its_flags_are() {
        let with = |copies| planned_for(&described(Machine::H100Sxm), AllGather::Auto, copies);
        assert_eq!(with(false), Hardware::H100);
        assert_eq!(with(true), Hardware::H100.signalling_by_copies());
    }

    #[test]
    fn one_refused_peer_is_a_reason_for_nccl() {
        let mut ranks = described(Machine::PcieTwoSockets);
        assert_eq!(reason_for_nccl(&ranks), None);
        ranks[6].links.as_mut().unwrap().others[1].refused = true;
        assert!(
            reason_for_nccl(&ranks)
                .unwrap()
                .ends_with("rank 6's GPU to rank 1's")
        );
    }

    #[test]
    fn a_host_of_16_gpus_fits_a_record() {
        let mut rank = described(Machine::Gb200).remove(0);
        let other = OtherGpu {
            bus: BusId::new(0xffff, 0xff, 0x1f),
            nvlinks: 18,
            path: PciePath::HostBridge,
            refused: false,
        };
        let links = rank.links.as_mut().unwrap();
        (links.host, links.fabric, links.others) = (u64::MAX, Some(u64::MAX), vec![other; 15]);
        assert!(serde_json::to_string(&rank).unwrap().len() < 2000);
    }
}
