//! The reader, against a stand-in for NVML that answers for a described machine.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;

use te_overlap_plan::Machine;

use super::*;

const NO_PERMISSION: Status = 4;
const NOT_FOUND: Status = 6;

/// What the stand-in answers for.
#[derive(Default)]
struct Host {
    gpus: Vec<GpuLinks>,
    /// As in a container, only this GPU can be opened.
    only: Option<Gpu>,
    /// As in a virtual machine, an NVSwitch has no type and no bus id.
    hides_switches: bool,
    /// The status of every question about an NVLink's state.
    link_status: Status,
}

thread_local! {
    static HOST: RefCell<Host> = RefCell::default();
    static USERS: Cell<i32> = const { Cell::new(0) };
}

fn pci_info(gpu: Gpu) -> PciInfo {
    PciInfo {
        bus: 0x10 * (c_uint::try_from(gpu).unwrap() + 1),
        ..PciInfo::default()
    }
}

fn bus_text(gpu: Gpu) -> String {
    format!("0000:{:02X}:00.0", pci_info(gpu).bus)
}

impl Host {
    fn of(machine: Machine) -> Self {
        let first_host = (0..8).filter_map(|gpu| machine.report(gpu));
        Self {
            gpus: first_host.filter(|gpu| gpu.host == 0).collect(),
            ..Self::default()
        }
    }

    fn other(&self, from: Gpu, to: Gpu) -> &OtherGpu {
        let mut others = self.gpus[from].others.iter();
        others.find(|other| other.bus == self.gpus[to].bus).unwrap()
    }

    /// The GPU at a link's far end, or `None` for a switch.
    fn far_end(&self, gpu: Gpu, link: c_uint) -> Result<Option<Gpu>, Status> {
        let others = (0..self.gpus.len()).filter(|&other| other != gpu);
        let direct = others.flat_map(|to| (0..self.other(gpu, to).nvlinks).map(move |_| Some(to)));
        let mut ends = direct.chain((0..self.gpus[gpu].switch_links).map(|_| None));
        ends.nth(link as usize).ok_or(NOT_SUPPORTED)
    }

    fn link_state(&self, gpu: Gpu, link: c_uint) -> Result<c_uint, Status> {
        match self.link_status {
            SUCCESS => self.far_end(gpu, link).map(|_| NVLINK_STATE_ACTIVE),
            status => Err(status),
        }
    }

    fn read(self, gpu: Gpu) -> Result<GpuLinks> {
        let capability = self.gpus[0].capability;
        HOST.set(self);
        let links = Nvml::start(STAND_IN, Some(fabric_info))?.links(0, &bus_text(gpu), capability);
        assert_eq!(USERS.get(), 0);
        links
    }
}

fn answer<T>(output: *mut T, value: impl FnOnce(&Host) -> Result<T, Status>) -> Status {
    // SAFETY: the reader passes the address of a `T`.
    let written = HOST
        .with_borrow(value)
        .map(|value| unsafe { output.write(value) });
    written.err().unwrap_or(SUCCESS)
}

/// A C function with these arguments, which writes the value of its body to one more.
macro_rules! answering {
    (|$host:pat_param $(, $argument:ident: $type:ty)*| -> $output:ty $body:block) => {{
        extern "C" fn function($($argument: $type,)* output: *mut $output) -> Status {
            answer(output, |$host| $body)
        }
        function
    }};
}

extern "C" fn count_users<const CHANGE: i32>() -> Status {
    USERS.set(USERS.get() + CHANGE);
    SUCCESS
}

/// GPUs before Hopper lack the field, and the links of later ones are asleep.
extern "C" fn field_values(gpu: Gpu, _count: c_int, field: *mut FieldValue) -> Status {
    // SAFETY: the reader passes one field.
    let field = unsafe { &mut *field };
    let link = field.scope;
    field.status = answer(&raw mut field.value[0], |host| {
        match host.gpus[gpu].capability {
            ..90 => Err(NOT_SUPPORTED),
            _ => host.link_state(gpu, link).map(|_| NVLINK_STATE_SLEEP),
        }
    });
    SUCCESS
}

extern "C" fn fabric_info(gpu: Gpu, info: *mut FabricInfo) -> Status {
    answer(info, |host| {
        Ok(FabricInfo {
            cluster: [host.gpus[gpu].fabric.is_some().into(); 16],
            state: GPU_FABRIC_STATE_COMPLETED,
            ..FabricInfo::default()
        })
    })
}

const STAND_IN: Functions = Functions {
    nvmlInit_v2: count_users::<1>,
    nvmlShutdown: count_users::<-1>,
    nvmlDeviceGetCount_v2: answering!(|host| -> c_uint { Ok(host.gpus.len().try_into().unwrap()) }),
    nvmlDeviceGetHandleByIndex_v2: answering!(|host, index: c_uint| -> Gpu {
        let gpu = index as Gpu;
        let may_open = host.only.is_none_or(|only| only == gpu);
        may_open.then_some(gpu).ok_or(NO_PERMISSION)
    }),
    nvmlDeviceGetHandleByPciBusId_v2: answering!(|host, text: *const c_char| -> Gpu {
        // SAFETY: the reader passes a C string.
        let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
        (0..host.gpus.len())
            .find(|&gpu| bus_text(gpu) == text)
            .ok_or(NOT_FOUND)
    }),
    nvmlDeviceGetPciInfo_v3: answering!(|_, gpu: Gpu| -> PciInfo { Ok(pci_info(gpu)) }),
    nvmlDeviceGetMaxPcieLinkGeneration: answering!(|host, gpu: Gpu| -> c_uint {
        Ok(host.gpus[gpu].pcie.unwrap().generation)
    }),
    nvmlDeviceGetMaxPcieLinkWidth: answering!(|host, gpu: Gpu| -> c_uint {
        Ok(host.gpus[gpu].pcie.unwrap().width)
    }),
    nvmlDeviceGetFieldValues: field_values,
    nvmlDeviceGetNvLinkState: answering!(|host, gpu: Gpu, link: c_uint| -> c_uint {
        host.link_state(gpu, link)
    }),
    nvmlDeviceGetNvLinkRemoteDeviceType: answering!(|host, gpu: Gpu, link: c_uint| -> c_uint {
        Ok(match host.far_end(gpu, link)? {
            Some(_) => NVLINK_DEVICE_TYPE_GPU,
            None if host.hides_switches => 0xff,
            None => 2,
        })
    }),
    nvmlDeviceGetNvLinkRemotePciInfo_v2: answering!(|host, gpu: Gpu, link: c_uint| -> PciInfo {
        match host.far_end(gpu, link)? {
            Some(other) => Ok(pci_info(other)),
            None if host.hides_switches => Err(NOT_SUPPORTED),
            None => Ok(pci_info(14)),
        }
    }),
    nvmlDeviceGetTopologyCommonAncestor: answering!(|host, from: Gpu, to: Gpu| -> c_uint {
        Ok(match host.other(from, to).path {
            PciePath::Switches => 10,
            PciePath::HostBridge => 40,
            PciePath::Sockets => 50,
        })
    }),
    nvmlDeviceGetP2PStatus: answering!(|host, from: Gpu, to: Gpu, access: c_uint| -> c_uint {
        let other = host.other(from, to);
        let has_access = match access {
            P2P_CAPS_NVLINK => host.gpus[from].switch_links + other.nvlinks > 0,
            _ => !other.refused,
        };
        Ok(if has_access { P2P_STATUS_OK } else { 5 })
    }),
};

#[test]
fn the_structs_have_the_sizes_in_nvmls_header() {
    assert_eq!(size_of::<PciInfo>(), 68);
    assert_eq!(size_of::<FieldValue>(), 40);
    assert_eq!(
        size_of::<FabricInfo>(),
        (FABRIC_INFO_V2 & 0xff_ffff) as usize
    );
}

#[test]
fn each_described_machine_is_read_back() {
    use Machine::*;
    for machine in [H100Sxm, H800, PcieTwoSockets, BridgedPairs, Gb200] {
        for (gpu, described) in Host::of(machine).gpus.into_iter().enumerate() {
            let read = Host::of(machine).read(gpu).unwrap();
            assert_eq!(read.fabric.is_some(), described.fabric.is_some());
            let fabric = read.fabric;
            assert_eq!(
                read,
                GpuLinks {
                    fabric,
                    ..described
                }
            );
        }
    }
}

#[test]
fn a_virtual_machine_still_finds_its_switches() {
    let mut host = Host::of(Machine::H100Sxm);
    host.hides_switches = true;
    assert_eq!(host.read(3).unwrap().switch_links, 18);
}

#[test]
fn a_container_with_one_gpu_still_finds_its_bridge() {
    let mut host = Host::of(Machine::BridgedPairs);
    host.only = Some(2);
    let links = host.read(2).unwrap();
    let others = links.others.iter().map(|other| (other.bus, other.nvlinks));
    assert_eq!(Vec::from_iter(others), [(pci_info(3).id(), 12)]);
    assert_eq!(links.switch_links, 0);
}

#[test]
fn switches_and_refused_peers_are_reported() {
    let mut host = Host::of(Machine::PcieTwoSockets);
    host.gpus[0].others[0].path = PciePath::Switches;
    host.gpus[0].others[5].refused = true;
    let described = host.gpus[0].clone();
    assert_eq!(host.read(0), Ok(described));
}

#[test]
fn a_gpu_that_is_not_found_or_will_not_tell_is_an_error() {
    let error = Host::of(Machine::Gb200).read(7).unwrap_err().to_string();
    assert!(error.contains("0000:80:00.0"), "{error}");
    let mut host = Host::of(Machine::H100Sxm);
    host.link_status = NO_PERMISSION;
    assert!(host.read(0).unwrap_err().to_string().contains("NVLink"));
}

#[test]
fn hidden_nvlinks_do_not_pass_for_pcie() {
    let mut host = Host::of(Machine::H100Sxm);
    host.link_status = NOT_SUPPORTED;
    assert!(host.read(0).unwrap_err().to_string().contains("hides"));
}
