//! The engine, which runs the [`Request`]s of every interface: TE's classes, `comm_gemm`, C and PyTorch.
//!
//! It is one rank's buffer, streams and plans for a series of calls. The buffer is either *fixed*, and
//! the caller fills and reads it, or it is hidden and [grows](Engine::growing) to fit each call.
//!
//! A call is checked, given its memory, planned, and then queued in two parts: up to the plan's yield,
//! and the rest. [`run`](Engine::run) queues both at once. [`begin`](Engine::begin) queues the first.

mod growth;
mod pending;
mod view;
mod words;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use te_overlap_device::{DType, DeviceKind, Memory, Result, Stream, Turn, Turns, ensure, lock};
use te_overlap_gemm::Gemm;
use te_overlap_plan::{Hardware, Operation, TailBasis, Transport};
use te_overlap_userbuffers::{Bootstrap, Path, Window, refuse};

use crate::capacity::{BufferShape, Buffers, Capacity};
use crate::check::first_contact;
use crate::check::in_flight::{Check, Checker};
use crate::errors::on_error;
pub use crate::executor::SideWork;
use crate::executor::{Execution, Executor, Fusion, Lanes, Planned, Plans};
use crate::group::Group;
use crate::process::Account;
use crate::request::{Call, Context, PrivateBytes};
pub use crate::request::{Fp8Sum, GatherGemm, GemmSum, Label, MAX_SIZE, Request, Work};
use crate::staging::{Staging, StagingBorrower};
use growth::Growing;
pub(crate) use growth::{GROWTH_STEP, check_may_grow};
pub use pending::Pending;
pub use view::{Reserved, View};
pub(crate) use words::Words;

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
    /// Whether it signals and copies on the same streams as the group's other objects that ask for this.
    /// All ranks must then call those objects in one order, also from different streams. With several
    /// hardware queues that is faster, as each queue that waits slows all others.
    pub shares_streams: bool,
    /// Further names and values. The constructor fails if the ranks differ in any.
    pub terms: Vec<(&'static str, String)>,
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
            shares_streams: false,
            terms: Vec::new(),
        }
    }
}

/// What one call at a time may use.
struct State {
    plans: Plans,
    fusion: Fusion,
    executor: Executor,
    /// The staging space of sums that are [begun](Engine::begin). They cannot share the group's, which
    /// other objects' sums use before they finish.
    pending_staging: Option<Memory>,
}

/// What a call runs beside, other than its request's GEMM.
#[derive(Clone, Copy)]
enum Beside<'a> {
    Nothing,
    /// The work that is on the caller's stream already. The call follows the streams in `after` instead.
    Queued {
        after: &'a [Stream<'a>],
    },
    Work(&'a dyn SideWork),
}

/// See the [module](self). Dropping it waits for the device, and involves no other rank.
pub struct Engine {
    state: Mutex<State>,
    /// Whether a [`Pending`] collective is using the buffer.
    is_pending: AtomicBool,
    /// Whether any call has been captured.
    is_in_a_graph: AtomicBool,
    pub(crate) lanes: Lanes,
    /// Orders the calls that share more than the buffer: sums, calls with the fused GEMM, and all calls
    /// on growing memory.
    turns: Turns,
    staging: Option<StagingBorrower>,
    growing: Option<Mutex<Growing>>,
    /// The buffers in the window. An engine that grows uses them only to meet its peers before it allocates.
    pub(crate) buffers: Buffers,
    /// The window's table of scales, as buffers with one `f32` in each slot.
    scale_table: Buffers,
    pub(crate) shape: Mutex<BufferShape>,
    pub(crate) words: Words,
    pub(crate) window: Window,
    account: Account,
    /// There under `TE_OVERLAP_CHECK`.
    checker: Option<Arc<Checker>>,
    hardware: Hardware,
    group: Arc<Group>,
}

impl Engine {
    /// An engine with a fixed buffer, made together with all other ranks. If one fails, all do. They
    /// must agree on `kind`, which names its purpose. Only one that `sums` has a staging space.
    pub(crate) fn fixed(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        options: &Options,
        kind: &str,
        sums: bool,
    ) -> Result<Self> {
        let device = group.device();
        let shape = BufferShape::new(options.rows, options.cols, options.dtype);
        let prepare = || {
            let capacity = Capacity::new(shape, group.ranks())?;
            let lanes = Lanes::new(group, options)?;
            let pool = sums.then(|| group.staging(capacity.bytes)).transpose()?;
            let (executor, turns) = (Executor::new(&**device)?, Turns::new(device.clone())?);
            Ok((capacity, lanes, pool, executor, turns))
        };
        let (capacity, lanes, pool, executor, turns) =
            prepare().map_err(|error| refuse(bootstrap, error))?;
        let staging = pool.map(StagingBorrower::new);
        let words = Words::after(&capacity, group.ranks());
        let mut terms = vec![
            ("the kind of object", kind.into()),
            ("buffer_shape", format!("[{}, {}]", shape.rows, shape.cols)),
            ("buffer_dtype", shape.dtype.to_string()),
        ];
        terms.extend_from_slice(&options.terms);
        let window = match group.bench_hooks {
            Some(bench_hooks) => bench_hooks.window(&group.protocol, words.end())?,
            None => first_contact::connect(group, bootstrap, words.end(), &terms)?,
        };
        let period = group
            .settings()
            .check
            .filter(|_| group.bench_hooks.is_none());
        let checker = period.map(|period| Checker::new(period, &window, bootstrap));
        let checker = checker.transpose()?;
        let mut hardware = window.hardware();
        if window.path().transport == Transport::Messages && hardware.sms > 2 * NCCL_SMS {
            hardware.sms -= NCCL_SMS;
        }
        let buffers = Buffers {
            addresses: window.buffers().into(),
            rank: group.rank(),
            capacity,
            staging: staging.as_ref().map_or(0, StagingBorrower::address),
            zeros: 0,
            addend: 0,
        };
        Ok(Self {
            state: Mutex::new(State {
                plans: Plans::new(hardware, group),
                fusion: Fusion::new(group.gemm_choice()),
                executor,
                pending_staging: None,
            }),
            scale_table: words.scale_table(&window, &buffers)?,
            buffers,
            is_pending: AtomicBool::new(false),
            is_in_a_graph: AtomicBool::new(false),
            shape: Mutex::new(shape),
            lanes,
            turns,
            staging,
            growing: None,
            words,
            account: Account::default(),
            checker,
            window,
            hardware,
            group: group.clone(),
        })
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// What counts its calls.
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// How the ranks reach each other.
    pub fn path(&self) -> &Path {
        self.window.path()
    }

    /// What its plans are made for. All ranks have the same.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// Whether a graph's replay may overwrite the buffer, with no call on this engine.
    pub fn is_in_a_graph(&self) -> bool {
        self.is_in_a_graph.load(SeqCst)
    }

    /// The SMs that a GEMM may use, or 0 for all.
    pub fn gemm_sms(&self) -> usize {
        let (usable, all) = (self.hardware.sms, self.group.device().info().sms);
        if usable < all { usable } else { 0 }
    }

    /// Surrounds all of a call, from its first check on. If that ends with an error or a panic, the
    /// call counts as refused, and this rank's next call pairs only with those of peers that have
    /// refused as many. Nested guards count once.
    pub fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let skipped_before = self.window.total_skipped();
        on_error(call, |error| {
            if self.window.total_skipped() == skipped_before {
                self.count_refused(1, &error.to_string());
            }
            error
        })
    }

    /// Counts `calls` that a binding has refused before they came here.
    pub fn count_refused(&self, calls: u64, reason: &str) {
        self.window.skip(calls, reason);
    }

    /// Queues a call on `stream`. Returns false if it was empty, and so queued nothing.
    pub fn run(&self, request: &Request, gemm: Option<&dyn Gemm>, stream: Stream) -> Result<bool> {
        self.run_on(&self.whole_buffer(), request, Beside::Nothing, gemm, stream)
    }

    /// As [`run`](Self::run), on `view` of the engine's memory.
    fn run_on(
        &self,
        view: &View,
        request: &Request,
        beside: Beside,
        gemm: Option<&dyn Gemm>,
        stream: Stream,
    ) -> Result<bool> {
        let (sources, side_work) = match beside {
            Beside::Nothing => (&[][..], None),
            Beside::Queued { after } => (after, None),
            Beside::Work(work) => (&[][..], Some(work)),
        };
        self.guard(|| {
            let Some(mut call) = self.prepare(request, view, stream)? else {
                // A peer whose call is not empty must not pair it with this rank's next.
                self.count_refused(1, "it was empty");
                return Ok(false);
            };
            let mut state = lock(&self.state);
            self.check_idle()?;
            let space = self.borrow_staging(&call, stream);
            if let Some(space) = &space {
                call.buffers.staging = space.memory.address();
            }
            let check = self.admit_to_check(&mut call)?;
            let planned = self.plan(&mut state, &call, gemm)?;
            let execution = Execution {
                side_work,
                ..self.execution(&call, &planned, gemm)
            };

            let turns = match &space {
                Some(space) => self.turns_of_sum(space, stream, call.capture)?,
                None if self.growing.is_none() && planned.fused.is_none() => [None, None],
                None => [None, Some(self.turns.take(stream, call.capture)?)],
            };
            (check.iter()).try_for_each(|check| check.before(&execution, stream))?;
            state.executor.begin(&execution, sources, stream)?;
            let finished = (state.executor.finish(&execution, stream))
                .and_then(|()| check.map_or(Ok(()), |check| check.after(&execution, stream)));
            end_turns(turns, stream).map_err(|error| execution.fail(&error))?;
            finished.and_then(|()| self.check_finished()).map(|()| true)
        })
    }

    /// The call's part in the check in flight, if that is on.
    fn admit_to_check(&self, call: &mut Call) -> Result<Option<Check>> {
        let admit = |checker: &Arc<Checker>| checker.admit(call, &self.group.check_memory);
        self.checker.as_ref().map_or(Ok(None), admit)
    }

    /// One of the group's staging spaces, if the call is a sum on a fixed buffer.
    fn borrow_staging(&self, call: &Call, stream: Stream) -> Option<Arc<Staging>> {
        let (borrower, sums) = (self.staging.as_ref()?, call.problem.operation.reduces());
        sums.then(|| borrower.borrow(stream, call.capture))
    }

    /// Makes `stream` wait for the latest sum in `space`, and for the engine's latest.
    fn turns_of_sum<'a>(
        &'a self,
        space: &'a Staging,
        stream: Stream,
        capture: Option<u64>,
    ) -> Result<[Option<Turn<'a>>; 2]> {
        let borrower = self.staging.as_ref().expect("it has borrowed the space");
        let own = borrower.object_turn(&self.turns, stream, capture)?;
        Ok([Some(space.turns.take(stream, capture)?), own])
    }

    /// An error if the buffer is in use by a call that has been begun and not finished.
    pub(crate) fn check_idle(&self) -> Result<()> {
        ensure!(
            !self.is_pending.load(SeqCst),
            "the object has begun a collective, which must be finished first"
        );
        Ok(())
    }

    /// Checks a request, and gives it its memory. `None` if it is empty.
    fn prepare<'a>(
        &self,
        request: &Request<'a>,
        view: &View,
        stream: Stream,
    ) -> Result<Option<Call<'a>>> {
        self.window.check()?;
        let capture = self.group.device().capture_of(stream)?;
        if capture.is_some() {
            self.is_in_a_graph.store(true, SeqCst);
        }
        let reserve = |operation: Operation, travels: &BufferShape, private| {
            if view.reserved_for.is_some() && private == PrivateBytes::default() {
                ensure!(
                    view.buffers.staging != 0 || !operation.reduces(),
                    "the memory was not reserved for a sum"
                );
                view.buffers.capacity.check("what travels", travels)?;
                return Ok(view.buffers.clone());
            }
            if let Some(growing) = &self.growing {
                let describe = || format!("{operation} of {travels}{}", request.label);
                let capacity = growth::capacity_for(travels, self.group.ranks())?;
                let PrivateBytes { zeros, addend } = private;
                let staging = usize::from(operation.reduces()) * capacity.bytes;
                let needs = (capacity, [staging, zeros, addend]);
                return self.grow_to_fit(&mut lock(growing), needs, describe, stream, capture);
            }
            ensure!(
                self.staging.is_some() || !operation.reduces(),
                "the object was built for all-gather, not for reduce-scatter"
            );
            ensure!(
                private == PrivateBytes::default(),
                "only an engine that grows can add to a sum, or apply GELU to it"
            );
            self.buffers.capacity.check("what travels", travels)?;
            Ok(self.buffers.clone())
        };
        let context = Context {
            rank: self.group.rank(),
            ranks: self.group.ranks(),
            device: self.group.device().info().id,
            transport: self.path().transport,
            capture,
            buffers: view.buffers,
            shape: view.shape,
            reserve: &reserve,
            names: request.names,
            label: request.label,
        };
        context.check(&request.work)
    }

    fn plan(&self, state: &mut State, call: &Call, gemm: Option<&dyn Gemm>) -> Result<Planned> {
        let mut problem = call.problem;
        if problem.operation.sends_products() && problem.tail_basis == TailBasis::OwnGemm {
            // An object nearly always serves GEMMs of one contracted width, so that of the first rank to
            // call it stands for all ranks and all later calls.
            let first = self.window.first_proposal(problem.k_bytes() as u64);
            let k_bytes = first.and_then(|k_bytes| k_bytes.try_into().ok());
            problem.tail_basis = k_bytes.map_or(TailBasis::AssumeLinkBound, TailBasis::KBytes);
        }
        (state.fusion).plan(&mut state.plans, call, problem, gemm, &self.window)
    }

    fn execution<'a>(
        &'a self,
        call: &'a Call,
        planned: &'a Planned,
        gemm: Option<&'a dyn Gemm>,
    ) -> Execution<'a> {
        Execution {
            call,
            plan: &planned.plan,
            gemm,
            fused: planned.fused,
            side_work: None,
            sms: self.gemm_sms(),
            lanes: &self.lanes,
            window: &self.window,
            words: self.words,
            settings: self.group.settings(),
            account: &self.account,
        }
    }

    /// On the host device a call may have run by the time that it has been queued.
    fn check_finished(&self) -> Result<()> {
        match self.group.device().info().kind {
            DeviceKind::Host => self.window.check(),
            _ => Ok(()),
        }
    }
}

impl Drop for Engine {
    /// Graphs and the caller's own kernels use the buffer too, so it waits for the whole device. The
    /// watchdog still runs, and bounds that wait.
    fn drop(&mut self) {
        let _ = self.group.protocol.drain();
    }
}

fn end_turns(turns: [Option<Turn>; 2], stream: Stream) -> Result<()> {
    let mut taken = turns.into_iter().flatten();
    taken.try_for_each(|turn| turn.end(stream))
}

impl AsRef<Engine> for crate::Core {
    fn as_ref(&self) -> &Engine {
        &self.engine
    }
}
