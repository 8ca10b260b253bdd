//! A short cut past TE's GEMM, which builds its descriptors and asks for a kernel on every call.
//! That takes more CPU time than all the rest of an overlapped call.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use lru::LruCache;
use te_overlap_device::{Address, thread_context};

use super::api::{Api, Object};
use super::product::{BEST_ALIGNMENT, Key, MAX_PRODUCTS, Product};
use crate::{DType, Operands, Result, Scaling, Shape, Stream};

/// `None` unless the GEMM is in bf16 or fp16 throughout and has no epilogue. TE adds nothing to such
/// a GEMM.
fn key_if_plain(operands: &Operands, sms: usize, workspace_bytes: usize) -> Option<Key> {
    let (Shape { m, n, k }, dtype) = (operands.shape().ok()?, operands.d.dtype);
    let plain = matches!(dtype, DType::Bf16 | DType::F16)
        && [operands.a, operands.b, operands.d]
            .iter()
            .all(|it| it.dtype == dtype && it.scaling == Scaling::PerTensor)
        && operands.bias.is_none()
        && operands.gelu.is_none()
        && m.min(n).min(k) > 0;
    plain.then(|| Key::of(operands, sms, workspace_bytes).ok())?
}

/// Runs plain GEMMs on the cuBLASLt that the process already has, and remembers their kernels.
pub struct PlainGemms {
    api: Api,
    handle: Object,
    context: usize,
    products: Mutex<LruCache<Key, Arc<Product>>>,
}

impl PlainGemms {
    /// For the thread's current CUDA context.
    pub fn new() -> Result<Self> {
        let api = Api::find(&[])?;
        Ok(Self {
            handle: api.handle()?,
            context: thread_context(),
            products: Mutex::new(LruCache::new(MAX_PRODUCTS)),
            api,
        })
    }

    /// Queues the GEMM if it is plain and the library takes it. Otherwise it is left to the caller.
    ///
    /// # Safety
    /// The `operands` must be checked, and the `workspace` be device memory that is free until the
    /// work has run.
    pub unsafe fn try_run(
        &self,
        operands: &Operands,
        sms: usize,
        workspace: Range<Address>,
        stream: Stream,
    ) -> Option<()> {
        let workspace = workspace.start.next_multiple_of(BEST_ALIGNMENT)..workspace.end;
        let usable = workspace.start != 0 && thread_context() == self.context;
        let key = key_if_plain(operands, sms, workspace.len()).filter(|_| usable)?;
        let library = (&self.api, &self.handle);
        let mut products = self.products.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || Product::new(library, operands, sms, workspace.len()).map(Arc::new);
        let product = products.try_get_or_insert(key, new).ok()?.clone();
        drop(products);
        // SAFETY: the key covers all in which the operands may not differ, and the caller vouches
        // for the rest.
        unsafe { product.queue(library, operands, workspace, stream).ok() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RawTensor, Tensor};

    #[test]
    fn only_plain_gemms_are_taken_and_only_alike_ones_share_a_kernel() {
        let device = te_overlap_device::open_host(1).info().id;
        let at = |address, dtype| Tensor::on(device, RawTensor::new(address, 16, 16, dtype));
        let bf16 = at(256, DType::Bf16);
        let key = |change: &dyn Fn(&mut Operands)| {
            let mut operands = Operands::new(bf16, bf16, bf16);
            change(&mut operands);
            key_if_plain(&operands, 0, 1024)
        };
        let usual = key(&|_| ());
        assert!(usual.is_some() && usual == key(&|it| it.b = at(4096, DType::Bf16)));
        assert!(usual != key(&|it| it.b = at(16, DType::Bf16)));
        assert!(usual != key(&|it| it.transa = !it.transa));
        assert!(key(&|it| it.bias = Some(bf16)).is_none());
        assert!(key(&|it| it.gelu = Some(bf16)).is_none());
        assert!(key(&|it| it.d = at(256, DType::F32)).is_none());
        assert!(key(&|it| [it.a, it.b, it.d] = [at(256, DType::F32); 3]).is_none());
    }
}
