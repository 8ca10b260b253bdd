//! Compiles kernels at run time with NVRTC, keeps the results on disk, and loads them.

mod cache;
mod compiler;
mod module;
mod nvrtc;

use std::sync::{Arc, Mutex, OnceLock};

use super::context::Context;
use super::driver::CUfunction;
use crate::error::Result;
use crate::kernel::{Define, Program, Source, Variant};
use crate::lock;
use cache::Cache;
use compiler::Compiler;
pub use compiler::compiler_messages;
use module::Module;
pub(super) use module::StreamLauncher;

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
    compiled: Mutex<Vec<Arc<Compiled>>>,
}

impl Jit {
    /// For a GPU of compute capability `capability`, such as 90.
    pub fn new(context: Context, capability: u32) -> Result<Self> {
        Ok(Self {
            context,
            compiler: Compiler::new(capability, Cache::from_env())?,
            compiled: Mutex::default(),
        })
    }

    /// Compiles a variant unless that has been done. It does not touch the GPU.
    pub fn compile(&self, variant: Variant) -> Result<Arc<Compiled>> {
        let wanted = (variant.program, variant.defines, variant.header);
        let is_it = |it: &&Arc<Compiled>| (it.program, &*it.defines, it.header) == wanted;
        if let Some(known) = lock(&self.compiled).iter().find(is_it) {
            return Ok(known.clone());
        }
        let compiled = Arc::new(Compiled {
            program: variant.program,
            defines: variant.defines.to_vec(),
            header: variant.header,
            image: self.compiler.image(variant)?,
            module: OnceLock::new(),
        });
        lock(&self.compiled).push(compiled.clone());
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
