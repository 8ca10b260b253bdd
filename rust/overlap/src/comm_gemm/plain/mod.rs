//! The engine for callers that have neither TE nor an NCCL communicator. The C entry is made of it,
//! and it is no part of the Rust API.

mod matmul;

use std::time::Duration;

use te_overlap_device::ensure;
use te_overlap_userbuffers::refuse;

use super::engine::Engine;
use crate::process::{self, CurrentDevice};
use crate::{Bootstrap, CpuGemm, CublasLt, DeviceKind, Result, Stream};
pub use matmul::{Layout, Matmul, Matrix};

enum OwnGemm {
    Cpu(CpuGemm),
    Cuda(Box<CublasLt>),
}

/// As [`super::Context`], with a bootstrap of the caller's and a GEMM of its own.
pub struct Context<B> {
    engine: Engine<B>,
    gemm: OwnGemm,
    current: CurrentDevice,
}

impl<B: Bootstrap> Context<B> {
    /// Makes it together with all other ranks. If one fails, or has no `kind`, all fail.
    pub fn new(kind: Result<DeviceKind>, mut bootstrap: B) -> Result<Self> {
        let prepared = kind.and_then(|kind| {
            let (settings, current) = (process::settings()?, CurrentDevice::of_kind(kind)?);
            let gemm = match kind {
                DeviceKind::Host => OwnGemm::Cpu(CpuGemm::new(&current.device)?),
                _ => OwnGemm::Cuda(Box::new(CublasLt::new(&current.device)?)),
            };
            Ok((settings, current, gemm))
        });
        let (settings, current, gemm) = prepared.map_err(|error| refuse(&mut bootstrap, error))?;
        Ok(Self {
            engine: Engine::new(&current.device, settings, bootstrap)?,
            gemm,
            current,
        })
    }

    /// An error once the group has failed. It does not wait for a call that is under way.
    pub fn check(&self) -> Result<()> {
        self.engine.core().group().check()
    }

    /// See [`Group::follow_job_timeout`](crate::Group::follow_job_timeout).
    pub fn follow_job_timeout(&self, timeout: Duration) {
        self.engine.core().group().follow_job_timeout(timeout);
    }

    /// Lets `change` at the bootstrap, once no call is using it.
    pub fn change_bootstrap(&self, change: impl FnOnce(&mut B)) {
        self.engine.change_bootstrap(change);
    }

    /// Counts `calls` that a binding has refused before they came here.
    pub fn count_refused(&self, calls: u64, reason: &str) {
        self.engine.core().window().skip(calls, reason);
    }

    /// Queues the product that `read` gives.
    pub fn run<'a>(&self, read: impl FnOnce() -> Result<Matmul<'a>>, stream: Stream) -> Result<()> {
        self.engine.core().guard(|| {
            let (engine, call) = (&self.engine, read()?.to_call(self.engine.place())?);
            let is_host = matches!(self.gemm, OwnGemm::Cpu(_));
            ensure!(
                !is_host || stream.raw() == 0,
                "on the host the stream must be null"
            );
            let captured = self.current.device.capture_of(stream)?.is_some();
            match &self.gemm {
                OwnGemm::Cuda(gemm) => {
                    engine.run(&gemm.in_callers_order()?, &call, captured, stream)?
                }
                OwnGemm::Cpu(gemm) => engine.run(gemm, &call, captured, stream)?,
            }
            match call.is_empty() {
                true => Ok(()),
                false => self.current.count_call(None, stream),
            }
        })
    }
}
