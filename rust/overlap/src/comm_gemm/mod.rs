//! GEMMs on matrices that are spread over the ranks of an NCCL communicator: TE's `comm_gemm.h`.
//!
//! Unlike an overlap object, a [`Context`] has no fixed shape and shows no buffer. Inputs and results
//! are the caller's own tensors.

mod bootstrap;
mod call;
mod cublasmp;
mod engine;
mod grow_only;
#[doc(hidden)]
pub mod plain;

use std::sync::{Arc, Mutex, PoisonError};

use te_overlap_device::ensure;
use te_overlap_userbuffers::{Communicator, Nccl, agree};

use crate::{Backend, Bootstrap, Device, Gemm, Result, Settings, Stream};
use bootstrap::OverNccl;
use call::Place;
pub use call::{Call, Pattern};
use cublasmp::CublasMp;
#[doc(hidden)]
pub use cublasmp::cublasmp_version;
use engine::Engine;

enum Worker {
    Engine(Engine),
    CublasMp(CublasMp),
}

/// One rank's part in a series of distributed GEMMs.
///
/// All ranks must make the same calls in the same order, each ordered after the one before. A call
/// that needs more room than any before it blocks until all ranks have made it, and cannot be
/// captured. Graphs that were captured earlier stay valid. A call that is refused on some ranks alone
/// fails the group, at their next call if not before.
pub struct Context {
    place: Place,
    device: Arc<dyn Device>,
    state: Mutex<(Worker, OverNccl)>,
}

impl Context {
    /// Makes it together with all other ranks. If one fails, or has no `settings`, all fail.
    ///
    /// # Safety
    /// `communicator` must be an `ncclComm_t` on `device`, and last until the last call has run.
    pub unsafe fn new(
        device: Arc<dyn Device>,
        settings: Result<Settings>,
        communicator: usize,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        ensure!(communicator != 0, "the NCCL communicator is null");
        // SAFETY: the caller vouches for it.
        let borrowed = unsafe { Communicator::borrow(Nccl::load()?, communicator) };
        let mut bootstrap = OverNccl::new(device.clone(), borrowed)?;
        let place = Place {
            rank: bootstrap.rank(),
            ranks: bootstrap.ranks(),
        };
        let prepared = settings.and_then(|settings| {
            ensure!(
                place == Place { rank, ranks },
                "this is rank {} of {} in the communicator, not rank {rank} of {ranks}",
                place.rank,
                place.ranks
            );
            let wanted = settings.backend == Backend::CublasMp;
            Ok((
                wanted.then(|| cublasmp::load(&*device)).transpose()?,
                settings,
            ))
        });
        let backend = prepared.as_ref().map_or(Backend::Auto, |it| it.1.backend);
        let terms = [("the back end", format!("{backend:?}").to_lowercase())];
        let worker = match agree(&mut bootstrap, prepared, &terms)? {
            (Some(library), _) => {
                // SAFETY: the caller vouches for the communicator.
                Worker::CublasMp(unsafe { CublasMp::new(library, &device, communicator, place)? })
            }
            (None, settings) => Worker::Engine(Engine::new(&device, settings, &mut bootstrap)?),
        };
        Ok(Self {
            place,
            device,
            state: Mutex::new((worker, bootstrap)),
        })
    }

    /// The back end in use, which is never `Auto`.
    pub fn backend(&self) -> Backend {
        match &self.state.lock().unwrap_or_else(PoisonError::into_inner).0 {
            Worker::Engine(engine) => engine.backend(),
            Worker::CublasMp(_) => Backend::CublasMp,
        }
    }

    /// This rank's part of a dimension of `size`. Ranks take `size / ranks`, rounded up, in order, so
    /// the last may get less or nothing.
    pub fn share(&self, size: usize) -> usize {
        self.place.share(size)
    }

    /// For a binding that has refused a call before it could reach [`run`](Self::run).
    #[doc(hidden)]
    pub fn count_refusal(&self) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let (Worker::Engine(engine), _) = &mut *state {
            engine.count_refusal();
        }
    }

    /// Queues a call. cuBLASMp has its own GEMM, and does not use `gemm`.
    pub fn run(&self, gemm: &dyn Gemm, call: &Call, stream: Stream) -> Result<()> {
        let captured = self.device.capture_of(stream)?.is_some();
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        match &mut *state {
            (Worker::Engine(engine), bootstrap) => {
                engine.run(bootstrap, gemm, call, captured, stream)
            }
            (Worker::CublasMp(library), _) => library.run(call, captured, stream),
        }
    }
}
