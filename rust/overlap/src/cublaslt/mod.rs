//! The GEMM on CUDA for programs that have no Transformer Engine.

mod api;

use std::sync::Arc;

use te_overlap_userbuffers::{Address, Staging, ensure};

use crate::cublas_types::cuda_type;
use crate::gemm::Reading;
use crate::{DType, Device, DeviceKind, Gemm, Operands, Result, Scaling, Shape, Stream};
use api::{Api, Driver, EPILOGUE_BIAS, Heuristic, Object, operation, preference};

/// What NVIDIA recommends from Hopper on.
const WORKSPACE_BYTES: usize = 32 << 20;
/// No kernel needs more.
const BEST_ALIGNMENT: usize = 256;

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
    workspace: Staging,
    driver: Driver,
    context: usize,
    device: Arc<dyn Device>,
}

impl CublasLt {
    /// A GEMM for the streams of `device`, whose context must be the thread's current one, as it
    /// is after [`open_device`](crate::open_device).
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let is_cuda = device.info().kind == DeviceKind::Cuda;
        ensure!(is_cuda, "the cuBLASLt GEMM needs the cuda device");
        let (api, driver) = (Api::load()?, Driver::load()?);
        Ok(Self {
            workspace: Staging::new(device.clone(), WORKSPACE_BYTES)?,
            context: driver.context(),
            driver,
            handle: api.handle()?,
            api,
            device: device.clone(),
        })
    }

    fn operation(&self, operands: &Operands, [a, b]: [Reading; 2], sms: usize) -> Result<Object> {
        let (api, d) = (&self.api, &operands.d);
        let object = api.operation()?;
        // cuBLAS is column-major, so it computes D's transpose: op(A) is [m, k] and op(B) is [k, n].
        api.describe(&object, operation::TRANSA, i32::from(a.k_inner))?;
        api.describe(&object, operation::TRANSB, i32::from(!b.k_inner))?;
        let sms = i32::try_from(sms).unwrap_or(0);
        api.describe(&object, operation::SM_COUNT_TARGET, sms)?;
        let (fp8_in, fp8_out) = (operands.a.dtype.is_fp8(), d.dtype.is_fp8());
        let scalars = [
            (operation::A_SCALE_POINTER, a.usage.scale_inv, fp8_in),
            (operation::B_SCALE_POINTER, b.usage.scale_inv, fp8_in),
            (operation::D_SCALE_POINTER, d.scale, fp8_out),
            (operation::AMAX_D_POINTER, d.amax, fp8_out),
        ];
        for (attribute, address, applies) in scalars {
            if applies && address != 0 {
                api.describe(&object, attribute, address)?;
            }
        }
        if let Some(bias) = &operands.bias {
            api.describe(&object, operation::EPILOGUE, EPILOGUE_BIAS)?;
            api.describe(&object, operation::BIAS_POINTER, bias.rowwise.data)?;
            if fp8_in {
                api.describe(&object, operation::BIAS_DATA_TYPE, cuda_type(bias.dtype))?;
            }
        }
        Ok(object)
    }

    /// Limits the choice to kernels that fit the workspace and the addresses of A, B, C and D.
    fn preference(&self, addresses: [Address; 4]) -> Result<Object> {
        let object = self.api.preference()?;
        let most = preference::MAX_WORKSPACE_BYTES;
        self.api.prefer(&object, most, WORKSPACE_BYTES)?;
        for (attribute, address) in preference::MIN_ALIGNMENT_BYTES.into_iter().zip(addresses) {
            let alignment = 1_u32 << (address | BEST_ALIGNMENT).trailing_zeros();
            self.api.prefer(&object, attribute, alignment)?;
        }
        Ok(object)
    }
}

impl Gemm for CublasLt {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        let Shape { m, n, k } = operands.check(DeviceKind::Cuda)?;
        check_supported(operands)?;
        if m * n == 0 {
            return Ok(());
        }
        ensure!(k > 0, "the contracted width is 0");
        // This also gives the device's context to a thread that has none.
        let capture = self.device.capture_of(stream)?;
        ensure!(
            self.driver.context() == self.context,
            "the thread's current CUDA context is not the one that the GEMM was made in"
        );

        let (api, d) = (&self.api, &operands.d);
        let a = Reading::of(&operands.a, operands.transa);
        let b = Reading::of(&operands.b, !operands.transb);
        let input = |dtype, reading: Reading, outer| match reading.k_inner {
            true => api.layout(dtype, k, outer),
            false => api.layout(dtype, outer, k),
        };
        // An FP8 result has no C, yet C's type must be given, and be the bias's.
        let (c, c_type) = match d.dtype.is_fp8() {
            true => (0, operands.bias.map_or(DType::Bf16, |it| it.dtype)),
            false => (d.rowwise.data, d.dtype),
        };
        let layouts = [
            input(operands.a.dtype, a, m)?,
            input(operands.b.dtype, b, n)?,
            api.layout(c_type, m, n)?,
            api.layout(d.dtype, m, n)?,
        ];
        let [a_layout, b_layout, c_layout, d_layout] = layouts.each_ref().map(|it| it.raw);
        let operation = self.operation(operands, [a, b], sms)?;
        let preference = self.preference([a.usage.data, b.usage.data, c, d.rowwise.data])?;

        let (mut best, mut found) = (Heuristic::default(), 0);
        // SAFETY: the objects are alive, and there is room for the one result that is asked for.
        let status = unsafe {
            (api.cublasLtMatmulAlgoGetHeuristic)(
                self.handle.raw,
                operation.raw,
                a_layout,
                b_layout,
                c_layout,
                d_layout,
                preference.raw,
                1,
                &mut best,
                &mut found,
            )
        };
        ensure!(
            status == 0 && found > 0,
            "cuBLASLt has no kernel (status {status}) on {} for A {}, B {} and D {}{}",
            self.device.info().name,
            *operands.a,
            *operands.b,
            **d,
            match operands.a.dtype.is_fp8() {
                true =>
                    ". FP8 needs Ada or later, widths that are multiples of 16, at most one e5m2 \
                         input, and before Blackwell the contracted dimension along memory",
                false => "",
            }
        );

        let turn = self.workspace.take_turn(stream, capture)?;
        // SAFETY: the layouts describe checked tensors, which last until their work has run, and the
        // turn keeps other GEMMs out of the workspace.
        let status = unsafe {
            (api.cublasLtMatmul)(
                self.handle.raw,
                operation.raw,
                &1.0,
                a.usage.data,
                a_layout,
                b.usage.data,
                b_layout,
                &f32::from(operands.accumulate),
                c,
                c_layout,
                d.rowwise.data,
                d_layout,
                &best.algorithm,
                self.workspace.address(),
                WORKSPACE_BYTES,
                stream.raw(),
            )
        };
        api.check("to queue a GEMM", status).and(turn.end(stream))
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
        let tensor = |dtype| Tensor::on(DeviceKind::Cuda, RawTensor::new(256, 16, 16, dtype));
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
