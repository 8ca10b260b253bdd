//! Queues GEMMs on cuBLASLt, and keeps their descriptors and kernels. Building those anew for each
//! GEMM would take more CPU time than all the rest of an overlapped call.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use te_overlap_device::{Address, Result, Stream, ensure, lock, thread_context};

use super::api::Api;
use super::product::{BEST_ALIGNMENT, Key, Product};
use crate::RawOperands;
use crate::cublas::Object;

/// A caller whose shapes never repeat must not fill memory with descriptors.
const MAX_PRODUCTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// cuBLASLt in one CUDA context, for a caller that has a workspace of its own.
pub struct CublasLtRunner {
    api: Api,
    handle: Object,
    context: usize,
    products: Mutex<LruCache<Key, Arc<Product>>>,
}

impl CublasLtRunner {
    /// For the thread's current CUDA context. It takes the cuBLASLt that TE is linked against, or else
    /// the process's own, or else loads the first of `files`.
    pub fn new(files: &[&str]) -> Result<Self> {
        let api = Api::find(files)?;
        Ok(Self {
            handle: api.handle()?,
            context: thread_context(),
            products: Mutex::new(LruCache::new(MAX_PRODUCTS)),
            api,
        })
    }

    /// An error unless the thread's current CUDA context is the runner's.
    pub fn check_context(&self) -> Result<()> {
        ensure!(
            thread_context() == self.context,
            "the thread's current CUDA context is not the one that the GEMM was made in"
        );
        Ok(())
    }

    /// Queues a GEMM, or gives [`Error::Unavailable`](te_overlap_device::Error::Unavailable) if the
    /// library has no kernel for it.
    ///
    /// # Safety
    /// The `operands` must be checked and not empty, and have no block scales, GELU or bias gradient.
    /// They and the `workspace` must be device memory that is the GEMM's until it has run.
    pub unsafe fn queue(
        &self,
        operands: &RawOperands,
        sms: usize,
        workspace: Range<Address>,
        stream: Stream,
    ) -> Result<()> {
        self.check_context()?;
        let workspace = workspace.start.next_multiple_of(BEST_ALIGNMENT)..workspace.end;
        let library = (&self.api, &self.handle);
        let key = Key::of(operands, sms, workspace.len());
        let new = || Product::new(library, operands, key).map(Arc::new);
        // A launch may wait for a peer that is a thread of this process, so it holds no shared lock.
        let product = lock(&self.products).try_get_or_insert(key, new)?.clone();
        // SAFETY: it was made for operands with this key, and the caller vouches for the rest.
        unsafe { product.queue(library, operands, workspace, stream) }
    }
}
