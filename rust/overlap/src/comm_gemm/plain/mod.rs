//! The engine for callers that have neither TE nor an NCCL communicator. The C entry is made of it,
//! and it is no part of the Rust API.

mod matmul;

use std::sync::{Arc, Mutex, PoisonError};

use te_overlap_device::ensure;
use te_overlap_userbuffers::{Group, refuse};

use super::call::Place;
use super::engine::Engine;
use crate::process::{self, CurrentDevice};
use crate::{Bootstrap, CpuGemm, CublasLt, Device, DeviceKind, Gemm, Result, Stream};
pub use matmul::{Layout, Matmul, Matrix};

enum OwnGemm {
    Cpu(CpuGemm),
    Cuda(Box<CublasLt>),
}

struct State<B> {
    engine: Engine,
    bootstrap: B,
}

/// As [`super::Context`], with a bootstrap of the caller's and a GEMM of its own. Calls on different
/// streams follow each other.
pub struct Context<B> {
    place: Place,
    device: Arc<dyn Device>,
    /// The engine's, outside the lock that a call holds while it waits for other ranks.
    group: Arc<Group>,
    state: Mutex<State<B>>,
    gemm: OwnGemm,
}

impl<B: Bootstrap> Context<B> {
    /// Makes it together with all other ranks. If one fails, or has no `kind`, all fail.
    pub fn new(kind: Result<DeviceKind>, mut bootstrap: B) -> Result<Self> {
        let prepared = kind.and_then(|kind| {
            let settings = process::settings()?;
            let device = CurrentDevice::of_kind(kind)?.device;
            let gemm = match kind {
                DeviceKind::Host => OwnGemm::Cpu(CpuGemm::new(&device)?),
                _ => OwnGemm::Cuda(Box::new(CublasLt::new(&device)?)),
            };
            Ok((settings, device, gemm))
        });
        let (settings, device, gemm) = prepared.map_err(|error| refuse(&mut bootstrap, error))?;
        let engine = Engine::new(&device, settings, &mut bootstrap)?;
        Ok(Self {
            place: Place {
                rank: bootstrap.rank(),
                ranks: bootstrap.ranks(),
            },
            device,
            group: engine.group().clone(),
            state: Mutex::new(State { engine, bootstrap }),
            gemm,
        })
    }

    /// An error once the group has failed.
    pub fn check(&self) -> Result<()> {
        self.group.check()
    }

    /// Queues a product. An error in its place counts as a refused call, so that this rank's next
    /// cannot pass for the one that its peers are in.
    pub fn run(&self, matmul: Result<Matmul>, stream: Stream) -> Result<()> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let State { engine, bootstrap } = &mut *state;
        let mut reached_engine = false;
        let outcome = matmul.and_then(|matmul| {
            let call = matmul.to_call(self.place)?;
            let mut queue = |gemm: &dyn Gemm| {
                let captured = self.device.capture_of(stream)?.is_some();
                reached_engine = true;
                engine.run(bootstrap, gemm, &call, captured, stream)
            };
            match &self.gemm {
                OwnGemm::Cuda(gemm) => gemm.in_one_turn(stream, queue),
                OwnGemm::Cpu(gemm) => {
                    ensure!(stream.raw() == 0, "on the host the stream must be null");
                    queue(gemm)
                }
            }
        });
        if !reached_engine {
            engine.count_refusal();
        }
        outcome
    }
}
