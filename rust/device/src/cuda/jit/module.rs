//! Loads compiled code and launches it. Call these with the context current.

use std::ffi::CStr;
use std::ptr::null_mut;

use crate::cuda::context::{Context, Guard};
use crate::cuda::driver::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use crate::cuda::driver::{CUevent, CUfunction, CUlaunchConfig, CUstream, driver, output};
use crate::cuda::driver::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue};
use crate::error::Result;
use crate::kernel::{Argument, Define, Grid, Program, Variant};

/// One variant of a program, loaded into a context.
pub(super) struct Module {
    program: &'static Program,
    defines: Vec<Define>,
    /// In the order of the program's entries.
    functions: Vec<CUfunction>,
    _guard: Guard,
}

impl Module {
    /// Looks up every entry, which makes a driver that loads lazily do so now.
    ///
    /// # Safety
    /// `image` must be a whole cubin, or PTX that ends with a 0.
    pub unsafe fn load(context: Context, variant: Variant, image: &[u8]) -> Result<Self> {
        let program = variant.program;
        // SAFETY: the outputs are handles, and the guard unloads the module after their last use.
        unsafe {
            let module = output(|module| driver!(cuModuleLoadData(module, image.as_ptr().cast())))?;
            let _guard = context.guard(move || driver!(cuModuleUnload(module)));
            let mut functions = Vec::new();
            for entry in program.entries {
                let function =
                    output(|found| driver!(cuModuleGetFunction(found, module, entry.as_ptr())))?;
                if let Some(bytes) = program.max_shared_bytes {
                    let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    driver!(cuFuncSetAttribute(function, limit, bytes.cast_signed()))?;
                }
                functions.push(function);
            }
            Ok(Self {
                program,
                defines: variant.defines.to_vec(),
                functions,
                _guard,
            })
        }
    }

    pub fn is(&self, variant: Variant) -> bool {
        self.program.variant(&self.defines) == variant
    }

    pub fn function(&self, entry: &CStr) -> Option<CUfunction> {
        let index = self
            .program
            .entries
            .iter()
            .position(|&name| name == entry)?;
        Some(self.functions[index])
    }
}

fn cluster_of(blocks: u32) -> CUlaunchAttribute {
    let mut value = CUlaunchAttributeValue { pad: [0; 64] };
    value.clusterDim.x = blocks;
    value.clusterDim.y = 1;
    value.clusterDim.z = 1;
    CUlaunchAttribute {
        id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        pad: [0; 4],
        value,
    }
}

fn marking_start(event: CUevent) -> CUlaunchAttribute {
    let mut value = CUlaunchAttributeValue { pad: [0; 64] };
    value.launchCompletionEvent.event = event as _;
    CUlaunchAttribute {
        id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT,
        pad: [0; 4],
        value,
    }
}

/// # Safety
/// As [`Launcher::launch`](crate::Launcher::launch), and the handles must be valid.
pub(super) unsafe fn launch(
    function: CUfunction,
    grid: Grid,
    arguments: &[Argument],
    stream: CUstream,
    start_event: Option<CUevent>,
) -> Result<()> {
    let cluster = grid.cluster_blocks.map(cluster_of);
    let mut attributes = Vec::from_iter(cluster.into_iter().chain(start_event.map(marking_start)));
    let config = CUlaunchConfig {
        gridDimX: grid.blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: grid.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: grid.shared_bytes,
        hStream: stream as _,
        numAttrs: u32::from(cluster.is_some()) + u32::from(start_event.is_some()),
        attrs: attributes.as_mut_ptr(),
    };
    let arguments = arguments.as_ptr().cast_mut().cast();
    // SAFETY: an `Argument` is a pointer, and the driver only copies the values, before it returns.
    unsafe { driver!(cuLaunchKernelEx(&config, function, arguments, null_mut())) }
}
