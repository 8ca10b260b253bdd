//! Reads a GPU's links from NVML, which a container may lack.
//!
//! NVML numbers the GPUs in an order of its own and ignores `CUDA_VISIBLE_DEVICES`, so they are
//! matched by their bus ids.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_uint};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use te_overlap_device::{Error, GpuIdentity, Library, Result, functions, lock};
use te_overlap_plan::{BusId, GpuLinks, OtherGpu, Pcie, PciePath};

/// The name under which the driver installs it. A toolkit's stub has only `libnvidia-ml.so`.
const FILE: &str = "libnvidia-ml.so.1";
/// Tells hosts apart, and is the same in all of a host's containers.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// A report must fit a round of set-up. No host has more than 16 GPUs that can all be peers.
const MAX_OTHERS: usize = 15;

/// An `nvmlReturn_t`.
type Status = c_int;
const SUCCESS: Status = 0;
const INVALID_ARGUMENT: Status = 2;
const NOT_SUPPORTED: Status = 3;

const NVLINK_MAX_LINKS: c_uint = 36;
const FI_DEV_NVLINK_GET_STATE: c_uint = 165;
const NVLINK_STATE_ACTIVE: c_uint = 1;
/// An idle link saves power, and wakes when it is used.
const NVLINK_STATE_SLEEP: c_uint = 2;
const NVLINK_DEVICE_TYPE_GPU: c_uint = 0;
const NVLINK_DEVICE_TYPE_IBMNPU: c_uint = 1;
const TOPOLOGY_MULTIPLE: c_uint = 20;
const TOPOLOGY_NODE: c_uint = 40;
const P2P_CAPS_READ_AND_WRITE: [c_uint; 2] = [0, 1];
const P2P_CAPS_NVLINK: c_uint = 2;
const P2P_STATUS_OK: c_uint = 0;
/// From `CHIPSET_NOT_SUPPORTED` to `NOT_SUPPORTED`. Below is `OK`, and above `UNKNOWN`.
const P2P_STATUS_REFUSED: std::ops::RangeInclusive<c_uint> = 1..=5;
const GPU_FABRIC_STATE_COMPLETED: u8 = 3;

/// An `nvmlDevice_t`.
type Gpu = usize;

/// An `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    legacy_text: [u8; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    product_ids: [c_uint; 2],
    text: [u8; 32],
}

impl PciInfo {
    fn id(self) -> BusId {
        BusId::new(self.domain, self.bus, self.device)
    }
}

/// An `nvmlFieldValue_t` whose value is an `unsigned int`.
#[repr(C)]
#[derive(Default)]
struct FieldValue {
    field: c_uint,
    scope: c_uint,
    times: [i64; 2],
    value_type: c_uint,
    status: Status,
    value: [c_uint; 2],
}

/// An `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
#[derive(Default)]
struct FabricInfo {
    version: c_uint,
    cluster: [u8; 16],
    status: Status,
    clique: c_uint,
    state: u8,
    health: c_uint,
}

/// Its size, and 2 in the top byte.
const FABRIC_INFO_V2: c_uint = 36 | 2 << 24;
type GetFabricInfo = unsafe extern "C" fn(Gpu, *mut FabricInfo) -> Status;

functions! {
    struct Functions {
        fn nvmlInit_v2() -> Status;
        fn nvmlShutdown() -> Status;
        fn nvmlDeviceGetCount_v2(*mut c_uint) -> Status;
        fn nvmlDeviceGetHandleByIndex_v2(c_uint, *mut Gpu) -> Status;
        fn nvmlDeviceGetHandleByPciBusId_v2(*const c_char, *mut Gpu) -> Status;
        fn nvmlDeviceGetPciInfo_v3(Gpu, *mut PciInfo) -> Status;
        fn nvmlDeviceGetMaxPcieLinkGeneration(Gpu, *mut c_uint) -> Status;
        fn nvmlDeviceGetMaxPcieLinkWidth(Gpu, *mut c_uint) -> Status;
        fn nvmlDeviceGetFieldValues(Gpu, c_int, *mut FieldValue) -> Status;
        fn nvmlDeviceGetNvLinkState(Gpu, c_uint, *mut c_uint) -> Status;
        fn nvmlDeviceGetNvLinkRemoteDeviceType(Gpu, c_uint, *mut c_uint) -> Status;
        fn nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu, c_uint, *mut PciInfo) -> Status;
        fn nvmlDeviceGetTopologyCommonAncestor(Gpu, Gpu, *mut c_uint) -> Status;
        fn nvmlDeviceGetP2PStatus(Gpu, Gpu, c_uint, *mut c_uint) -> Status;
    }
}

/// The links of a GPU. NVML takes tens of milliseconds to start, so it is asked once for each.
pub fn gpu_links(gpu: &GpuIdentity) -> Result<GpuLinks> {
    static KNOWN: Mutex<BTreeMap<String, Result<GpuLinks>>> = Mutex::new(BTreeMap::new());
    let read = || read(&gpu.bus_id, gpu.capability);
    let mut known = lock(&KNOWN);
    known.entry(gpu.bus_id.clone()).or_insert_with(read).clone()
}

fn read(bus_id: &str, capability: u32) -> Result<GpuLinks> {
    let library = Library::load("NVML", FILE).map_err(Error::Unavailable)?;
    // SAFETY: the type repeats NVML's header.
    let fabric_info = unsafe { library.get("nvmlDeviceGetGpuFabricInfoV") }.ok();
    let boot_id = std::fs::read(BOOT_ID).map_err(Error::os(BOOT_ID))?;
    Nvml::start(Functions::bind(&library)?, fabric_info)?.links(hash(boot_id), bus_id, capability)
}

/// The same in every process of one build.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Calls a function whose last argument is its output. The error is the status.
macro_rules! ask {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {{
        let mut output = Default::default();
        // SAFETY: NVML is running, the handles are its own, and the output has the declared type.
        match unsafe { ($nvml.api.$function)($($argument,)* &raw mut output) } {
            SUCCESS => Ok(output),
            status => Err::<_, Status>(status),
        }
    }};
}

fn failed(doing: &str) -> impl Fn(Status) -> Error {
    move |status| Error::Unavailable(format!("NVML failed {doing}, with status {status}"))
}

/// Holds one count of NVML's users.
struct Nvml {
    api: Functions,
    /// `None` with a driver from before NVLink reached across hosts.
    fabric_info: Option<GetFabricInfo>,
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: it matches the call in `start`, and no handle is kept.
        unsafe { (self.api.nvmlShutdown)() };
    }
}

impl Nvml {
    fn start(api: Functions, fabric_info: Option<GetFabricInfo>) -> Result<Self> {
        // SAFETY: it takes no arguments.
        match unsafe { (api.nvmlInit_v2)() } {
            SUCCESS => Ok(Self { api, fabric_info }),
            status => Err(failed("to start")(status)),
        }
    }

    fn links(&self, host: u64, bus_id: &str, capability: u32) -> Result<GpuLinks> {
        let text = CString::new(bus_id).unwrap_or_default();
        let gpu = ask!(self, nvmlDeviceGetHandleByPciBusId_v2(text.as_ptr()))
            .map_err(failed(&format!("to find the GPU at {bus_id}")))?;
        let own = ask!(self, nvmlDeviceGetPciInfo_v3(gpu)).map_err(failed("to read a bus id"))?;
        let bus = PciInfo::id(own);
        let generation = ask!(self, nvmlDeviceGetMaxPcieLinkGeneration(gpu)).ok();
        let width = ask!(self, nvmlDeviceGetMaxPcieLinkWidth(gpu)).ok();
        let mut links = GpuLinks {
            host,
            bus,
            capability,
            switch_links: 0,
            fabric: self.fabric(gpu),
            pcie: (generation.zip(width))
                .map(|(generation, width)| Pcie { generation, width })
                .filter(|pcie| pcie.generation > 0 && pcie.width > 0),
            others: self.others(gpu, bus),
        };
        for link in 0..NVLINK_MAX_LINKS {
            if self.is_up(gpu, link)? {
                self.count_link(gpu, link, &mut links);
            }
        }
        let has_none =
            links.switch_links == 0 && links.others.iter().all(|other| other.nvlinks == 0);
        if has_none && self.has_nvlink_peer(gpu) {
            let cause = "NVML reports a peer on NVLink, and hides the links";
            return Err(Error::Unavailable(cause.into()));
        }
        links.others.truncate(MAX_OTHERS);
        Ok(links)
    }

    /// The host's GPUs, but for those that this process may not open.
    fn gpus(&self) -> impl Iterator<Item = Gpu> {
        let count = ask!(self, nvmlDeviceGetCount_v2()).unwrap_or(0);
        (0..count).filter_map(|index| ask!(self, nvmlDeviceGetHandleByIndex_v2(index)).ok())
    }

    fn others(&self, gpu: Gpu, own: BusId) -> Vec<OtherGpu> {
        let describe = |other| {
            let bus = PciInfo::id(ask!(self, nvmlDeviceGetPciInfo_v3(other)).ok()?);
            let refuses = |access| {
                ask!(self, nvmlDeviceGetP2PStatus(gpu, other, access))
                    .is_ok_and(|status| P2P_STATUS_REFUSED.contains(&status))
            };
            (bus != own).then(|| OtherGpu {
                bus,
                nvlinks: 0,
                path: match ask!(self, nvmlDeviceGetTopologyCommonAncestor(gpu, other)) {
                    Ok(..=TOPOLOGY_MULTIPLE) => PciePath::Switches,
                    Ok(..=TOPOLOGY_NODE) => PciePath::HostBridge,
                    _ => PciePath::Sockets,
                },
                refused: P2P_CAPS_READ_AND_WRITE.into_iter().any(refuses),
            })
        };
        self.gpus().filter_map(describe).collect()
    }

    /// A sandbox may answer for the links as a GPU without any does. This is a second witness.
    fn has_nvlink_peer(&self, gpu: Gpu) -> bool {
        let status = |other| ask!(self, nvmlDeviceGetP2PStatus(gpu, other, P2P_CAPS_NVLINK));
        (self.gpus()).any(|other| other != gpu && status(other) == Ok(P2P_STATUS_OK))
    }

    /// A GPU that will not tell is an error, or it would pass for one that has only PCIe.
    fn is_up(&self, gpu: Gpu, link: c_uint) -> Result<bool> {
        // Hopper and later tell a link's state as a field, and older GPUs by a call of its own.
        let mut field = FieldValue {
            field: FI_DEV_NVLINK_GET_STATE,
            scope: link,
            ..FieldValue::default()
        };
        // SAFETY: NVML is running, the handle is its own, and there is one field.
        let status = unsafe { (self.api.nvmlDeviceGetFieldValues)(gpu, 1, &raw mut field) };
        let state = match (status, field.status) {
            (SUCCESS, SUCCESS) => Ok(field.value[0]),
            _ => ask!(self, nvmlDeviceGetNvLinkState(gpu, link)),
        };
        match state {
            Ok(state) => Ok(matches!(state, NVLINK_STATE_ACTIVE | NVLINK_STATE_SLEEP)),
            Err(NOT_SUPPORTED | INVALID_ARGUMENT) => Ok(false),
            Err(status) => Err(failed("to read an NVLink's state")(status)),
        }
    }

    /// A virtual machine does not see its NVSwitches, so a far end that is no GPU or CPU is one.
    fn count_link(&self, gpu: Gpu, link: c_uint, links: &mut GpuLinks) {
        let kind = ask!(self, nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link));
        let end = ask!(self, nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu, link)).map(PciInfo::id);
        let known = links.others.iter_mut().find(|other| Ok(other.bus) == end);
        match (known, kind, end) {
            (Some(other), ..) => other.nvlinks += 1,
            (None, Ok(NVLINK_DEVICE_TYPE_GPU), Ok(bus)) => links.others.push(OtherGpu {
                bus,
                nvlinks: 1,
                path: PciePath::Sockets,
                refused: false,
            }),
            (None, Ok(NVLINK_DEVICE_TYPE_IBMNPU), _) => {}
            (None, ..) => links.switch_links += 1,
        }
    }

    /// A host whose NVSwitches are its own has a cluster id of zeros.
    fn fabric(&self, gpu: Gpu) -> Option<u64> {
        let mut info = FabricInfo {
            version: FABRIC_INFO_V2,
            ..FabricInfo::default()
        };
        // SAFETY: NVML is running, the handle is its own, and the struct has the version it names.
        let status = unsafe { self.fabric_info?(gpu, &raw mut info) };
        let joined =
            (status, info.state, info.status) == (SUCCESS, GPU_FABRIC_STATE_COMPLETED, SUCCESS);
        (joined && info.cluster != [0; 16]).then(|| hash((info.cluster, info.clique)))
    }
}

#[cfg(test)]
mod tests;
