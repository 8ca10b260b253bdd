//! TE's GEMM, reached through the shim, and the short cut for plain ones.

use std::ops::Range;

use te_overlap::{CpuGemm, Device, DeviceKind, Gemm, Operands, PlainGemms, Result, Stream};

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
    plain: Option<&'a PlainGemms>,
    workspace: Range<usize>,
}

impl Gemm for TeGemm<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        // SAFETY: the request has checked the operands, and a call's GEMMs run one after another in
        // the workspace that it was given.
        let short_cut =
            |it: &PlainGemms| unsafe { it.try_run(operands, sms, self.workspace.clone(), stream) };
        if self.plain.and_then(short_cut).is_some() {
            return Ok(());
        }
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
    plain: Option<&PlainGemms>,
    callback: &GemmCallback,
    arguments: &GemmArguments,
    call: impl FnOnce(&dyn Gemm, &Operands) -> Result<()>,
) -> Result<()> {
    let whole = &arguments.operands()?;
    match device.info().kind {
        DeviceKind::Host => call(&CpuGemm::new(device)?, whole),
        _ => {
            let room = callback.workspace();
            let (start, bytes) = (room.rowwise.data, room.rows.saturating_mul(room.cols));
            let workspace = start..start.saturating_add(bytes);
            call(
                &TeGemm {
                    callback,
                    whole,
                    plain,
                    workspace,
                },
                whole,
            )
        }
    }
}
