//! The Rust half of an `NVTECommGemmCtx`.

use te_overlap::comm_gemm::{Call, Context, Pattern};
use te_overlap::process::{self, CurrentDevice, ProcessOwned, guarded};
use te_overlap::{Array, Backend, DType, Error, Gemm, Operands, Result, Shape};
use te_overlap_gemm::WORKSPACE_BYTES;

use crate::ffi::{self, Distribution, GemmArguments, GemmCallback};
use crate::gemm::GemmBackend;
use crate::matrix;

/// `NVTEOverlapBackend`, where 0 leaves the choice to the environment.
const BACKENDS: [(i32, Backend); 4] = [
    (1, Backend::Auto),
    (2, Backend::Userbuffers),
    (3, Backend::Nccl),
    (4, Backend::CublasMp),
];

struct Parts {
    context: Context,
    current: CurrentDevice,
    gemm: GemmBackend,
    /// For TE's GEMM, where that is used.
    workspace: Option<Array>,
}

pub(crate) struct CommGemm(ProcessOwned<Parts>);

fn size(name: &str, value: impl Into<i64>) -> Result<usize> {
    let value = value.into();
    let negative = |_| Error::Invalid(format!("{name} is {value}, which is negative"));
    usize::try_from(value).map_err(negative)
}

pub(crate) fn create_comm_gemm(
    communicator: usize,
    ranks: i32,
    rank: i32,
    backend: i32,
) -> Result<Box<CommGemm>> {
    guarded(|| {
        let current = CurrentDevice::open()?;
        let device = current.device.clone();
        let (mut gemm, mut workspace, mut place) = (GemmBackend::Cpu, None, (0, 0));
        // The context hands any error from here to all ranks.
        let settings = process::settings().and_then(|mut settings| {
            place = (size("rank", rank)?, size("nranks", ranks)?);
            if backend != 0 {
                let unknown = || Error::Invalid(format!("there is no back end number {backend}"));
                let known = BACKENDS.iter().find(|it| it.0 == backend);
                settings.backend = known.ok_or_else(unknown)?.1;
            }
            gemm = GemmBackend::choose(&current, &settings);
            if !matches!(gemm, GemmBackend::Cpu) && settings.backend != Backend::CublasMp {
                workspace = Some(Array::zeros(&device, 1, WORKSPACE_BYTES, DType::Byte)?);
            }
            Ok(settings)
        });
        // SAFETY: TE's callers keep the communicator for as long as they use the context.
        let context =
            unsafe { Context::new(device.clone(), settings, communicator, place.0, place.1)? };
        if let Some(engine) = context.engine() {
            engine.report_by_layer(&current);
        }
        Ok(Box::new(CommGemm(ProcessOwned::new(Parts {
            context,
            current,
            gemm,
            workspace,
        }))))
    })
}

impl CommGemm {
    pub fn backend(&self) -> i32 {
        let backend = self.0.context.backend();
        let known = BACKENDS.iter().find(|it| it.1 == backend);
        known.map_or(0, |it| it.0)
    }

    /// For a call that has ended in C++, before it came here.
    pub fn count_refused(&self, reason: &[u8]) {
        let refusal = Error::Invalid(String::from_utf8_lossy(reason).into());
        let _ = guarded(|| self.0.context.guard(|| Err::<(), _>(refusal)));
    }

    pub fn share(&self, global: i64) -> Result<i64> {
        let share = self.0.context.share(size("global_size", global)?);
        Ok(i64::try_from(share).unwrap_or(global))
    }

    pub fn run(
        &self,
        callback: &GemmCallback,
        arguments: &GemmArguments,
        distribution: &Distribution,
        main: usize,
    ) -> Result<()> {
        let (parts, stream) = (&*self.0, matrix::stream(main));
        let queue = |gemm: &dyn Gemm, operands: &Operands| {
            let call = distribution.call(*operands)?;
            parts.context.run(gemm, &call, stream)?;
            match parts.context.engine().is_some() || call.is_empty() {
                true => Ok(()),
                false => process::count_on_cublasmp(&call, &parts.current, stream),
            }
        };
        // This interface takes a null handle for an absent tensor, which TE's GEMM does not. So TE
        // is never given the caller's own tensors.
        let workspace = Some(parts.workspace.as_ref().map(Array::tensor).into());
        let device = &parts.current.device;
        let run = || (parts.gemm).run(device, callback, arguments, workspace, queue);
        guarded(|| parts.context.guard(run))
    }
}

impl Distribution {
    fn call<'a>(&self, operands: Operands<'a>) -> Result<Call<'a>> {
        let pattern = match self.pattern {
            ffi::Pattern::AllGather => Pattern::AllGather,
            ffi::Pattern::ReduceScatter => Pattern::ReduceScatter,
            _ => Pattern::AllReduce,
        };
        let (m, n, k) = (size("m", self.m)?, size("n", self.n)?, size("k", self.k)?);
        let mut call = Call::new(pattern, Shape { m, n, k }, operands);
        size("comm_sm_count", self.comm_sms)?;
        (call.algorithm, call.comm_sms) = (self.algorithm, self.comm_sms);
        Ok(call)
    }
}
