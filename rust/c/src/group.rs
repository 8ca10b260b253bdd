//! `NVTEOverlapGroup`: a growing engine, with a bootstrap of the caller's and a GEMM of its own.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use te_overlap::engine::Engine;
use te_overlap::process::{self, CurrentDevice};
use te_overlap::{CpuGemm, CublasLt, DeviceKind, Error, Gemm, Result, Stream};
use te_overlap_device::ensure;
use te_overlap_userbuffers::refuse;

use crate::bootstrap::{Callback, ReleaseCache};
use crate::linear::Passes;
use crate::matmul::{self, Matrices, Product};

/// What a group runs. A linear layer's pass keeps data in the engine's memory between its collectives,
/// so it shares no engine with products.
#[derive(Clone, Copy)]
pub enum Purpose {
    Products,
    Linears,
}

enum OwnGemm {
    Cpu(CpuGemm),
    Cuda(Box<CublasLt>),
    OfLinears(Box<Passes>),
}

pub struct Context {
    pub engine: Engine,
    /// Shared with the bootstrap, which calls it when memory runs out.
    pub release_cache: Arc<OnceLock<ReleaseCache>>,
    gemm: OwnGemm,
    pub current: CurrentDevice,
}

impl Context {
    /// Makes it together with all other ranks. If one fails, or has no `kind`, all fail.
    pub fn new(
        purpose: Purpose,
        kind: Result<DeviceKind>,
        mut bootstrap: Callback,
    ) -> Result<Self> {
        let prepared = kind.and_then(|kind| {
            let (settings, current) = (process::settings()?, CurrentDevice::of_kind(kind)?);
            let gemm = match (purpose, kind) {
                (Purpose::Linears, _) => {
                    OwnGemm::OfLinears(Box::new(Passes::new(&current, &settings)?))
                }
                (_, DeviceKind::Host) => OwnGemm::Cpu(CpuGemm::new(&current.device)?),
                // SAFETY: only the engine uses it, and a growing engine's calls follow each other.
                _ => OwnGemm::Cuda(Box::new(unsafe {
                    CublasLt::without_turns(&current.device)?
                })),
            };
            Ok((settings, current, gemm))
        });
        let (settings, current, gemm) = prepared.map_err(|error| refuse(&mut bootstrap, error))?;
        let release_cache = bootstrap.release_cache.clone();
        let engine = Engine::growing(&current.device, settings, Box::new(bootstrap))?;
        engine.report_by_layer(&current);
        Ok(Self {
            release_cache,
            engine,
            gemm,
            current,
        })
    }

    /// An error unless it is for linear layers.
    pub fn passes(&self) -> Result<&Passes> {
        match &self.gemm {
            OwnGemm::OfLinears(passes) => Ok(passes),
            _ => Err(Error::Invalid("the group is for products".into())),
        }
    }

    /// Queues a product.
    ///
    /// # Safety
    /// As [`crate::nvte_overlap_all_gather_matmul`].
    pub unsafe fn run(
        &self,
        product: Product,
        matrices: Matrices,
        note: &str,
        stream: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { Stream::from_raw(stream as usize) };
        self.engine.guard(|| {
            // SAFETY: and for the memory.
            let request = unsafe { matmul::request(product, matrices, note)? };
            let on_gpu;
            let gemm: &dyn Gemm = match &self.gemm {
                OwnGemm::Cuda(gemm) => {
                    // Any call on the device gives the thread its context, if it has none.
                    self.current.device.capture_of(stream)?;
                    gemm.check_context()?;
                    if product.has_row_scales {
                        gemm.check_row_scales()?;
                    }
                    on_gpu = gemm.accumulating(product.accumulation);
                    &on_gpu
                }
                OwnGemm::Cpu(gemm) => {
                    ensure!(stream.raw() == 0, "on the host the stream must be null");
                    gemm
                }
                OwnGemm::OfLinears(_) => {
                    return Err(Error::Invalid("the group is for linear layers".into()));
                }
            };
            self.engine.run(&request, Some(gemm), stream).map(drop)
        })
    }
}
