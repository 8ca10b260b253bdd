//! From a program's source to code for a GPU, by way of the cache. It needs no GPU itself.

use std::fmt::Write;
use std::time::Instant;

use super::cache::Cache;
use super::nvrtc::{Input, Nvrtc};
use crate::error::{Error, Result};
use crate::kernel::{Define, Program, Source, Variant};
use crate::kernels::BASE;

pub(super) struct Compiler {
    nvrtc: Nvrtc,
    /// The GPU's compute capability.
    capability: u32,
    cache: Option<Cache>,
}

impl Compiler {
    pub fn new(capability: u32, cache: Option<Cache>) -> Result<Self> {
        Ok(Self {
            nvrtc: Nvrtc::load()?,
            capability,
            cache,
        })
    }

    /// What `cuModuleLoadData` takes: a cubin, or PTX that ends with a 0.
    pub fn image(&self, variant: Variant) -> Result<Vec<u8>> {
        let input = self.input(variant)?;
        let key = cache_key(&self.nvrtc.version, &input);
        if let Some(image) = self.cache.as_ref().and_then(|cache| cache.get(&key)) {
            return Ok(image);
        }
        let start = Instant::now();
        let (image, _) = self.nvrtc.compile(&input)?;
        let (file, target) = (input.source.name, &input.target);
        log::debug!("compiled {file} for {target} in {:.0?}", start.elapsed());
        if let Some(cache) = &self.cache {
            cache.put(&key, &image);
        }
        Ok(image)
    }

    fn input(&self, variant: Variant) -> Result<Input> {
        let (program, known) = (variant.program, self.nvrtc.capabilities()?);
        let define = |(name, value): &Define| format!("--define-macro={name}={value}");
        Ok(Input {
            source: program.source,
            headers: [&[BASE], program.headers, variant.header.as_slice()].concat(),
            target: target(self.capability, &known, program)?,
            options: variant.defines.iter().map(define).collect(),
        })
    }
}

/// Compiles a variant for a GPU of compute capability `capability`, with no GPU and no cache, and
/// returns the compiler's warnings. A register that is spilt to memory is one.
pub fn compiler_messages(variant: Variant, capability: u32) -> Result<String> {
    let compiler = Compiler::new(capability, None)?;
    let mut input = compiler.input(variant)?;
    (input.options).push("--ptxas-options=--warn-on-spills".into());
    compiler.nvrtc.compile(&input).map(|(_, messages)| messages)
}

/// What to compile for, given the capabilities that NVRTC knows. A GPU that is newer than NVRTC gets
/// PTX, which its driver compiles.
fn target(gpu: u32, known: &[u32], program: &Program) -> Result<String> {
    match known.iter().filter(|&&older| older <= gpu).max() {
        _ if program.is_arch_specific => Ok(format!("sm_{gpu}a")),
        Some(&nearest) if nearest == gpu => Ok(format!("sm_{gpu}")),
        Some(nearest) => Ok(format!("compute_{nearest}")),
        None => Err(Error::System(format!(
            "NVRTC is too new for a GPU of compute capability {}.{}; install an older \
             nvidia-cuda-nvrtc",
            gpu / 10,
            gpu % 10
        ))),
    }
}

/// Spells out all that the compiled code depends on.
fn cache_key(nvrtc_version: &str, input: &Input) -> String {
    let (source, target, options) = (&input.source, &input.target, &input.options);
    let mut key = format!("NVRTC {nvrtc_version} {target} {options:?}\n");
    for Source { name, text } in [source].into_iter().chain(&input.headers) {
        let _ = write!(key, "{name} {}\n{text}", text.len());
    }
    key
}

#[cfg(test)]
mod tests;
