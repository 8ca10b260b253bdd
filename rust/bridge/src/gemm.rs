//! TE's GEMM, reached through the shim, and what takes its place where it is not needed.

use std::sync::Arc;

use te_overlap::process::plain_gemms;
use te_overlap::{Accumulation, CpuGemm, Device, DeviceKind, Gemm, Operands, PlainGemms, Result};
use te_overlap::{Settings, Stream, Tensor};

use crate::ffi::{GemmArguments, GemmCallback, Matrix, Operand, Piece, callback_result};

impl GemmArguments {
    pub(crate) fn operands(&self) -> Result<Operands<'_>> {
        let mut operands = Operands::new(
            self.a.tensor("A")?,
            self.b.tensor("B")?,
            self.d.tensor("D")?,
        );
        (operands.transa, operands.transb) = (self.transa, self.transb);
        (operands.grad, operands.accumulate) = (self.grad, self.accumulate);
        operands.bias = self.bias.optional("bias")?;
        operands.gelu = self.gelu.optional("pre_gelu_out")?;
        Ok(operands)
    }
}

/// Where the GEMMs of an object or a context go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Te,
    Cpu,
    /// To a test program's stand-in for TE's GEMM, which multiplies on the CPU before it returns.
    StandInForTe,
}

impl Route {
    pub fn choose(device: &dyn Device, settings: &Settings) -> Self {
        match device.info().kind {
            DeviceKind::Host if settings.host_as_gpu => Self::StandInForTe,
            DeviceKind::Host => Self::Cpu,
            _ => Self::Te,
        }
    }

    /// For [`TeGemm::short_cut`].
    pub fn short_cut(self) -> Option<&'static PlainGemms> {
        (self == Self::Te).then(plain_gemms).flatten()
    }

    /// Runs `call` with this route's GEMM.
    pub fn run(
        self,
        device: &Arc<dyn Device>,
        te_gemm: &TeGemm,
        call: impl FnOnce(&dyn Gemm) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Te => call(te_gemm),
            Self::Cpu => call(&CpuGemm::new(device)?),
            Self::StandInForTe => call(&InStreamOrder { device, te_gemm }),
        }
    }
}

/// The GEMMs of one call, through TE's `nvte_cublas_gemm`.
pub(crate) struct TeGemm<'a> {
    pub callback: &'a GemmCallback,
    /// What the caller's tensors hold, if TE may be given them.
    pub callers: Option<&'a Operands<'a>>,
    pub workspace: Operand,
    /// Takes the GEMMs to which TE adds nothing.
    pub short_cut: Option<&'a PlainGemms>,
}

impl TeGemm<'_> {
    /// `part` picks one operand. Where a GEMM has it just as the caller gave it, TE gets the caller's
    /// own tensor: that saves making one, and its format may be one that a `Matrix` cannot describe.
    fn operand(
        &self,
        operands: &Operands,
        part: impl for<'t> Fn(&Operands<'t>) -> Option<Tensor<'t>>,
    ) -> Operand {
        let wanted = part(operands);
        match self.callers {
            Some(callers) if part(callers).as_deref() == wanted.as_deref() => {
                Operand::callers(Matrix::default())
            }
            _ => Operand::view(wanted.into()),
        }
    }
}

impl Gemm for TeGemm<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(match self.callback.splits_accumulator() {
            true => Accumulation::Split,
            false => Accumulation::Fast,
        })
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        if let Some(short_cut) = self.short_cut {
            let Matrix {
                rows,
                cols,
                rowwise,
                ..
            } = self.workspace.matrix;
            let workspace = rowwise.data..rowwise.data.saturating_add(rows.saturating_mul(cols));
            // SAFETY: the request has checked the operands, and a call's GEMMs run one after another
            // in the workspace that it was given.
            if unsafe { short_cut.try_run(operands, sms, workspace, stream) }.is_some() {
                return Ok(());
            }
        }
        let piece = Piece {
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
            sms,
            stream: stream.raw(),
        };
        callback_result(self.callback.multiply(&piece))
    }
}

impl Operand {
    pub(crate) fn callers(matrix: Matrix) -> Self {
        Self {
            is_callers: true,
            matrix,
        }
    }

    pub(crate) fn view(matrix: Matrix) -> Self {
        Self {
            is_callers: false,
            matrix,
        }
    }
}

/// C++ cannot queue work on a stream of the host device, so each GEMM waits for its stream instead.
struct InStreamOrder<'a> {
    device: &'a Arc<dyn Device>,
    te_gemm: &'a TeGemm<'a>,
}

impl Gemm for InStreamOrder<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        self.device.finish_stream(stream)?;
        self.te_gemm.run(operands, sms, stream)
    }
}
