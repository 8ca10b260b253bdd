//! The Rust half of an `NVTECommGemmCtx`.

use std::sync::Arc;

use te_overlap::comm_gemm::{Call, Context, Pattern};
use te_overlap::{Array, Backend, CpuGemm, DType, Device, DeviceKind, Error, Gemm, Operands};
use te_overlap::{Result, Shape, Stream};

use crate::ffi::{self, AnyGemmCallback, Distribution, GemmArguments, Matrix};
use crate::process::ProcessOwned;
use crate::{callback_result, guarded, matrix, process};

/// `NVTEOverlapBackend`, where 0 leaves the choice to the environment.
const BACKENDS: [(i32, Backend); 4] = [
    (1, Backend::Auto),
    (2, Backend::Userbuffers),
    (3, Backend::Nccl),
    (4, Backend::CublasMp),
];
/// What cuBLAS asks for from Hopper on.
const WORKSPACE_BYTES: usize = 32 << 20;

struct Parts {
    context: Context,
    device: Arc<dyn Device>,
    /// For TE's GEMM, where that is used.
    workspace: Option<Array>,
}

pub(crate) struct CommGemm {
    parts: ProcessOwned<Parts>,
}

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
        let (device, mut workspace, mut place) = (process::device()?.1, None, (0, 0));
        // The context hands any error from here to all ranks.
        let settings = process::settings().and_then(|mut settings| {
            place = (size("rank", rank)?, size("nranks", ranks)?);
            if backend != 0 {
                let unknown = || Error::Invalid(format!("there is no back end number {backend}"));
                settings.backend = BACKENDS
                    .iter()
                    .find(|it| it.0 == backend)
                    .ok_or_else(unknown)?
                    .1;
            }
            if device.info().kind == DeviceKind::Cuda && settings.backend != Backend::CublasMp {
                workspace = Some(Array::zeros(&device, 1, WORKSPACE_BYTES, DType::Byte)?);
            }
            Ok(settings)
        });
        // SAFETY: TE's callers keep the communicator for as long as they use the context.
        let context =
            unsafe { Context::new(device.clone(), settings, communicator, place.0, place.1)? };
        Ok(Box::new(CommGemm {
            parts: ProcessOwned::new(Parts {
                context,
                device,
                workspace,
            }),
        }))
    })
}

impl CommGemm {
    pub fn backend(&self) -> i32 {
        let backend = self.parts.context.backend();
        BACKENDS
            .iter()
            .find(|it| it.1 == backend)
            .map_or(0, |it| it.0)
    }

    pub fn share(&self, global: i64) -> Result<i64> {
        let share = self.parts.context.share(size("global_size", global)?);
        Ok(i64::try_from(share).unwrap_or(global))
    }

    pub fn run(
        &self,
        callback: &AnyGemmCallback,
        distribution: &Distribution,
        arguments: &GemmArguments,
        main: usize,
    ) -> Result<()> {
        let run = || {
            let (parts, stream) = (&self.parts, matrix::stream(main));
            let call = distribution.call(arguments.operands()?)?;
            if parts.device.info().kind == DeviceKind::Host {
                return parts
                    .context
                    .run(&CpuGemm::new(&parts.device)?, &call, stream);
            }
            let workspace = parts.workspace.as_ref().map(Array::tensor).into();
            parts.context.run(
                &AnyGemm {
                    callback,
                    workspace,
                },
                &call,
                stream,
            )
        };
        guarded(run).map(|()| process::count_call())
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

/// TE's GEMM on any operands.
struct AnyGemm<'a> {
    callback: &'a AnyGemmCallback,
    workspace: Matrix,
}

impl Gemm for AnyGemm<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        let arguments = GemmArguments {
            a: (*operands.a).into(),
            b: (*operands.b).into(),
            d: (*operands.d).into(),
            bias: operands.bias.into(),
            gelu: operands.gelu.into(),
            transa: operands.transa,
            transb: operands.transb,
            grad: operands.grad,
            accumulate: operands.accumulate,
        };
        callback_result(
            self.callback
                .multiply(&arguments, &self.workspace, sms, stream.raw()),
        )
    }
}
