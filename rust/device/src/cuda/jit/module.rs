//! Loads compiled code and launches it. Call these with the context current.

use std::ptr::null_mut;

use super::Jit;
use crate::cuda::context::Context;
use crate::cuda::driver::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use crate::cuda::driver::{CUevent, CUfunction, CUlaunchConfig, CUstream, driver, output};
use crate::cuda::driver::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue};
use crate::error::Result;
use crate::kernel::{Argument, Grid, Launcher, Program, TensorMap, TiledTensor, Variant};
use crate::memory::Guard;

/// One variant of a program, loaded into a context.
pub(super) struct Module {
    /// In the order of the program's entries.
    pub functions: Vec<CUfunction>,
    _guard: Guard,
}

impl Module {
    /// Looks up every entry, which makes a driver that loads lazily do so now.
    ///
    /// # Safety
    /// `image` must be a whole cubin, or PTX that ends with a 0.
    pub unsafe fn load(context: Context, program: &Program, image: &[u8]) -> Result<Self> {
        // SAFETY: the outputs are handles, and the guard unloads the module after their last use.
        unsafe {
            let module = output(|module| driver!(cuModuleLoadData(module, image.as_ptr().cast())))?;
            let _guard = context.guard(move || driver!(cuModuleUnload(module)));
            let mut functions = Vec::new();
            for entry in program.entries {
                let function =
                    output(|found| driver!(cuModuleGetFunction(found, module, entry.as_ptr())))?;
                if let bytes @ 1.. = program.max_shared_bytes {
                    let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    driver!(cuFuncSetAttribute(function, limit, bytes.cast_signed()))?;
                }
                functions.push(function);
            }
            Ok(Self { functions, _guard })
        }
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

pub(in crate::cuda) struct StreamLauncher<'a> {
    pub jit: &'a Jit,
    pub stream: CUstream,
    pub start_event: Option<CUevent>,
}

impl Launcher for StreamLauncher<'_> {
    fn tensor_map(&self, tensor: &TiledTensor) -> Result<TensorMap> {
        crate::cuda::tensor_map::encode(tensor)
    }

    unsafe fn launch(
        &self,
        variant: Variant,
        entry: usize,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let function = self.jit.function(variant, entry)?;
        let mut attribute = self.start_event.map(marking_start);
        let config = CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: self.stream as _,
            numAttrs: attribute.is_some().into(),
            attrs: attribute.as_mut_slice().as_mut_ptr(),
        };
        let arguments = arguments.as_ptr().cast_mut().cast();
        // SAFETY: an `Argument` is a pointer, and the driver only copies the values, before it returns.
        // The function's module lives as long as `jit`, and the caller vouches for the rest.
        unsafe { driver!(cuLaunchKernelEx(&config, function, arguments, null_mut())) }
    }
}
