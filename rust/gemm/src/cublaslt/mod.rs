//! The GEMM on CUDA.

mod api;
mod runner;

use std::sync::Arc;

use te_overlap_device::{DType, Device, DeviceKind, Error, Memory, Result, Stream, Turns, ensure};

use crate::{Accumulation, Gemm, Names, Operands, RawOperands, Scaling, Shape};
pub use runner::CublasLtRunner;

/// The workspace that NVIDIA recommends from Hopper on.
pub const WORKSPACE_BYTES: usize = 32 << 20;

/// Where cuBLASLt is looked for if the process does not show one.
pub const CUBLASLT_FILES: [&str; 3] = [
    "libcublasLt.so.13",
    "libcublasLt.so.12",
    "/usr/local/cuda/lib64/libcublasLt.so",
];

/// Multiplies with cuBLASLt, which is loaded at run time. Products are accumulated in fp32, and
/// fp32 inputs are not rounded to TF32.
///
/// It takes bf16, fp16, fp32 and FP8 with a scale for each tensor or [row](Self::check_row_scales), with
/// `bias` and `accumulate`. It refuses `gelu`, a bias gradient, block scales, and a `scale_inv` on an FP8
/// result. Calls allocate no device memory and can be captured. They share one workspace, so those on
/// different streams take turns.
///
/// Dropping it waits for the device.
pub struct CublasLt {
    runner: CublasLtRunner,
    workspace: Memory,
    /// `None` if the owner orders all uses itself.
    turns: Option<Turns>,
    device: Arc<dyn Device>,
}

impl CublasLt {
    /// A GEMM for the streams of `device`, whose context must be the thread's current one, as it
    /// is after [`open_device`](te_overlap_device::open_device).
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        // SAFETY: it is given turns.
        let mut gemm = unsafe { Self::without_turns(device)? };
        gemm.turns = Some(Turns::new(device.clone())?);
        Ok(gemm)
    }

    /// As [`new`](Self::new), without the events that order its GEMMs.
    ///
    /// # Safety
    /// Each of its GEMMs must follow the one before on the GPU.
    pub unsafe fn without_turns(device: &Arc<dyn Device>) -> Result<Self> {
        let is_cuda = device.info().kind == DeviceKind::Cuda;
        ensure!(is_cuda, "the cuBLASLt GEMM needs the cuda device");
        Ok(Self {
            workspace: device.allocate_unzeroed(WORKSPACE_BYTES)?,
            runner: CublasLtRunner::new(&CUBLASLT_FILES)?,
            turns: None,
            device: device.clone(),
        })
    }

    /// See [`CublasLtRunner::check_context`]. Any call on the device gives a thread that has no
    /// context the right one.
    pub fn check_context(&self) -> Result<()> {
        self.runner.check_context()
    }

    /// [`Error::Unavailable`] unless the GPU and the library take [`Scaling::PerRow`].
    pub fn check_row_scales(&self) -> Result<()> {
        let (info, version) = (self.device.info(), self.runner.version());
        if info.gpu.as_ref().is_some_and(|gpu| gpu.capability == 90) && version >= 120_900 {
            return Ok(());
        }
        let (gpu, major, minor) = (&info.name, version / 10_000, version / 100 % 100);
        Err(Error::Unavailable(format!(
            "a scale for each row needs Hopper and cuBLAS 12.9 or later, and this is {gpu} with \
             cuBLAS {major}.{minor}"
        )))
    }

    /// The same GEMM, with FP8 products added up in the given way.
    pub fn accumulating(&self, accumulation: Accumulation) -> impl Gemm {
        Accumulating(self, accumulation)
    }

    fn explain_missing_kernel(&self, operands: &RawOperands, cause: &str) -> Error {
        let (RawOperands { a, b, d, .. }, gpu) = (operands, &self.device.info().name);
        let hint = match a.dtype.is_fp8() {
            true => {
                ". FP8 needs Ada or later, widths that are multiples of 16, at most one e5m2 input, \
                 and before Blackwell the contracted dimension along memory"
            }
            false => "",
        };
        Error::Invalid(format!(
            "{cause} on {gpu} for the weight {a}, the activation {b} and the result {d}{hint}"
        ))
    }
}

impl Gemm for CublasLt {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(Accumulation::Split)
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        Accumulating(self, Accumulation::Split).run(operands, sms, stream)
    }

    unsafe fn run_checked(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Accumulating(self, Accumulation::Split).run_checked(operands, sms, stream) }
    }
}

struct Accumulating<'a>(&'a CublasLt, Accumulation);

impl Gemm for Accumulating<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(self.1)
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        operands.check(self.0.device.info().id)?;
        // SAFETY: they have just been checked.
        unsafe { self.run_checked(operands, sms, stream) }
    }

    unsafe fn run_checked(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        let Self(gemm, accumulation) = *self;
        let operands = &operands.raw_on(gemm.device.info().id, &Names::TE)?;
        check_supported(operands)?;
        let Shape { m, n, k } = operands.shape();
        if m * n == 0 {
            return Ok(());
        }
        ensure!(k > 0, "the contracted width is 0");
        let turn = match &gemm.turns {
            Some(turns) => Some(turns.take(stream, gemm.device.capture_of(stream)?)?),
            None => None,
        };
        let workspace = gemm.workspace.address()..gemm.workspace.address() + WORKSPACE_BYTES;
        // SAFETY: the operands are checked and supported, and no other GEMM is in the workspace.
        let queued = unsafe {
            gemm.runner
                .queue(operands, accumulation, sms, workspace, stream)
        };
        let ended = turn.map_or(Ok(()), |turn| turn.end(stream));
        match queued {
            Err(Error::Unavailable(cause)) => Err(gemm.explain_missing_kernel(operands, &cause)),
            _ => queued.and(ended),
        }
    }
}

impl Drop for CublasLt {
    fn drop(&mut self) {
        let _ = self.device.finish_all();
    }
}

fn check_supported(operands: &RawOperands) -> Result<()> {
    let RawOperands { a, b, d, bias, .. } = operands;
    let lacks = |what: &str| format!("the cuBLASLt GEMM has no {what}; Transformer Engine's has");
    let is_known = matches!(a.scaling, Scaling::PerTensor | Scaling::PerRow);
    ensure!(
        is_known && a.scaling == b.scaling,
        "{}",
        lacks("block scaling")
    );
    ensure!(operands.gelu.is_none(), "{}", lacks("GELU"));
    ensure!(!operands.has_bias_gradient(), "{}", lacks("bias gradient"));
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
    use crate::RawTensor;

    #[test]
    fn what_it_lacks_is_refused_by_name() {
        let tensor = |dtype| RawTensor::new(256, 16, 16, dtype);
        let (bf16, fp8) = (tensor(DType::Bf16), tensor(DType::E4M3));
        let verdict = |change: &dyn Fn(&mut RawOperands)| {
            let mut operands = RawOperands::new(bf16, bf16, bf16);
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
        assert!(verdict(&|it| it.b.scaling = mx).contains("block scaling"));
    }
}
