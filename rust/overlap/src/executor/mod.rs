//! The one place that turns a plan's steps into work on a device.
//!
//! # What the `unsafe` code rests on
//!
//! - **Bounds**, in every build. `plans` admits no plan whose declared effects leave its problem's
//!   spaces or name a flag or a peer that is not there, and `memory` compares each region with the
//!   true size of the call's memory as it turns it into addresses. A benchmark's plans get the
//!   first check only in debug builds: its `unsafe` hooks vouch for them.
//! - **No races between steps or ranks.** Release builds trust the planners for this. Their plans
//!   pass the verifier in the tests, and debug builds verify each plan before they first run it.
//! - **Ranks make the same call.** One that does not raises other values, which pass no wait.
//! - **The caller's tensors** last until the work has run, as `Tensor` promises. The request has
//!   refused matrices, biases and scales that lie where the collective writes. Nothing checks
//!   whether the caller's tensors overlap each other: such a race leaves unspecified values, and
//!   does no other harm.

// A new kind of step must not compile until every match says what to do with it.
#![warn(
    clippy::wildcard_enum_match_arm,
    clippy::match_wildcard_for_single_variants
)]

mod copy_steps;
mod events;
mod execution;
mod fused_steps;
mod fusion;
mod lanes;
mod memory;
mod plans;
mod steps;

use std::sync::Arc;

use te_overlap_device::{Device, Error, Event, Reach, Result, SignalOp, Stream};
use te_overlap_userbuffers::Turns;

use events::StepEvents;
pub(crate) use execution::Execution;
pub(crate) use fusion::{Fusion, Planned};
pub(crate) use lanes::Lanes;
pub(crate) use plans::Plans;
use steps::StepQueue;

use crate::errors::on_error;

/// What an object's calls reuse, so that only the first allocates.
pub(crate) struct Executor {
    events: StepEvents,
    /// Orders the main lane with the caller's streams.
    hand_over: Event,
    /// For serial calls, and for those with the fused GEMM, which share its words. Calls that borrow
    /// a staging space take turns there instead.
    turns: Turns,
    /// Marks the start of a fused GEMM that is being captured.
    fused_start: Event,
    signal_ops: Vec<SignalOp>,
}

impl Executor {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        Ok(Self {
            events: StepEvents::default(),
            hand_over: device.create_event()?,
            turns: Turns::new(device.clone())?,
            fused_start: device.create_event()?,
            signal_ops: Vec::new(),
        })
    }

    /// Queues a call after the work on `sources`, or on `stream` if there are none, and joins it to
    /// `stream`.
    pub fn run(&mut self, execution: &Execution, sources: &[Stream], stream: Stream) -> Result<()> {
        let (device, lanes) = (execution.device(), execution.lanes);
        self.events.prepare(device, execution.plan)?;
        let capture = execution.capture;
        let main = match lanes.own_main() {
            Some(own) => own,
            None if sources.is_empty() => stream,
            // The call is to run beside the work on `stream`. It has no sum, so that lane is free.
            None => lanes.sum.stream(),
        };
        if sources.is_empty() {
            self.order(device, stream, main)?;
        }
        for &source in sources {
            // A capture cannot depend on a stream that is no part of it.
            let usable = device.capture_of(source)? == capture;
            self.order(device, if usable { source } else { stream }, main)?;
        }
        let loan_turn = (execution.loan.map(|loan| loan.take_turn(main, capture))).transpose()?;
        let needs_turn = execution.is_serial || execution.fused.is_some();
        let own_turn = (needs_turn && loan_turn.is_none())
            .then(|| self.turns.take(main, capture))
            .transpose()?;

        let mut signal_ops = std::mem::take(&mut self.signal_ops);
        let queue_all = || {
            let queue = StepQueue::begin(execution, &self.fused_start, &mut signal_ops);
            let refusal = queue_steps(execution, &self.events, queue, main)?;
            for result in execution
                .call
                .results()
                .iter()
                .filter(|_| refusal.is_none())
            {
                // SAFETY: a result is the extent of one of the call's tensors, and the main lane has
                // joined all others, after every peer has closed.
                unsafe { execution.window.poison_if_failed(result.clone(), main)? };
            }
            loan_turn.map_or(Ok(()), |turn| turn.end(main))?;
            own_turn.map_or(Ok(()), |turn| turn.end(main))?;
            self.order(device, main, stream).map(|()| refusal)
        };
        // Peers would wait for ever for the rest of a call.
        let refusal = on_error(queue_all, |error| execution.fail(&error))?;
        self.signal_ops = signal_ops;
        refusal.map_or(Ok(()), Err)
    }

    fn order(&self, device: &dyn Device, first: Stream, then: Stream) -> Result<()> {
        if first.raw() == then.raw() {
            return Ok(());
        }
        device.record(&self.hand_over, first, Reach::Local)?;
        device.wait(then, &self.hand_over, Reach::Local)
    }
}

/// Returns the error of a GEMM that has refused its operands.
fn queue_steps(
    execution: &Execution,
    events: &StepEvents,
    mut queue: StepQueue,
    main: Stream,
) -> Result<Option<Error>> {
    let (plan, streams) = (execution.plan, execution.lanes.streams(main));
    let mut order = events.order(execution.device(), plan, streams);
    for (id, step) in plan.steps.iter().enumerate() {
        order.await_predecessors(step)?;
        queue.push(id, &step.action, streams[step.lane as usize])?;
        order.mark_queued(id, step);
    }
    Ok(queue.end())
}
