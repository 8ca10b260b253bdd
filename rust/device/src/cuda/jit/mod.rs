//! Compiles kernels at run time with NVRTC, keeps the results on disk, and loads them.

mod cache;
mod compiler;
mod module;
mod nvrtc;
mod target;

use std::ffi::CStr;
use std::sync::{Mutex, PoisonError, RwLock};

use super::context::Context;
use super::driver::{CUevent, CUstream};
use crate::error::{Error, Result};
use crate::kernel::{Argument, Define, Grid, Launcher, Program, TensorMap, TiledTensor, Variant};
use cache::Cache;
use compiler::Compiler;
use module::Module;

/// A variant that has been compiled, and not yet loaded.
struct Compiled {
    program: &'static Program,
    defines: Vec<Define>,
    image: Vec<u8>,
}

/// The kernels of a context.
pub(super) struct Jit {
    context: Context,
    compiler: Compiler,
    compiled: Mutex<Vec<Compiled>>,
    modules: RwLock<Vec<Module>>,
}

impl Jit {
    /// For a GPU of compute capability `capability`, such as 90.
    pub fn new(context: Context, capability: u32) -> Result<Self> {
        Ok(Self {
            context,
            compiler: Compiler::new(capability, Cache::from_env())?,
            compiled: Mutex::default(),
            modules: RwLock::default(),
        })
    }

    /// Keeps a variant's code for [`load`](Self::load). It does not touch the GPU.
    pub fn compile(&self, variant: Variant) -> Result<()> {
        if self.with_module(variant, |_| ()).is_none() {
            let compiled = Compiled {
                image: self.image(variant)?,
                program: variant.program,
                defines: variant.defines.to_vec(),
            };
            let mut all = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
            all.push(compiled);
        }
        Ok(())
    }

    /// Loads a variant, which waits for all queued work. It stays loaded until `self` is dropped.
    ///
    /// No lock is held meanwhile. Two threads may then both load a variant, which only wastes memory.
    pub fn load(&self, variant: Variant) -> Result<()> {
        let image = self.image(variant)?;
        // SAFETY: the image is NVRTC's for this variant.
        let load = || unsafe { Module::load(self.context, variant, &image) };
        let module = self.context.run(load)?;
        let mut modules = self.modules.write().unwrap_or_else(PoisonError::into_inner);
        modules.push(module);
        Ok(())
    }

    /// Takes the code that [`compile`](Self::compile) has kept, or else makes it.
    fn image(&self, variant: Variant) -> Result<Vec<u8>> {
        let mut all = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = (all.iter()).position(|it| it.program.variant(&it.defines) == variant);
        let kept = kept.map(|index| all.swap_remove(index).image);
        drop(all);
        kept.map_or_else(|| self.compiler.image(variant), Ok)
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
        let find = || (self.jit).with_module(variant, |module| module.function(entry));
        let function = match find() {
            None => self.jit.load(variant).map(|()| find())?,
            found => found,
        };
        let file = variant.program.source.name;
        let absent = || Error::Invalid(format!("{entry:?} is no entry of {file}"));
        let function = function.flatten().ok_or_else(absent)?;
        // SAFETY: the function's module lives as long as `jit`, and the caller vouches for the rest.
        unsafe { module::launch(function, grid, arguments, self.stream, self.start_event) }
    }
}
