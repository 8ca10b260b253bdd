//! Compiles kernels at run time with NVRTC, keeps the results on disk, and loads them.

mod cache;
mod compiler;
mod module;
mod nvrtc;
mod target;

use std::ffi::CStr;
use std::sync::{PoisonError, RwLock};

use super::context::Context;
use super::driver::{CUevent, CUstream};
use crate::error::{Error, Result};
use crate::kernel::{Argument, Grid, Launcher, TensorMap, TiledTensor, Variant};
use cache::Cache;
use compiler::Compiler;
use module::Module;

/// The kernels that are loaded into a context.
pub(super) struct Jit {
    context: Context,
    compiler: Compiler,
    modules: RwLock<Vec<Module>>,
}

impl Jit {
    /// For a GPU of compute capability `capability`, such as 90.
    pub fn new(context: Context, capability: u32) -> Result<Self> {
        Ok(Self {
            context,
            compiler: Compiler::new(capability, Cache::from_env())?,
            modules: RwLock::default(),
        })
    }

    /// Makes a variant ready to launch. It stays loaded until `self` is dropped.
    pub fn load(&self, variant: Variant) -> Result<()> {
        if self.with_module(variant, |_| ()).is_some() {
            return Ok(());
        }
        // No lock is held meanwhile, so launches go on. Two threads may then both load a variant,
        // which only wastes memory.
        let image = self.compiler.image(variant)?;
        // SAFETY: the image is NVRTC's for this variant.
        let load = || unsafe { Module::load(self.context, variant, &image) };
        let module = self.context.run(load)?;
        let mut modules = self.modules.write().unwrap_or_else(PoisonError::into_inner);
        modules.push(module);
        Ok(())
    }

    /// Use it with the context current.
    pub fn launcher(&self, stream: CUstream, start_event: Option<CUevent>) -> impl Launcher {
        StreamLauncher {
            jit: self,
            stream,
            start_event,
        }
    }

    fn with_module<T>(&self, variant: Variant, work: impl FnOnce(&Module) -> T) -> Option<T> {
        let modules = self.modules.read().unwrap_or_else(PoisonError::into_inner);
        modules.iter().find(|module| module.is(variant)).map(work)
    }
}

struct StreamLauncher<'a> {
    jit: &'a Jit,
    stream: CUstream,
    start_event: Option<CUevent>,
}

impl Launcher for StreamLauncher<'_> {
    fn tensor_map(&self, tensor: &TiledTensor) -> Result<TensorMap> {
        super::tensor_map::encode(tensor)
    }

    unsafe fn launch(
        &self,
        variant: Variant,
        entry: &CStr,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let found = self
            .jit
            .with_module(variant, |module| module.function(entry));
        let function = found.flatten().ok_or_else(|| {
            let (file, defines) = (variant.program.source.name, variant.defines);
            Error::Invalid(format!(
                "{entry:?} of {file} with {defines:?} has not been loaded"
            ))
        })?;
        // SAFETY: the function's module lives as long as `jit`, and the caller vouches for the rest.
        unsafe { module::launch(function, grid, arguments, self.stream, self.start_event) }
    }
}
