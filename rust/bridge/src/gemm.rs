//! TE's GEMM, reached through the shim, and what takes its place where it is not needed.

use std::sync::Arc;

use te_overlap::{Accumulation, CpuGemm, DType, Device, DeviceKind, Gemm, Operands, Result};
use te_overlap::{Scaling, Settings, Stream, Tensor, process::CurrentDevice};
use te_overlap_gemm::{CublasLtRunner, RawOperands, RawTensor};

use crate::ffi::{GemmArguments, GemmCallback, Matrix, callback_result};

impl GemmArguments {
    fn operands(&self) -> Result<Operands<'_>> {
        let (a, b) = (self.a.tensor("A")?, self.b.tensor("B")?);
        let mut operands = Operands::new(a, b, self.d.tensor("D")?);
        (operands.transa, operands.transb) = (self.transa, self.transb);
        (operands.grad, operands.accumulate) = (self.grad, self.accumulate);
        operands.bias = self.bias.optional("bias")?;
        operands.gelu = self.gelu.optional("pre_gelu_out")?;
        Ok(operands)
    }
}

/// What multiplies for an object or a context.
#[derive(Clone, Copy)]
pub(crate) enum GemmBackend {
    /// TE's GEMM. Plain GEMMs go straight to its cuBLASLt, if that can be found, because TE builds its
    /// descriptors anew on every call.
    Te(Option<&'static CublasLtRunner>),
    Cpu,
    /// A test program's stand-in for TE's GEMM, which multiplies on the CPU before it returns.
    StandInForTe,
}

impl GemmBackend {
    pub fn choose(current: &CurrentDevice, settings: &Settings) -> Self {
        match current.device.info().kind {
            DeviceKind::Host if settings.host_as_gpu => Self::StandInForTe,
            DeviceKind::Host => Self::Cpu,
            _ => Self::Te(current.cublaslt(&[]).ok()),
        }
    }

    /// Runs `call` with this back end's GEMM and the caller's operands. With `own_workspace` TE gets
    /// none of the caller's own tensors, only views.
    pub fn run(
        self,
        device: &Arc<dyn Device>,
        callback: &GemmCallback,
        arguments: &GemmArguments,
        own_workspace: Option<Matrix>,
        call: impl FnOnce(&dyn Gemm, &Operands) -> Result<()>,
    ) -> Result<()> {
        let operands = &arguments.operands()?;
        let through_te = TeGemm {
            backend: self,
            device: &**device,
            callback,
            callers: own_workspace.is_none().then_some(operands),
            workspace: own_workspace.unwrap_or(arguments.workspace),
            split_accumulator: arguments.split_accumulator,
        };
        match self {
            Self::Cpu => call(&CpuGemm::new(device)?, operands),
            _ => call(&through_te, operands),
        }
    }
}

/// The GEMMs of one call, through TE's `nvte_cublas_gemm`.
struct TeGemm<'a> {
    backend: GemmBackend,
    device: &'a dyn Device,
    callback: &'a GemmCallback,
    /// What the caller's tensors hold, if TE may be given them.
    callers: Option<&'a Operands<'a>>,
    workspace: Matrix,
    split_accumulator: bool,
}

/// Whether TE adds nothing to a GEMM: it is in bf16 or fp16 throughout, and has no epilogue.
fn is_plain(gemm: &RawOperands) -> bool {
    let dtype = gemm.d.dtype;
    let is_like_d = |tensor: &RawTensor| {
        (tensor.dtype, tensor.scaling) == (dtype, Scaling::PerTensor) && tensor.count() > 0
    };
    matches!(dtype, DType::Bf16 | DType::F16)
        && [gemm.a, gemm.b, gemm.d].iter().all(is_like_d)
        && gemm.bias.is_none()
        && gemm.gelu.is_none()
}

/// Picks one operand of a GEMM.
type Part = for<'t> fn(&Operands<'t>) -> Option<Tensor<'t>>;

impl TeGemm<'_> {
    /// Queues a plain GEMM if cuBLASLt takes it. Any other GEMM, and any error, is left to TE.
    fn try_plain(&self, gemm: &Operands, sms: usize, stream: Stream) -> bool {
        let GemmBackend::Te(Some(runner)) = self.backend else {
            return false;
        };
        let (gemm, start) = (gemm.map(|tensor| *tensor), self.workspace.rowwise.data);
        let end = start.saturating_add(self.workspace.rows.saturating_mul(self.workspace.cols));
        // SAFETY: the request has checked the operands, and a call's GEMMs run one after another in the
        // workspace that it was given.
        is_plain(&gemm)
            && start != 0
            && unsafe { runner.queue(&gemm, Accumulation::Split, sms, start..end, stream) }.is_ok()
    }

    /// Where a GEMM has an operand just as the caller gave it, TE gets the caller's own tensor.
    /// That saves making one, and its format may be one that a `Matrix` cannot describe.
    fn operand(&self, gemm: &Operands, part: Part) -> Matrix {
        let wanted = part(gemm);
        match self.callers {
            Some(callers) if part(callers).as_deref() == wanted.as_deref() => Matrix {
                is_callers: true,
                ..Matrix::default()
            },
            _ => wanted.into(),
        }
    }
}

impl Gemm for TeGemm<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        match self.backend {
            GemmBackend::StandInForTe => None,
            _ if self.split_accumulator => Some(Accumulation::Split),
            _ => Some(Accumulation::Fast),
        }
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        match self.backend {
            // C++ cannot queue work on a stream of the host device, so each GEMM waits for its stream.
            GemmBackend::StandInForTe => self.device.finish_stream(stream)?,
            _ if self.try_plain(operands, sms, stream) => return Ok(()),
            _ => {}
        }
        let piece = GemmArguments {
            a: self.operand(operands, |gemm| Some(gemm.a)),
            b: self.operand(operands, |gemm| Some(gemm.b)),
            d: self.operand(operands, |gemm| Some(gemm.d)),
            bias: self.operand(operands, |gemm| gemm.bias),
            gelu: self.operand(operands, |gemm| gemm.gelu),
            workspace: self.workspace,
            transa: operands.transa,
            transb: operands.transb,
            grad: operands.grad,
            accumulate: operands.accumulate,
            split_accumulator: self.split_accumulator,
        };
        callback_result(self.callback.multiply(&piece, sms, stream.raw()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sixteen_bit_gemms_with_no_epilogue_are_plain() {
        let [bf16, fp32] =
            [DType::Bf16, DType::F32].map(|dtype| RawTensor::new(256, 16, 16, dtype));
        let plain_with = |change: &dyn Fn(&mut RawOperands)| {
            let mut gemm = RawOperands::new(bf16, bf16, bf16);
            change(&mut gemm);
            is_plain(&gemm)
        };
        assert!(plain_with(&|_| ()));
        assert!(!plain_with(&|gemm| gemm.bias = Some(bf16)));
        assert!(!plain_with(&|gemm| gemm.gelu = Some(bf16)));
        assert!(!plain_with(&|gemm| gemm.d = fp32));
        assert!(!plain_with(&|gemm| [gemm.a, gemm.b, gemm.d] = [fp32; 3]));
    }
}
