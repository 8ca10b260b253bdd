//! What follows from a machine's links. The machines are described, and none was run.

use te_overlap_plan::{AllGather, GpuLinks, Hardware, Machine, PciePath, Topology};
use te_overlap_plan::{Operation, Plan, Problem, Timeline};

/// The speed over all distances, and the ring's if it is chosen, to a tenth of a GB/s.
fn speeds(topology: &Topology) -> (f64, Option<f64>) {
    let hardware = Hardware::H100.on(topology, AllGather::Auto);
    let rounded = |gbps: f64| (gbps * 10.0).round() / 10.0;
    (rounded(hardware.link_gbps), hardware.ring_gbps.map(rounded))
}

/// A group on these GPUs of a machine, after `change` to each report.
fn group(machine: Machine, gpus: &[u32], change: impl Fn(&mut GpuLinks)) -> Topology {
    let mut reports: Vec<_> = gpus.iter().map(|&gpu| machine.report(gpu)).collect();
    reports.iter_mut().flatten().for_each(change);
    Topology::of(&reports)
}

const EIGHT: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

#[test]
fn each_machine_gets_its_speed_and_its_all_gather() {
    for (machine, ranks, expected, text) in [
        (Machine::H100Sxm, 8, (370.0, None), "NVSwitch by 18 NVLinks"),
        (Machine::H100Sxm, 16, (45.0, None), "the network"),
        (Machine::H800, 8, (164.4, None), "NVSwitch by 8 NVLinks"),
        // 1, 2, 3, 4, 3, 2 and 1 transfers share the link between the sockets: 16 in place of 7.
        (
            Machine::PcieTwoSockets,
            8,
            (10.5, Some(24.0)),
            "between sockets",
        ),
        (
            Machine::PcieTwoSockets,
            4,
            (24.0, None),
            "x16 through host bridges",
        ),
        (Machine::BridgedPairs, 2, (250.0, None), "12 direct NVLinks"),
        (Machine::BridgedPairs, 4, (24.0, None), "NVLinks, PCIe 4.0"),
        (
            Machine::BridgedPairs,
            8,
            (10.5, Some(24.0)),
            "between sockets",
        ),
        (Machine::Gb200, 4, (750.0, None), "NVSwitch by 18"),
        (Machine::Gb200, 72, (750.0, None), "NVSwitch across hosts"),
        (
            Machine::NoNvml,
            8,
            (370.0, None),
            "NVML does not report rank 0",
        ),
    ] {
        let topology = machine.topology(ranks);
        assert_eq!(speeds(&topology), expected, "{ranks} of {machine:?}");
        assert!(topology.to_string().contains(text), "{topology}");
        assert_eq!(topology.no_peer_access(), None);
    }
}

#[test]
fn an_h100_on_nvswitch_a_shared_gpu_and_unknown_links_change_no_bit() {
    let mut topologies = Vec::from_iter((1..=8).map(|ranks| Machine::H100Sxm.topology(ranks)));
    topologies.push(group(Machine::PcieTwoSockets, &[3; 8], |_| ()));
    topologies.push(group(Machine::PcieTwoSockets, &[0, 4, 0, 4], |_| ()));
    topologies.push(group(Machine::PcieTwoSockets, &EIGHT, |gpu| {
        gpu.pcie = None
    }));
    topologies.push(Topology::of(&[Machine::H800.report(0), None]));
    for topology in topologies {
        let hardware = Hardware::H100.on(&topology, AllGather::Auto);
        assert_eq!(hardware, Hardware::H100, "{topology}");
    }
}

#[test]
fn the_order_of_the_ranks_counts_and_that_of_the_gpus_does_not() {
    let on = |gpus: [u32; 8]| speeds(&group(Machine::PcieTwoSockets, &gpus, |_| ()));
    assert_eq!(on([6, 4, 7, 2, 0, 3, 1, 5]), on(EIGHT));
    // Every neighbour is on the other socket, so the ring would share the most.
    assert_eq!(on([0, 4, 1, 5, 2, 6, 3, 7]), (8.8, None));
}

#[test]
fn gpus_behind_one_pcie_switch_share_its_way_out() {
    let topology = group(Machine::PcieTwoSockets, &[2, 3, 4, 5], |gpu| {
        for other in &mut gpu.others {
            other.path = match other.path {
                PciePath::HostBridge => PciePath::Switches,
                _ => PciePath::HostBridge,
            };
        }
    });
    assert_eq!(speeds(&topology), (18.0, Some(24.0)));
}

#[test]
fn the_slowest_gpu_sets_the_pace() {
    let weak = Machine::H100Sxm.report(5).unwrap().bus;
    let degrade = |gpu: &mut GpuLinks| {
        if gpu.bus == weak {
            gpu.switch_links /= 2;
            gpu.pcie.as_mut().unwrap().width = 8;
        }
    };
    assert_eq!(
        speeds(&group(Machine::H100Sxm, &EIGHT, degrade)),
        (185.0, None)
    );
    let on_pcie = group(Machine::PcieTwoSockets, &[4, 5, 6], degrade);
    assert_eq!(speeds(&on_pcie), (12.0, None));
}

#[test]
fn hosts_of_different_fabrics_meet_on_the_network() {
    let topology = group(Machine::Gb200, &EIGHT, |gpu| gpu.fabric = Some(gpu.host));
    assert_eq!(speeds(&topology), (45.0, None));
}

#[test]
fn only_a_refusal_within_the_group_rules_out_mapping() {
    let refuse_far = |gpu: &mut GpuLinks| {
        for other in &mut gpu.others {
            other.refused = other.path == PciePath::Sockets;
        }
    };
    let refusal = |gpus| group(Machine::PcieTwoSockets, gpus, refuse_far).no_peer_access();
    assert_eq!(refusal(&EIGHT[..4]), None);
    assert!(
        refusal(&EIGHT)
            .unwrap()
            .ends_with("rank 0's GPU to rank 4's")
    );
}

#[test]
fn a_user_overrides_the_choice_and_the_speed() {
    let on = |machine: Machine, choice| Hardware::H100.on(&machine.topology(8), choice);
    assert_eq!(
        on(Machine::PcieTwoSockets, AllGather::Direct).ring_gbps,
        None
    );
    assert_eq!(on(Machine::NoNvml, AllGather::Ring).ring_gbps, Some(370.0));
    let told = on(Machine::PcieTwoSockets, AllGather::Auto).with_link_gbps(7.0);
    assert_eq!((told.link_gbps, told.ring_gbps), (7.0, Some(7.0)));
}

#[test]
fn signals_between_hosts_cost_a_copy_for_each_peer() {
    let on_page = Hardware::H100.on(&Machine::Gb200.topology(8), AllGather::Auto);
    let mut problem = Problem::bf16(Operation::BulkGather, 0, 8, 64, 1, 64);
    problem.local.side_gemm_rows = 0;
    let plan = Plan::best(&problem, &on_page);
    let total_us = |hardware| Timeline::of(&plan, &hardware).total_us;
    let further_us = total_us(on_page.signalling_by_copies()) - total_us(on_page);
    // Seven peers, in two phases that nothing hides.
    let copies_us = 2.0 * 7.0 * on_page.overheads.copy_us;
    assert!(copies_us < further_us && further_us < 2.0 * copies_us);
}
