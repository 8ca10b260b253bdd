//! NVIDIA's cuBLASMp, loaded at run time. Its matrices are column-major.

mod library;
mod matmul;

use std::sync::Arc;

use te_overlap_device::{Address, Memory, ensure};
use te_overlap_gemm::cublas::Object;
use te_overlap_gemm::{Names, RawOperands, check_bias, check_input, check_plain};

use super::call::{Call, Pattern, Place};
use super::grow_only::GrowOnly;
use crate::{Device, Error, Result, Stream};
pub use library::cublasmp_version;
pub(super) use library::load;
use library::{ALLOCATION_FAILED, Api, NOT_SUPPORTED};
use matmul::Matmul;

/// The two ways to line up the ranks.
struct Grids {
    api: Api,
    /// Each rank has some rows.
    down: Object,
    /// Each rank has some columns.
    across: Object,
}

/// The library overlaps only with a workspace in NCCL's symmetric memory.
enum Workspace {
    Symmetric(Arc<Grids>, Address),
    Plain(Memory),
}

impl Workspace {
    /// All ranks call this together.
    fn new(grids: &Arc<Grids>, device: &dyn Device, bytes: usize) -> Result<Self> {
        let (api, mut address) = (&grids.api, 0);
        // SAFETY: the grid is alive, and the output is an address.
        let status = unsafe { (api.cublasMpMalloc)(grids.down.raw, &mut address, bytes) };
        match api.check("Malloc", status) {
            Ok(()) => {}
            Err(_) if status == ALLOCATION_FAILED => return Err(Error::OutOfMemory(bytes)),
            Err(error) => {
                log::warn!("cuBLASMp has no symmetric memory, and will not overlap ({error})");
                return device.allocate(bytes).map(Self::Plain);
            }
        }
        let workspace = Self::Symmetric(grids.clone(), address);
        // SAFETY: the memory has that size, and is deregistered before it is freed.
        let status = unsafe { (api.cublasMpBufferRegister)(grids.across.raw, address, bytes) };
        api.check("BufferRegister", status).map(|()| workspace)
    }

    fn address(&self) -> Address {
        match self {
            Self::Symmetric(_, address) => *address,
            Self::Plain(memory) => memory.address(),
        }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if let Self::Symmetric(grids, address) = self {
            // SAFETY: it came from these grids, and its owner has let the device finish.
            unsafe {
                (grids.api.cublasMpBufferDeregister)(grids.across.raw, *address);
                (grids.api.cublasMpFree)(grids.down.raw, *address);
            }
        }
    }
}

/// Making and dropping it involve all ranks.
pub(super) struct CublasMp {
    workspace: GrowOnly<Workspace>,
    host_workspace: GrowOnly<Vec<u8>>,
    grids: Arc<Grids>,
    handle: Object,
    device: Arc<dyn Device>,
    place: Place,
}

impl CublasMp {
    /// # Safety
    /// `communicator` must be an `ncclComm_t` in which this is `place`.
    pub unsafe fn new(
        api: Api,
        device: &Arc<dyn Device>,
        communicator: usize,
        place: Place,
    ) -> Result<Self> {
        const COLUMN_MAJOR: i32 = 0;
        const ROW_MAJOR: i32 = 1;
        let ranks = matmul::int(place.ranks);
        // SAFETY: each handle is paired with what destroys it.
        let (handle, down, across) = unsafe {
            let grid = |rows, cols, layout| {
                let create = |it| (api.cublasMpGridCreate)(rows, cols, layout, communicator, it);
                api.create("GridCreate", create, api.cublasMpGridDestroy)
            };
            let create = |it| (api.cublasMpCreate)(it, 0);
            (
                api.create("Create", create, api.cublasMpDestroy)?,
                grid(ranks, 1, COLUMN_MAJOR)?,
                grid(1, ranks, ROW_MAJOR)?,
            )
        };
        Ok(Self {
            workspace: GrowOnly::new(),
            host_workspace: GrowOnly::new(),
            grids: Arc::new(Grids { api, down, across }),
            handle,
            device: device.clone(),
            place,
        })
    }

    pub fn run(&mut self, call: &Call, stream: Stream) -> Result<()> {
        let (device, grids) = (&*self.device, &self.grids);
        let captured = device.capture_of(stream)?.is_some();
        let (api, id) = (&grids.api, device.info().id);
        let local = call.local(self.place)?.raw_on(id, &Names::TE)?;
        check_parts(&local)?;
        if call.is_empty() {
            return Ok(());
        }
        ensure!(
            call.shape.k > 0 || call.pattern != Pattern::AllGather,
            "{call}: the rows to gather are empty"
        );
        ensure!(
            local.a.has_one_scale() && local.b.has_one_scale(),
            "A or B has scales for blocks, which only the userbuffers and nccl back ends take"
        );
        let matmul = Matmul::new(grids, &self.handle, self.place, call, local)?;
        // SAFETY: both are borrowed.
        let status = unsafe { (api.cublasMpSetStream)(self.handle.raw, stream.raw_on(id)?) };
        api.check("SetStream", status)?;

        let (workspace, host_workspace) = (&mut self.workspace, &mut self.host_workspace);
        let mut attempt = |algorithm| {
            let (mut bytes, mut host_bytes) = (0, 0);
            let status = matmul.measure(algorithm, &mut bytes, &mut host_bytes)?;
            if status != 0 {
                return Ok(status);
            }
            let allocate = |it| Workspace::new(grids, device, it);
            let address = workspace.get(bytes, captured, allocate)?.address();
            let on_host = |it| Ok(vec![0; it]);
            let host = host_workspace.get(host_bytes, captured, on_host)?;
            // SAFETY: the workspace has that size, and is kept until the device has finished.
            Ok::<_, Error>(unsafe { matmul.queue(address, bytes, host) })
        };
        // The algorithm is a hint, and the library refuses one that this machine lacks.
        let status = match attempt(call.algorithm)? {
            NOT_SUPPORTED if call.algorithm != 0 => attempt(0)?,
            status => status,
        };
        api.check("Matmul", status)
    }
}

/// The parts have their shapes already. They need not make a GEMM, as D may have other rows than B.
fn check_parts(local: &RawOperands) -> Result<()> {
    check_input("A", &local.a, local.transa, &Names::TE)?;
    check_input("B", &local.b, !local.transb, &Names::TE)?;
    let shape = (local.d.rows, local.d.cols);
    check_plain("D", &local.d, shape)?;
    if let Some(gelu) = &local.gelu {
        check_plain("pre_gelu_out", gelu, shape)?;
    }
    match local.bias.filter(|_| !local.grad) {
        Some(bias) => check_bias(&bias, local.d.cols),
        None => Ok(()),
    }
}

impl Drop for CublasMp {
    fn drop(&mut self) {
        let _ = self.device.finish_all();
    }
}
