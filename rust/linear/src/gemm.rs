//! The layer's GEMMs, in the caller's workspace.

use std::ops::Range;

use te_overlap_device::{Address, Device, Result, Stream};
use te_overlap_fused::WholeGemm;
use te_overlap_gemm::{Accumulation, CpuGemm, CublasLtRunner, Gemm, Names, Operands};

/// What multiplies on a device.
pub enum Gemms {
    /// On CUDA. The second takes those GEMMs that run whole for which it is faster.
    CublasLt(&'static CublasLtRunner, Option<&'static WholeGemm>),
    /// On the host device.
    Cpu(CpuGemm),
}

/// [`Gemms`] with the choices of one GEMM.
pub(crate) struct BoundGemm<'a> {
    gemms: &'a Gemms,
    device: &'a dyn Device,
    accumulation: Accumulation,
    workspace: Range<Address>,
}

impl Gemms {
    pub(crate) fn bind<'a>(
        &'a self,
        device: &'a dyn Device,
        accumulation: Accumulation,
        workspace: Range<Address>,
    ) -> BoundGemm<'a> {
        BoundGemm {
            gemms: self,
            device,
            accumulation,
            workspace,
        }
    }
}

impl Gemm for BoundGemm<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(self.accumulation)
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        operands.check(self.device.info().id)?;
        if let Gemms::CublasLt(_, Some(whole)) = self.gemms
            // SAFETY: they have just been checked.
            && unsafe { whole.queue(&operands.map(|it| *it), self.accumulation, sms, stream)? }
        {
            return Ok(());
        }
        // SAFETY: the same.
        unsafe { self.run_checked(operands, sms, stream) }
    }

    unsafe fn run_checked(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        // SAFETY: the operands are checked. A layer's are not empty, and have no block scales or GELU.
        // A pass's GEMMs run one after another in its workspace.
        unsafe {
            match self.gemms {
                Gemms::Cpu(gemm) => gemm.run_checked(operands, sms, stream),
                Gemms::CublasLt(runner, _) => {
                    let operands = operands.raw_on(self.device.info().id, &Names::TE)?;
                    runner.queue(
                        &operands,
                        self.accumulation,
                        sms,
                        self.workspace.clone(),
                        stream,
                    )
                }
            }
        }
    }
}
