//! The layer's GEMMs, in the caller's workspace.

use std::ops::Range;
use std::sync::Arc;

use te_overlap::GemmChoice;
use te_overlap_device::{Address, Device, DeviceKind, Result, Stream};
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
    /// Those of a group's device. On CUDA the library is what `cublaslt` gives.
    pub fn of(
        device: &Arc<dyn Device>,
        whole: Option<&'static WholeGemm>,
        choice: GemmChoice,
        cublaslt: impl FnOnce() -> Result<&'static CublasLtRunner>,
    ) -> Result<Self> {
        let whole = whole.filter(|_| choice != GemmChoice::Library);
        match device.info().kind {
            DeviceKind::Host => CpuGemm::new(device).map(Self::Cpu),
            _ => Ok(Self::CublasLt(cublaslt()?, whole)),
        }
    }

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

impl BoundGemm<'_> {
    /// Queues it on te-overlap's kernel, if that is the faster. A lies in so many `slices` of the
    /// contracted width, each a matrix of its own. False means that nothing has been queued.
    pub fn run_whole(
        &self,
        operands: &Operands,
        slices: usize,
        sms: usize,
        stream: Stream,
    ) -> Result<bool> {
        operands.check(self.device.info().id)?;
        let Gemms::CublasLt(_, Some(whole)) = self.gemms else {
            return Ok(false);
        };
        // SAFETY: they have just been checked.
        unsafe {
            whole.queue(
                &operands.map(|it| *it),
                slices,
                self.accumulation,
                sms,
                stream,
            )
        }
    }
}

impl Gemm for BoundGemm<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(self.accumulation)
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        if self.run_whole(operands, 1, sms, stream)? {
            return Ok(());
        }
        // SAFETY: that has checked them.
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
