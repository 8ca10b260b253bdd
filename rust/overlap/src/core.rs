//! What every overlap object has: a buffer on each rank, streams, and the plans made so far.

mod buffer;

use std::sync::{Arc, Mutex, PoisonError};

use te_overlap_device::{DType, DeviceKind, Result, Stream};
use te_overlap_plan::{Hardware, Problem, Transport};
use te_overlap_userbuffers::{Bootstrap, Group, Path, StagingBorrower, Window, refuse};

use crate::bench_hooks::BenchHooks;
use crate::capacity::{BufferShape, Buffers, Capacity};
use crate::check::first_contact;
use crate::errors::on_error;
use crate::executor::{Execution, Executor, Fusion, Lanes, Planned, Plans};
use crate::gemm::Gemm;
use crate::request::{CallContext, CheckedCall};
use crate::tensor::{RawTensor, Tensor};

/// NCCL moves data with kernels, so its GEMMs leave this many SMs free.
const NCCL_SMS: usize = 16;

/// Describes an object. All ranks must give the same.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The buffer's rows: a multiple of the number of ranks, each of which owns a *slot* of them.
    /// Calls may use fewer.
    pub rows: usize,
    /// The buffer's columns.
    pub cols: usize,
    /// The buffer's type. Operands may have any type of the same size.
    pub dtype: DType,
    /// The CUDA priority of the GEMMs. With 0 they run on the caller's stream.
    pub gemm_priority: i32,
    /// The CUDA priority of communication. If both priorities are 0 it is the highest.
    pub comm_priority: i32,
    /// Whatever else the ranks must agree on, by name.
    #[doc(hidden)]
    pub terms: Vec<(&'static str, String)>,
    #[doc(hidden)]
    pub bench_hooks: Option<&'static dyn BenchHooks>,
}

impl Options {
    /// A buffer of `rows` x `cols`, with default priorities.
    pub fn new(rows: usize, cols: usize, dtype: DType) -> Self {
        Self {
            rows,
            cols,
            dtype,
            gemm_priority: 0,
            comm_priority: 0,
            terms: Vec::new(),
            bench_hooks: None,
        }
    }
}

/// What an object is for.
#[derive(Clone, Copy)]
pub(crate) struct ObjectKind<'a> {
    /// Set-up compares it between the ranks, and reports it if they differ.
    pub name: &'a str,
    /// If so, it needs the group's staging space.
    pub sums_over_ranks: bool,
    /// If so, each call follows the one before, whatever their streams.
    pub is_serial: bool,
}

struct State {
    plans: Plans,
    fusion: Fusion,
    executor: Executor,
}

/// The part that [`Collective`](crate::Collective) and [`PointToPoint`](crate::PointToPoint) share.
///
/// All ranks must make the same calls on an object in the same order. A call that all refuse harms
/// nothing, and one that only some refuse fails the group. Between calls no peer touches
/// the buffer. Dropping the object waits for the device, and involves no other rank.
pub struct Core {
    state: Mutex<State>,
    lanes: Lanes,
    staging: Option<StagingBorrower>,
    window: Window,
    capacity: Capacity,
    shape: Mutex<BufferShape>,
    hardware: Hardware,
    is_serial: bool,
}

impl Core {
    pub(crate) fn new(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        options: &Options,
        kind: ObjectKind,
    ) -> Result<Self> {
        let Options {
            rows, cols, dtype, ..
        } = *options;
        let shape = BufferShape::new(rows, cols, dtype);
        let prepare = || {
            let capacity = Capacity::new(shape, group.ranks())?;
            let lanes = Lanes::new(
                &**group.device(),
                options.gemm_priority,
                options.comm_priority,
            )?;
            let staging = kind
                .sums_over_ranks
                .then(|| StagingBorrower::of(group, capacity.bytes))
                .transpose()?;
            Ok((capacity, lanes, staging, Executor::new(group.device())?))
        };
        let (capacity, lanes, staging, executor) =
            prepare().map_err(|error| refuse(bootstrap, error))?;
        let bytes = capacity.scales().end;
        let mut terms = vec![
            ("the kind of object", kind.name.into()),
            ("buffer_shape", format!("[{rows}, {cols}]")),
            ("buffer_dtype", dtype.to_string()),
        ];
        terms.extend_from_slice(&options.terms);
        let window = match options.bench_hooks {
            Some(bench_hooks) => bench_hooks.window(group, bytes)?,
            None => first_contact::connect(group, bootstrap, bytes, &terms)?,
        };
        let mut hardware = window.hardware();
        if window.path().transport == Transport::Messages && hardware.sms > 2 * NCCL_SMS {
            hardware.sms -= NCCL_SMS;
        }
        Ok(Self {
            state: Mutex::new(State {
                plans: Plans::new(hardware, options.bench_hooks),
                fusion: Fusion::new(group.gemm_choice()),
                executor,
            }),
            lanes,
            staging,
            capacity,
            shape: Mutex::new(shape),
            window,
            hardware,
            is_serial: kind.is_serial,
        })
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Arc<Group> {
        self.window.group()
    }

    /// How the ranks reach each other.
    pub fn path(&self) -> &Path {
        self.window.path()
    }

    /// [`Error::Failed`](crate::Error::Failed) once a peer has failed. Results are then NaN, not wrong.
    pub fn check(&self) -> Result<()> {
        self.window.check()
    }

    /// The streams on which a call signals and copies. Every call forks both from its own stream,
    /// and follows what was queued on the first.
    pub fn streams(&self) -> [Stream<'_>; 2] {
        [self.lanes.signal.stream(), self.lanes.copy.stream()]
    }

    /// The SMs that a GEMM may use, or 0 for all.
    pub fn gemm_sms(&self) -> usize {
        let all = self.group().device().info().sms;
        if self.hardware.sms < all {
            self.hardware.sms
        } else {
            0
        }
    }

    pub(crate) fn window(&self) -> &Window {
        &self.window
    }

    /// Surrounds all of a call, from its first check on. If that ends with an error or a panic, the
    /// call counts as refused, and this rank's next pairs only with peers that have refused as many.
    /// Of nested guards one counts.
    #[doc(hidden)]
    pub fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let skipped_before = self.window.total_skipped();
        on_error(call, |error| {
            if self.window.total_skipped() == skipped_before {
                self.window.skip(1, &error.to_string());
            }
            error
        })
    }

    /// The object's own.
    fn buffers(&self) -> Buffers<'_> {
        Buffers {
            addresses: self.window.buffers(),
            capacity: self.capacity,
            staging: self.staging.as_ref().map(|staging| staging.address()),
        }
    }

    /// What a request on the object's buffer is checked against.
    pub(crate) fn call_context(&self) -> CallContext<'_> {
        self.call_context_in(self.buffers(), &self.shape())
    }

    /// The same for any `buffers` of the group's, which `shape` must fit.
    pub(crate) fn call_context_in<'a>(
        &self,
        buffers: Buffers<'a>,
        shape: &BufferShape,
    ) -> CallContext<'a> {
        let (rank, ranks) = (self.group().rank(), self.group().ranks());
        let (device, start) = (self.group().device().info().id, buffers.addresses[rank]);
        let scales = start + buffers.capacity.scales().start;
        let tensor =
            |start, rows, cols, dtype| Tensor::on(device, RawTensor::new(start, rows, cols, dtype));
        CallContext {
            rank,
            ranks,
            device,
            transport: self.path().transport,
            buffers,
            buffer: tensor(start, shape.rows, shape.cols, shape.dtype),
            scales: tensor(scales, ranks, shape.scale_bytes, DType::Byte),
        }
    }

    /// Checks a request on the object's buffer, and [runs](Self::run) it.
    pub(crate) fn call<'a>(
        &'a self,
        gemm: Option<&dyn Gemm>,
        sources: &[Stream],
        stream: Stream,
        check: impl FnOnce(CallContext<'a>) -> Result<CheckedCall<'a>>,
    ) -> Result<()> {
        self.guard(|| self.run(&check(self.call_context())?, gemm, sources, stream))
    }

    /// Gives a sum of products the `k_bytes` by which all ranks plan it. An object nearly always serves
    /// GEMMs of one `k_bytes`, so that of the first rank to call stands for all.
    fn agreed(&self, mut problem: Problem) -> Problem {
        if problem.operation.sends_products() && problem.agreed_k_bytes.is_none() {
            let first = self.window.first_proposal(problem.k_bytes() as u64);
            problem.agreed_k_bytes = Some(
                first
                    .and_then(|k_bytes| k_bytes.try_into().ok())
                    .unwrap_or(0),
            );
        }
        problem
    }

    /// Queues a call after the work on `sources`, or on `stream` if there are none, and joins it to
    /// `stream`.
    pub(crate) fn run(
        &self,
        call: &CheckedCall,
        gemm: Option<&dyn Gemm>,
        sources: &[Stream],
        stream: Stream,
    ) -> Result<()> {
        self.check()?;
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let State {
            plans,
            fusion,
            executor,
        } = &mut *state;
        let capture = self.group().device().capture_of(stream)?;
        let problem = Problem {
            is_captured: capture.is_some(),
            ..self.agreed(*call.problem())
        };
        let Planned { plan, fused } = fusion.plan(plans, call, problem, gemm, &self.window)?;
        let reduces = call.problem().operation.reduces();
        let staging = self.staging.as_ref().filter(|_| reduces);
        let loan = staging.map(|staging| staging.borrow(stream, capture));
        let execution = Execution {
            call,
            plan: &plan,
            gemm,
            fused,
            capture,
            sms: self.gemm_sms(),
            lanes: &self.lanes,
            window: &self.window,
            loan: loan.as_ref(),
            is_serial: self.is_serial,
        };
        executor.run(&execution, sources, stream)?;
        match self.group().device().info().kind {
            // On the host the work may have been done by now.
            DeviceKind::Host => self.check(),
            _ => Ok(()),
        }
    }
}

impl Drop for Core {
    /// Graphs and the caller's own kernels use the buffer too, so it waits for the whole device. The
    /// watchdog still runs, and bounds that wait.
    fn drop(&mut self) {
        let _ = self.group().drain();
    }
}
