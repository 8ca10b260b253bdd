//! The GEMM on CUDA for programs that have no Transformer Engine.

mod api;
mod plain;
mod product;

use std::sync::{Arc, Mutex, PoisonError};

use lru::LruCache;
use te_overlap_device::{ensure, thread_context};
use te_overlap_userbuffers::Staging;

use crate::{
    Accumulation, DType, Device, DeviceKind, Error, Gemm, Operands, Result, Scaling, Shape, Stream,
};
use api::{Api, Object};
pub use plain::PlainGemms;
use product::{Key, MAX_PRODUCTS, Product};

/// What NVIDIA recommends from Hopper on.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Multiplies with cuBLASLt, which is loaded at run time. Products are accumulated in fp32, and
/// fp32 inputs are not rounded to TF32.
///
/// It takes bf16, fp16, fp32 and per-tensor FP8, with `bias` and `accumulate`. It refuses `gelu`, a
/// bias gradient, MXFP8, and a `scale_inv` on an FP8 result. Calls allocate no device memory and can
/// be captured. They share one workspace, so those on different streams take turns.
///
/// Dropping it waits for the device.
pub struct CublasLt {
    api: Api,
    handle: Object,
    products: Mutex<LruCache<Key, Product>>,
    workspace: Staging,
    context: usize,
    device: Arc<dyn Device>,
}

impl CublasLt {
    /// A GEMM for the streams of `device`, whose context must be the thread's current one, as it
    /// is after [`open_device`](crate::open_device).
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let is_cuda = device.info().kind == DeviceKind::Cuda;
        ensure!(is_cuda, "the cuBLASLt GEMM needs the cuda device");
        let api = Api::load()?;
        Ok(Self {
            workspace: Staging::new(device.clone(), WORKSPACE_BYTES)?,
            context: thread_context(),
            handle: api.handle()?,
            products: Mutex::new(LruCache::new(MAX_PRODUCTS)),
            api,
            device: device.clone(),
        })
    }

    /// The GEMM for a caller that sees to it that all its uses follow each other, and so needs no
    /// turns. The thread must have a context, which any call on the device gives it.
    pub(crate) fn in_callers_order(&self) -> Result<impl Gemm> {
        ensure!(
            thread_context() == self.context,
            "the thread's current CUDA context is not the one that the GEMM was made in"
        );
        Ok(InTurn(self))
    }

    fn new_product(&self, operands: &Operands, sms: usize) -> Result<Product> {
        let product = Product::new((&self.api, &self.handle), operands, sms, WORKSPACE_BYTES);
        product.map_err(|error| match error {
            Error::Unavailable(cause) => Error::Invalid(format!(
                "{cause} on {} for A {}, B {} and D {}{}",
                self.device.info().name,
                *operands.a,
                *operands.b,
                *operands.d,
                match operands.a.dtype.is_fp8() {
                    true =>
                        ". FP8 needs Ada or later, widths that are multiples of 16, at most one \
                         e5m2 input, and before Blackwell the contracted dimension along memory",
                    false => "",
                }
            )),
            other => other,
        })
    }
}

impl Gemm for CublasLt {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(Accumulation::Split)
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        let capture = self.device.capture_of(stream)?;
        let gemm = self.in_callers_order()?;
        let turn = self.workspace.take_turn(stream, capture)?;
        gemm.run(operands, sms, stream).and(turn.end(stream))
    }
}

/// The GEMM while its workspace is reserved.
struct InTurn<'a>(&'a CublasLt);

impl Gemm for InTurn<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(Accumulation::Split)
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        let Self(gemm) = self;
        let Shape { m, n, k } = operands.check_for(gemm.device.info().id)?;
        check_supported(operands)?;
        if m * n == 0 {
            return Ok(());
        }
        ensure!(k > 0, "the contracted width is 0");

        let mut products = gemm.products.lock().unwrap_or_else(PoisonError::into_inner);
        let key = Key::of(operands, sms, WORKSPACE_BYTES)?;
        let product = products.try_get_or_insert_mut(key, || gemm.new_product(operands, sms))?;
        product.aim_at(&gemm.api, operands)?;
        let workspace = gemm.workspace.address()..gemm.workspace.address() + WORKSPACE_BYTES;
        // SAFETY: it was made for operands with this key and has their scales and bias. The turn
        // keeps other GEMMs out of the workspace.
        unsafe { product.queue((&gemm.api, &gemm.handle), operands, workspace, stream) }
    }
}

impl Drop for CublasLt {
    fn drop(&mut self) {
        let _ = self.device.finish_all();
    }
}

fn check_supported(operands: &Operands) -> Result<()> {
    let Operands { a, b, d, bias, .. } = operands;
    let lacks = |what: &str| format!("the cuBLASLt GEMM has no {what}; Transformer Engine's has");
    let per_tensor = a.scaling == Scaling::PerTensor && b.scaling == Scaling::PerTensor;
    ensure!(per_tensor, "{}", lacks("block scaling"));
    ensure!(operands.gelu.is_none(), "{}", lacks("GELU"));
    let sums_rows = operands.grad && bias.is_some();
    ensure!(!sums_rows, "{}", lacks("bias gradient"));
    if d.dtype.is_fp8() {
        let (a, scale_inv) = (a.dtype, d.rowwise.scale_inv);
        ensure!(a.is_fp8(), "an FP8 D needs FP8 inputs, and A is {a}");
        ensure!(scale_inv == 0, "{}", lacks("way to set D's scale_inv"));
    }
    if let Some(bias) = bias {
        let allowed: &[DType] = match d.dtype {
            _ if !a.dtype.is_fp8() => &[d.dtype],
            DType::F32 | DType::Bf16 => &[DType::Bf16],
            DType::F16 => &[DType::F16],
            _ => &[DType::Bf16, DType::F16],
        };
        ensure!(
            allowed.contains(&bias.dtype),
            "bias is {}, and with this A and D cuBLASLt needs {}",
            bias.dtype,
            allowed[0]
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RawTensor, Tensor};

    #[test]
    fn what_it_lacks_is_refused_by_name() {
        let device = te_overlap_device::open_host(1).info().id;
        let tensor = |dtype| Tensor::on(device, RawTensor::new(256, 16, 16, dtype));
        let (bf16, fp8) = (tensor(DType::Bf16), tensor(DType::E4M3));
        let verdict = |change: &dyn Fn(&mut Operands)| {
            let mut operands = Operands::new(bf16, bf16, bf16);
            change(&mut operands);
            check_supported(&operands).map_or_else(|it| it.to_string(), |()| "taken".into())
        };
        assert_eq!(verdict(&|it| it.bias = Some(bf16)), "taken");
        assert_eq!(verdict(&|it| [it.a, it.b, it.d] = [fp8; 3]), "taken");
        assert!(verdict(&|it| it.gelu = Some(bf16)).contains("no GELU"));
        assert!(verdict(&|it| (it.bias, it.grad) = (Some(bf16), true)).contains("bias gradient"));
        assert!(verdict(&|it| it.d = fp8).contains("needs FP8 inputs"));
        assert!(verdict(&|it| it.bias = Some(tensor(DType::F32))).contains("needs bf16"));
        let mx = Scaling::Mxfp8 { swizzled: true };
        assert!(verdict(&|it| it.b.raw.scaling = mx).contains("block scaling"));
    }
}
