//! Queues GEMMs on cuBLASLt, and keeps their descriptors and kernels. Building those anew for each
//! GEMM would take more CPU time than all the rest of an overlapped call.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use te_overlap_device::{Address, DType, Error, Result, Stream, ensure, lock, thread_context};

use super::api::{
    Api, EPILOGUE_BIAS, EPILOGUE_BIAS_GRADIENT, Heuristic, SCALE_OUTER_VECTOR, operation,
};
use crate::cublas::{Object, cuda_type};
use crate::{Accumulation, RawOperands, Scaling, Shape};

/// A caller whose shapes never repeat must not fill memory with descriptors.
const MAX_PRODUCTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// No kernel needs more.
const BEST_ALIGNMENT: usize = 256;

/// All that the choice of a kernel depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    /// Of A, B and D.
    dtypes: [DType; 3],
    bias: Option<DType>,
    has_bias_gradient: bool,
    /// Only FP8 GEMMs have this choice.
    accumulates_fast: bool,
    has_row_scales: bool,
    /// Of A and B.
    k_inner: [bool; 2],
    sizes: [usize; 3],
    alignments: [u32; 4],
    /// Of each of the [`extras`] that is there.
    extra_alignments: [Option<u32>; 5],
    sms: usize,
    workspace_bytes: usize,
}

impl Key {
    fn of(
        operands: &RawOperands,
        accumulation: Accumulation,
        sms: usize,
        workspace_bytes: usize,
    ) -> Self {
        let Shape { m, n, k } = operands.shape();
        Self {
            dtypes: [operands.a.dtype, operands.b.dtype, operands.d.dtype],
            bias: operands.bias.map(|bias| bias.dtype),
            has_bias_gradient: operands.has_bias_gradient(),
            accumulates_fast: operands.a.dtype.is_fp8() && accumulation == Accumulation::Fast,
            has_row_scales: operands.a.scaling == Scaling::PerRow,
            k_inner: operands.readings().map(|reading| reading.k_inner),
            sizes: [m, n, k],
            alignments: addresses(operands).map(alignment),
            // No kernel loads more than 16 bytes of these at once.
            extra_alignments: extras(operands)
                .map(|(_, address)| address.map(|address| alignment(address).min(16))),
            sms,
            workspace_bytes,
        }
    }
}

/// One GEMM as cuBLASLt knows it: its descriptors, and the kernel chosen for them.
struct Product {
    operation: Object,
    /// Of A, B, C and D.
    layouts: [Object; 4],
    algorithm: [u64; 8],
    /// There if `operation` holds addresses, which each GEMM sets anew.
    in_use: Option<Mutex<()>>,
}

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

    /// The library's version, such as 120901 for 12.9.1.
    pub(super) fn version(&self) -> usize {
        // SAFETY: it takes nothing.
        unsafe { (self.api.cublasLtGetVersion)() }
    }

    /// Queues a GEMM, or gives [`Error::Unavailable`] if the library has no kernel for it.
    ///
    /// # Safety
    /// The `operands` must be checked and not empty, and have no GELU, and scales only for tensors or rows.
    /// They and the `workspace` must be device memory that is the GEMM's until it has run.
    pub unsafe fn queue(
        &self,
        operands: &RawOperands,
        accumulation: Accumulation,
        sms: usize,
        workspace: Range<Address>,
        stream: Stream,
    ) -> Result<()> {
        self.check_context()?;
        let workspace = workspace.start.next_multiple_of(BEST_ALIGNMENT)..workspace.end;
        let key = Key::of(operands, accumulation, sms, workspace.len());
        let api = &self.api;
        let new = || self.product(operands, key).map(Arc::new);
        // A launch may wait for a peer that is a thread of this process, so it holds no shared lock.
        let product = lock(&self.products).try_get_or_insert(key, new)?.clone();
        let _exclusive = product.in_use.as_ref().map(lock);
        set_extras(api, &product.operation, operands)?;
        let [a, b, c, d] = addresses(operands);
        let [a_layout, b_layout, c_layout, d_layout] = product.layouts.each_ref().map(|it| it.raw);
        // SAFETY: the product was made for operands with this key, and the caller vouches for the rest.
        let status = unsafe {
            (api.cublasLtMatmul)(
                self.handle.raw,
                product.operation.raw,
                &1.0,
                a,
                a_layout,
                b,
                b_layout,
                &f32::from(operands.accumulate),
                c,
                c_layout,
                d,
                d_layout,
                &product.algorithm,
                workspace.start,
                workspace.len(),
                stream.raw(),
            )
        };
        api.check("to queue a GEMM", status)
    }

    /// [`Error::Unavailable`] if the library has no kernel for it.
    fn product(&self, operands: &RawOperands, key: Key) -> Result<Product> {
        let api = &self.api;
        let ([m, n, k], [a_type, b_type, d_type]) = (key.sizes, key.dtypes);
        let input = |dtype, k_inner, outer| match k_inner {
            true => api.layout(dtype, k, outer),
            false => api.layout(dtype, outer, k),
        };
        // C's type must be given even if there is no C, and then be the bias's.
        let c_type = match d_type.is_fp8() {
            true => key.bias.unwrap_or(DType::Bf16),
            false => d_type,
        };
        let layouts = [
            input(a_type, key.k_inner[0], m)?,
            input(b_type, key.k_inner[1], n)?,
            api.layout(c_type, m, n)?,
            api.layout(d_type, m, n)?,
        ];
        let operation = describe(api, operands, &key)?;
        let wishes = api.preference(key.workspace_bytes, key.alignments)?;

        let [a, b, c, d] = layouts.each_ref().map(|it| it.raw);
        let (mut best, mut found) = (Heuristic::default(), 0);
        let choose = api.cublasLtMatmulAlgoGetHeuristic;
        // SAFETY: the objects are alive, and there is room for the one result that is asked for.
        let status = unsafe {
            choose(
                self.handle.raw,
                operation.raw,
                a,
                b,
                c,
                d,
                wishes.raw,
                1,
                &mut best,
                &mut found,
            )
        };
        if status != 0 || found == 0 {
            return Err(Error::Unavailable(format!(
                "cuBLASLt has no kernel (status {status})"
            )));
        }
        let holds_addresses = key.extra_alignments.iter().any(Option::is_some);
        Ok(Product {
            operation,
            layouts,
            algorithm: best.algorithm,
            in_use: holds_addresses.then(Mutex::default),
        })
    }
}

/// Of A, B, C and D. An FP8 result has no C.
fn addresses(operands: &RawOperands) -> [Address; 4] {
    let ([a, b], d) = (operands.readings(), operands.d.rowwise.data);
    let c = if operands.d.dtype.is_fp8() { 0 } else { d };
    [a.usage.data, b.usage.data, c, d]
}

fn alignment(address: Address) -> u32 {
    1 << (address | BEST_ALIGNMENT).trailing_zeros()
}

/// The attributes that hold an address, each with the one that these operands give it.
fn extras(operands: &RawOperands) -> [(i32, Option<Address>); 5] {
    let ([a, b], d) = (operands.readings(), &operands.d);
    let (fp8_in, fp8_out) = (operands.a.dtype.is_fp8(), d.dtype.is_fp8());
    let bias = operands.bias.map_or(0, |bias| bias.rowwise.data);
    [
        (operation::A_SCALE_POINTER, a.usage.scale_inv, fp8_in),
        (operation::B_SCALE_POINTER, b.usage.scale_inv, fp8_in),
        (operation::D_SCALE_POINTER, d.scale, fp8_out),
        (operation::AMAX_D_POINTER, d.amax, fp8_out),
        (operation::BIAS_POINTER, bias, true),
    ]
    .map(|(attribute, address, applies)| (attribute, (applies && address != 0).then_some(address)))
}

fn set_extras(api: &Api, operation: &Object, operands: &RawOperands) -> Result<()> {
    for (attribute, address) in extras(operands) {
        if let Some(address) = address {
            api.describe(operation, attribute, address)?;
        }
    }
    Ok(())
}

fn describe(api: &Api, operands: &RawOperands, key: &Key) -> Result<Object> {
    let object = api.operation()?;
    // cuBLAS is column-major, so it computes D's transpose: op(A) is [m, k] and op(B) is [k, n].
    api.describe(&object, operation::TRANSA, i32::from(key.k_inner[0]))?;
    api.describe(&object, operation::TRANSB, i32::from(!key.k_inner[1]))?;
    let sms = i32::try_from(key.sms).unwrap_or(0);
    api.describe(&object, operation::SM_COUNT_TARGET, sms)?;
    set_extras(api, &object, operands)?;
    if key.has_row_scales {
        api.describe(&object, operation::A_SCALE_MODE, SCALE_OUTER_VECTOR)?;
        api.describe(&object, operation::B_SCALE_MODE, SCALE_OUTER_VECTOR)?;
    }
    if key.accumulates_fast {
        api.describe(&object, operation::FAST_ACCUM, 1_i8)?;
    }
    if let Some(bias) = &operands.bias {
        let epilogue = match key.has_bias_gradient {
            true => EPILOGUE_BIAS_GRADIENT,
            false => EPILOGUE_BIAS,
        };
        api.describe(&object, operation::EPILOGUE, epilogue)?;
        if operands.a.dtype.is_fp8() {
            api.describe(&object, operation::BIAS_DATA_TYPE, cuda_type(bias.dtype))?;
        }
    }
    Ok(object)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RawTensor;

    #[test]
    fn only_gemms_with_one_layout_and_alignment_share_a_kernel() {
        let at = |address| RawTensor::new(address, 16, 16, DType::Bf16);
        let key = |change: &dyn Fn(&mut RawOperands)| {
            let mut operands = RawOperands::new(at(256), at(256), at(256));
            change(&mut operands);
            Key::of(&operands, Accumulation::Split, 0, 1024)
        };
        let usual = key(&|_| ());
        assert!(usual == key(&|gemm| gemm.b = at(4096)));
        assert!(usual != key(&|gemm| gemm.b = at(16)));
        assert!(usual != key(&|gemm| gemm.transa = false));
        assert!(usual != key(&|gemm| gemm.bias = Some(at(256))));
    }
}
