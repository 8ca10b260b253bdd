//! Queues each kind of step.
//!
//! Each `SAFETY` comment here gives what is checked of the addresses. That no other step or rank
//! uses them meanwhile is the plan's doing; the [parent module](super) says how far that is checked.

use te_overlap_device::{CompareScales, Error, Event, FoldMax, Sum};
use te_overlap_device::{Reach, Result, SignalOp, Stream};
use te_overlap_fused::{FusedLaunch, Pass};
use te_overlap_gemm::{Gemm, RawOperands, Tensor};
use te_overlap_plan::{Action, Effect, Region};
use te_overlap_plan::{Space, StepId, Transport};
use te_overlap_userbuffers::{CallId, OnFailure, UNEQUAL_SCALES};

use super::execution::{Execution, SideWork};
use crate::process::Entry;
use crate::request::{Piece, Pieces};

/// In a plan that sends products, the first GEMM comes straight after the start.
const FIRST_GEMM: StepId = 1;

/// What a call keeps from one step to the next.
///
/// The caller's GEMM may refuse its operands. The call then still makes the handshake, so that the
/// ranks stay in step, and ends with that error.
pub(super) struct CallState {
    pub next_step: StepId,
    /// The call runs beside the work on the caller's stream, which thus cannot be its main lane.
    pub is_beside_stream: bool,
    id: CallId,
    /// Where the call is to be counted, unless it is the library's own.
    pub entry: Option<Entry>,
    gemms_queued: usize,
    pub refusal: Option<Error>,
}

impl CallState {
    /// Numbers the call, and gives it its signature.
    pub fn new(execution: &Execution, is_beside_stream: bool) -> Self {
        let call = execution.call;
        let mut terms = call.terms();
        terms.push(execution.plan.schedule.tail_rows());
        let (window, is_fused) = (execution.window, execution.fused.is_some());
        let id = window.begin(&terms, call.capture, || call.to_string());
        let enter = || (execution.account).enter(window, id, &call.problem, is_fused);
        Self {
            next_step: 0,
            is_beside_stream,
            id,
            entry: execution.is_users().then(enter),
            gemms_queued: 0,
            refusal: None,
        }
    }
}

/// Queues consecutive steps of one call.
pub(super) struct StepQueue<'a> {
    pub execution: &'a Execution<'a>,
    pub state: &'a mut CallState,
    /// Room to build signals in.
    pub signal_ops: &'a mut Vec<SignalOp>,
    /// The fused GEMM, between its two launches.
    pub launched: Option<FusedLaunch>,
    /// What the first wait for its tiles is to follow.
    pub fused_start: Option<&'a Event>,
}

impl StepQueue<'_> {
    /// Queues one step. After an error the ranks cannot stay in step.
    pub fn push(&mut self, step: StepId, action: &Action, stream: Stream) -> Result<()> {
        let (execution, window, id) = (self.execution, self.execution.window, self.state.id);
        let progress = || execution.words.progress(window);
        match action {
            _ if self.is_withheld(action) => Ok(()),
            Action::Start | Action::Finish => Ok(()),
            Action::Yield => {
                let transfers = execution.lanes.for_transfers();
                self.queue_side_work(|work| work.queue_rest(stream, &transfers));
                Ok(())
            }
            Action::Signal {
                phase,
                distances,
                lowered,
            } => {
                let distances = [distances.clone(), lowered.clone()];
                // SAFETY: `check_bounds` has found a peer at each distance, so the flags are the window's.
                unsafe { window.signal(id, *phase, distances, self.signal_ops, stream) }
            }
            Action::Copy { copies } => execution.copy(copies, stream),
            Action::Multicast { rows } => execution.multicast(rows.clone(), stream),
            Action::Exchange {
                distance,
                send,
                receive,
            } => {
                let (send, receive) = (execution.locate(send)?, execution.locate(receive)?);
                // SAFETY: both ranges have been located, and `check_bounds` has found a peer at the distance.
                unsafe { window.exchange(id, *distance, send, receive, stream) }
            }
            Action::Gemm { input, output } => self.piece(step, input, output, stream),
            Action::Fused { sum, .. } => {
                let launch = self.launched.insert(execution.fused_launch(sum.as_ref())?);
                execution.queue_fused(launch, Pass::First(self.fused_start), stream)
            }
            Action::SetReadyFlag { input_chunk } => {
                execution.tell_kernel(progress().set_ready_flag(*input_chunk), stream)
            }
            Action::AwaitTiles { tile_group, .. } => {
                if let Some(start) = self.fused_start.take() {
                    execution.device().wait(stream, start, Reach::Local)?;
                }
                execution.tell_kernel(progress().await_tiles(*tile_group), stream)
            }
            Action::RetryLaunch(_) => {
                let launch = self.launched.take().ok_or_else(no_gemm)?;
                execution.queue_fused(&launch, Pass::Retry, stream)
            }
            Action::SideGemm => {
                self.queue_side_work(|work| work.queue_first(stream));
                self.gemm(step, Pieces::whole, stream)
            }
            Action::Sum {
                own,
                others,
                output,
            } => self.sum(own, others, output, stream),
            Action::CompareScales => self.compare_scales(stream),
            Action::Add { addend, output } => self.add(addend, output, stream),
            Action::Activate { .. } => self.activate(stream),
        }
    }

    /// Side work that fails counts as a GEMM that refuses its operands.
    fn queue_side_work(&mut self, queue: impl FnOnce(&dyn SideWork) -> Result<()>) {
        if let (Some(work), None) = (self.execution.side_work, &self.state.refusal) {
            self.state.refusal = queue(work).err();
        }
    }

    /// Without its products a sum has no data to move, and keeps only the steps that peers wait for.
    fn is_withheld(&self, action: &Action) -> bool {
        let problem = &self.execution.plan.problem;
        self.state.refusal.is_some()
            && problem.operation.sends_products()
            && !action.effects(problem).iter().any(Effect::synchronises)
    }

    fn sum(&self, own: &Region, others: &Region, output: &Region, stream: Stream) -> Result<()> {
        if own.rows.is_empty() {
            return Ok(());
        }
        let (execution, problem) = (self.execution, &self.execution.plan.problem);
        let (call, slots) = (execution.call, problem.slots());
        let bytes = own.rows.len() * problem.row_bytes;
        let count = bytes / call.dtype.size();
        let last_part = others.with_rows(slots.in_block(problem.ranks - 1, &others.rows));
        execution.locate_sized(&last_part, bytes)?;
        let sum = Sum {
            ranks: problem.ranks,
            rank: problem.rank,
            own: execution.locate_sized(own, bytes)?,
            others: execution.locate_sized(others, bytes)?,
            stride: slots.block() * problem.row_bytes,
            count,
            input_type: call.dtype,
            scales: match problem.scales_parts() {
                true => execution.words.scales(execution.window, problem.rank),
                false => 0,
            },
            // A GEMM's result has the scale that it was multiplied by, and a buffer the inverse.
            invert_scales: problem.operation.sends_products(),
            output: execution.locate_sized(output, count * call.sum_type.size())?,
            output_type: call.sum_type,
        };
        // SAFETY: the output, this rank's part and the first and last of the others have been located
        // with `count` elements. The rest lie between those two. The window has a scale for each rank.
        unsafe { execution.device().launch(&sum, stream) }
    }

    fn compare_scales(&self, stream: Stream) -> Result<()> {
        let (window, problem) = (self.execution.window, &self.execution.plan.problem);
        // A rank with neither rows nor columns need have no scale.
        if self.execution.call.memory.scale.is_empty() {
            return Ok(());
        }
        let own = Region::new(problem.rank, Space::Scale, 0..1);
        let narrow = |ranks: usize| u32::try_from(ranks).unwrap_or(u32::MAX);
        // No copy reaches a benchmark's table.
        let is_checked = window.has_real_peers();
        let compare = CompareScales {
            own: self.execution.locate_sized(&own, size_of::<f32>())?,
            table: self.execution.words.scales(window, problem.rank),
            count: narrow(problem.scale_owners().end),
            rank: narrow(problem.rank),
            alarm: window.alarm_word(),
            code: if is_checked { UNEQUAL_SCALES } else { 0 },
            // Nothing turns the result into NaN then, so nothing may read it before the abort.
            holds_stream: is_checked && self.execution.settings.on_failure == OnFailure::Abort,
        };
        // SAFETY: this rank's scale has been located. The window has the alarm, and a scale for each rank.
        unsafe { self.execution.device().launch(&compare, stream) }
    }

    fn add(&self, addend: &Region, output: &Region, stream: Stream) -> Result<()> {
        if output.rows.is_empty() {
            return Ok(());
        }
        let (execution, dtype) = (self.execution, self.execution.call.sum_type);
        let output = execution.locate(output)?;
        // As a sum over two ranks, of which the output is the first.
        let sum = Sum {
            ranks: 2,
            rank: 0,
            own: output.start,
            others: execution.locate_sized(addend, output.len())?,
            stride: 0,
            count: output.len() / dtype.size(),
            input_type: dtype,
            scales: 0,
            invert_scales: false,
            output: output.start,
            output_type: dtype,
        };
        // SAFETY: both have been located, with one size.
        unsafe { execution.device().launch(&sum, stream) }
    }

    /// The request has D in the pool's first staging space, and the call may have been lent another.
    /// It has a gathered B in the buffer, and the plan may have gathered into the caller's copy.
    fn piece(&mut self, step: StepId, input: &Region, output: &Region, on: Stream) -> Result<()> {
        let staged = (output.space == Space::Staging).then(|| self.execution.locate(output));
        let staged = staged.transpose()?;
        let copied = (input.space == Space::Copy).then(|| self.execution.locate(input));
        let copied = copied.transpose()?;
        let cut = |all: &Pieces| {
            let mut piece = all.rows(&input.rows);
            if let Some(addresses) = copied {
                let b = &mut piece.operands.b;
                match b.rowwise.data {
                    0 => b.columnwise.data = addresses.start,
                    _ => b.rowwise.data = addresses.start,
                }
            }
            if let Some(addresses) = staged {
                piece.operands.d.rowwise.data = addresses.start;
            }
            piece
        };
        self.gemm(step, cut, on)
    }

    /// Queues the GEMM on the operands that `cut` takes from the call's.
    fn gemm(
        &mut self,
        step: StepId,
        cut: impl FnOnce(&Pieces) -> Piece,
        stream: Stream,
    ) -> Result<()> {
        let problem = &self.execution.plan.problem;
        let (gemm, all) = match (self.execution.gemm, self.execution.call.gemm.as_ref()) {
            _ if self.state.refusal.is_some() => return Ok(()),
            (Some(gemm), Some(all)) => (gemm, all),
            // A rank that has no columns of D only passes on its rows. A bulk call need have no GEMM.
            _ if problem.m == 0 => return Ok(()),
            _ => return Err(no_gemm()),
        };
        let Piece { operands, scales } = cut(all);
        if let Some(scales) = scales {
            // SAFETY: it reads B's scales, which have been counted. It writes to the object's room
            // for scales, which the grain has been chosen to fit, and which in this call only GEMM
            // steps use, all on one lane.
            unsafe { self.execution.device().launch(&scales, stream)? };
        }
        let outcome = self.multiply(gemm, operands, stream);
        self.state.gemms_queued += 1;
        let Err(refusal) = outcome else {
            return Ok(());
        };
        if problem.operation.sends_products() {
            // Peers must not sum garbage. Signals can warn them, if none has gone yet.
            if step > FIRST_GEMM || problem.transport == Transport::Messages {
                return Err(refusal);
            }
            self.state.id = self.execution.window.without_data(self.state.id);
        }
        self.state.refusal = Some(refusal);
        Ok(())
    }

    fn multiply(&self, gemm: &dyn Gemm, mut operands: RawOperands, stream: Stream) -> Result<()> {
        let (execution, into) = (self.execution, operands.d.amax);
        if self.state.gemms_queued == 0 || into == 0 || !operands.d.dtype.is_fp8() {
            return self.run_gemm(gemm, &operands, stream);
        }
        // Each GEMM overwrites its amax, so all but the first get another, which is then folded in.
        let from = execution.words.scratch(execution.window);
        operands.d.amax = from;
        self.run_gemm(gemm, &operands, stream)?;
        // SAFETY: one `f32` is D's. The other is the window's, and only GEMM steps use it, which
        // `check_bounds` has found all on one lane.
        unsafe { execution.device().launch(&FoldMax { into, from }, stream) }
    }

    fn run_gemm(&self, gemm: &dyn Gemm, operands: &RawOperands, stream: Stream) -> Result<()> {
        let device = self.execution.device().info().id;
        // SAFETY: they are rows of operands that the request has checked for this device, in the caller's
        // tensors or in memory that has been located.
        unsafe {
            let operands = operands.map(|tensor| Tensor::on_device(device, tensor));
            gemm.run_checked(&operands, self.execution.sms, stream)
        }
    }

    /// No peer needs its result, so a refusal concerns this rank alone.
    fn activate(&mut self, stream: Stream) -> Result<()> {
        let execution = self.execution;
        let both = execution.gemm.zip(execution.call.activation.as_ref());
        let (gemm, operands) = both.ok_or_else(no_gemm)?;
        self.state.refusal = self.run_gemm(gemm, operands, stream).err();
        Ok(())
    }
}

fn no_gemm() -> Error {
    Error::Invalid("the call has no GEMM".into())
}
