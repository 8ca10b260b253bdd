//! Compiles kernels at run time with NVRTC, keeps the results on disk, and loads them.

mod cache;
mod compiler;
mod module;
mod nvrtc;

use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use super::context::Context;
use super::driver::{CUevent, CUfunction, CUstream};
use crate::error::Result;
use crate::kernel::{
    Argument, Define, Grid, Launcher, Program, Source, TensorMap, TiledTensor, Variant,
};
use cache::Cache;
use compiler::Compiler;
pub use compiler::compiler_messages;
use module::Module;

/// A variant's code. It stays until the device is closed.
pub(super) struct Compiled {
    program: &'static Program,
    defines: Vec<Define>,
    header: Option<Source>,
    image: Vec<u8>,
    /// Empty until it has been loaded.
    module: OnceLock<Module>,
}

/// The kernels of a context. No lock is held while one is compiled or loaded. Two threads may then
/// both do so, which only wastes time.
pub(super) struct Jit {
    context: Context,
    compiler: Compiler,
    compiled: RwLock<Vec<Arc<Compiled>>>,
}

impl Jit {
    /// For a GPU of compute capability `capability`, such as 90.
    pub fn new(context: Context, capability: u32) -> Result<Self> {
        Ok(Self {
            context,
            compiler: Compiler::new(capability, Cache::from_env())?,
            compiled: RwLock::default(),
        })
    }

    /// Compiles a variant unless that has been done. It does not touch the GPU.
    pub fn compile(&self, variant: Variant) -> Result<Arc<Compiled>> {
        let Variant {
            program,
            defines,
            header,
        } = variant;
        let is_it = |it: &&Arc<Compiled>| {
            (it.program, &*it.defines, it.header) == (program, defines, header)
        };
        let all = self.compiled.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.iter().find(is_it) {
            return Ok(known.clone());
        }
        drop(all);
        let compiled = Arc::new(Compiled {
            program,
            defines: defines.to_vec(),
            header,
            image: self.compiler.image(variant)?,
            module: OnceLock::new(),
        });
        let mut all = self
            .compiled
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        all.push(compiled.clone());
        Ok(compiled)
    }

    /// The function at index `entry` of a variant. The first call loads the variant, which waits for
    /// all queued work.
    pub fn function(&self, variant: Variant, entry: usize) -> Result<CUfunction> {
        let compiled = self.compile(variant)?;
        if let Some(module) = compiled.module.get() {
            return Ok(module.functions[entry]);
        }
        // SAFETY: the image is NVRTC's.
        let load = || unsafe { Module::load(self.context, variant.program, &compiled.image) };
        let module = self.context.run(load)?;
        Ok(compiled.module.get_or_init(|| module).functions[entry])
    }
}

/// Use it with the context current.
pub(super) struct StreamLauncher<'a> {
    pub jit: &'a Jit,
    pub stream: CUstream,
    pub start_event: Option<CUevent>,
}

impl Launcher for StreamLauncher<'_> {
    fn tensor_map(&self, tensor: &TiledTensor) -> Result<TensorMap> {
        super::tensor_map::encode(tensor)
    }

    unsafe fn launch(
        &self,
        variant: Variant,
        entry: usize,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let function = self.jit.function(variant, entry)?;
        // SAFETY: the function's module lives as long as `jit`, and the caller vouches for the rest.
        unsafe { module::launch(function, grid, arguments, self.stream, self.start_event) }
    }
}
