//! The GPUs' links, and what groups on them would plan for.

use itertools::Itertools;
use te_overlap::{Result, Settings};
use te_overlap_plan::{GpuLinks, Hardware};

use super::check::{Check, Status};
use crate::plan::topology_of;

/// From each GPU's report. It shows a group of `ranks`, and one of all the GPUs.
pub fn checks(reports: &[Result<GpuLinks>], ranks: usize, settings: &Settings) -> Vec<Check> {
    let check = |name, verdict| {
        let remedy = "Plans will assume the NVLink of the GPU's generation. In a container, add \
                      `utility` to NVIDIA_DRIVER_CAPABILITIES. Or set TE_OVERLAP_LINK_GBPS, and on \
                      PCIe TE_OVERLAP_ALL_GATHER=ring.";
        Check::new(name, verdict, Status::Absent, remedy)
    };
    let gpus: Vec<_> = match reports.iter().cloned().collect() {
        Ok(gpus) => gpus,
        Err::<_, te_overlap::Error>(cause) => return vec![check("links", Err(cause.to_string()))],
    };
    let describe = |(index, gpu)| format!("GPU {index}: {gpu}");
    let each_gpu = gpus.iter().enumerate().map(describe).join("\n");
    let sizes = [ranks, ranks.max(gpus.len())].into_iter().dedup();
    let groups = sizes.map(|size| group(&gpus, size, settings)).join("\n");
    vec![check("links", Ok(each_gpu)), check("topology", Ok(groups))]
}

fn group(gpus: &[GpuLinks], ranks: usize, settings: &Settings) -> String {
    let topology = topology_of(gpus, ranks);
    if ranks > gpus.len() {
        return format!("{ranks} ranks: {topology}");
    }
    // Only the link is shown, so any GPU will do.
    let found = Hardware::H100.on(&topology, settings.all_gather);
    let hardware = (settings.link_gbps).map_or(found, |gbps| found.with_link_gbps(gbps));
    let refusal = topology.no_peer_access().map(|cause| format!(". {cause}"));
    let (speeds, refusal) = (hardware.describe_link(), refusal.unwrap_or_default());
    format!("{ranks} ranks: {topology}. Plans assume {speeds}{refusal}")
}

#[cfg(test)]
mod tests {
    use te_overlap::Error;
    use te_overlap_plan::Machine;

    use super::*;

    #[test]
    fn a_described_pcie_machine_is_shown_with_its_ring() {
        let reports = (0..8).filter_map(|gpu| Machine::PcieTwoSockets.report(gpu));
        let found = checks(&Vec::from_iter(reports.map(Ok)), 2, &Settings::default());
        assert!(found[0].detail.ends_with("GPU 7: no NVLink, PCIe 4.0 x16"));
        assert_eq!(
            found[1].detail,
            "2 ranks: PCIe 4.0 x16 through host bridges. Plans assume a link of 24 GB/s\n\
             8 ranks: PCIe 4.0 x16 through host bridges, PCIe 4.0 x16 between sockets. Plans assume \
             a link of 10.5 GB/s, or 24 round the neighbour ring"
        );
    }

    #[test]
    fn without_nvml_there_is_a_remedy_and_no_problem() {
        let absent = Err(Error::Unavailable("no NVML".into()));
        let [check] = &checks(&[absent], 2, &Settings::default())[..] else {
            panic!("one check was expected");
        };
        assert!(check.status == Status::Absent && check.remedy.is_some());
    }
}
