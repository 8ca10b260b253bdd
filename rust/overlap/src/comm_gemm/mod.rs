//! GEMMs on matrices that are spread over the ranks of an NCCL communicator: TE's `comm_gemm.h`.
//!
//! Unlike an overlap object, a [`Context`] has no fixed shape and shows no buffer. Inputs and results
//! are the caller's own tensors.

mod bootstrap;
mod call;
mod cublasmp;
mod grow_only;

use std::sync::{Arc, Mutex};

use te_overlap_device::{ensure, lock};
use te_overlap_userbuffers::{Communicator, Nccl, agree};

use crate::engine::Engine;
use crate::{Backend, Bootstrap, Device, Gemm, Result, Settings, Stream, Transport};
use bootstrap::OverNccl;
use call::Place;
pub use call::{Call, Pattern};
use cublasmp::CublasMp;
pub use cublasmp::cublasmp_version;

enum Worker {
    Engine(Box<Engine>),
    CublasMp(Mutex<CublasMp>),
}

/// One rank's part in a series of distributed GEMMs.
///
/// All ranks must make the same calls in the same order. One with no rows does nothing. A call
/// that needs more room than any before it blocks until all ranks have made it, and cannot be
/// captured. Graphs that were captured earlier stay valid. A call that is refused on some ranks alone
/// fails the group, at their next call if not before.
pub struct Context {
    place: Place,
    worker: Worker,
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
        let (own_rank, own_ranks) = (bootstrap.rank(), bootstrap.ranks());
        let prepared = settings.and_then(|settings| {
            ensure!(
                (own_rank, own_ranks) == (rank, ranks),
                "this is rank {own_rank} of {own_ranks} in the communicator, not rank {rank} of \
                 {ranks}"
            );
            let wanted = settings.backend == Backend::CublasMp;
            let library = wanted.then(|| cublasmp::load(&*device)).transpose()?;
            Ok((library, settings))
        });
        let backend = prepared.as_ref().map_or(Backend::Auto, |it| it.1.backend);
        let terms = [("the back end", format!("{backend:?}").to_lowercase())];
        let agreed = match crate::process::bench_hooks() {
            // A benchmark's peers are modelled, and send no terms.
            Some(_) => prepared,
            None => agree(&mut bootstrap, prepared, &terms),
        };
        let place = Place { rank, ranks };
        let worker = match agreed? {
            (Some(api), _) => {
                // SAFETY: the caller vouches for the communicator.
                let library = unsafe { CublasMp::new(api, &device, communicator, place)? };
                Worker::CublasMp(library.into())
            }
            (None, settings) => {
                Worker::Engine(Engine::growing(&device, settings, Box::new(bootstrap))?.into())
            }
        };
        Ok(Self { place, worker })
    }

    /// The back end in use, which is never `Auto`.
    pub fn backend(&self) -> Backend {
        match &self.worker {
            Worker::Engine(engine) if engine.path().transport == Transport::Messages => {
                Backend::Nccl
            }
            Worker::Engine(_) => Backend::Userbuffers,
            Worker::CublasMp(_) => Backend::CublasMp,
        }
    }

    /// What runs its calls, unless cuBLASMp does.
    #[doc(hidden)]
    pub fn engine(&self) -> Option<&Engine> {
        match &self.worker {
            Worker::Engine(engine) => Some(engine),
            Worker::CublasMp(_) => None,
        }
    }

    /// This rank's part of a dimension of `size`. Ranks take `size / ranks`, rounded up, in order, so
    /// the last may get less or nothing.
    pub fn share(&self, size: usize) -> usize {
        self.place.share(size)
    }

    /// Surrounds work that belongs to a call, such as a binding's own checks. If it fails, the call
    /// counts as refused. cuBLASMp has no way to tell calls apart, so there it counts nothing.
    pub fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.worker {
            Worker::Engine(engine) => engine.guard(call),
            Worker::CublasMp(_) => call(),
        }
    }

    /// Queues a call. cuBLASMp has its own GEMM, and does not use `gemm`.
    pub fn run(&self, gemm: &dyn Gemm, call: &Call, stream: Stream) -> Result<()> {
        self.guard(|| match &self.worker {
            Worker::Engine(engine) => {
                let request = call.request(self.place)?;
                engine.run(&request, Some(gemm), stream).map(drop)
            }
            Worker::CublasMp(library) => lock(library).run(call, stream),
        })
    }
}
