//! TE's GEMM, reached through the shim.

use te_overlap::{CpuGemm, Device, DeviceKind, Gemm, Operands, Result, Stream};

use crate::callback_result;
use crate::ffi::{GemmArguments, GemmCallback, Piece};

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

/// The GEMMs of one call, which differ from `whole` in B, D and the GELU input alone.
struct TeGemm<'a> {
    callback: &'a GemmCallback,
    whole: &'a Operands<'a>,
}

impl Gemm for TeGemm<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        let piece = Piece {
            unchanged: (*operands.b, *operands.d) == (*self.whole.b, *self.whole.d),
            b: (*operands.b).into(),
            d: (*operands.d).into(),
            gelu: operands.gelu.into(),
            sms,
            stream: stream.raw(),
        };
        callback_result(self.callback.multiply(&piece))
    }
}

/// Runs `call` with the GEMM that suits `device`, and the operands.
pub(crate) fn with_gemm(
    device: &std::sync::Arc<dyn Device>,
    callback: &GemmCallback,
    arguments: &GemmArguments,
    call: impl FnOnce(&dyn Gemm, &Operands) -> Result<()>,
) -> Result<()> {
    let whole = &arguments.operands()?;
    match device.info().kind {
        DeviceKind::Host => call(&CpuGemm::new(device)?, whole),
        _ => call(&TeGemm { callback, whole }, whole),
    }
}
