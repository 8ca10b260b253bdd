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

use te_overlap_device::{Device, Error, Event, Reach, Result, SignalOp, Stream};
use te_overlap_plan::Action;

use events::StepEvents;
pub(crate) use execution::Execution;
pub use execution::SideWork;
pub(crate) use fusion::{Fusion, Planned};
pub(crate) use lanes::{Lanes, SideStreams};
pub(crate) use plans::Plans;
use steps::{CallState, StepQueue};

use crate::errors::on_error;

/// Queues one engine's calls, one at a time. It keeps what they reuse, so that only the first allocates.
pub(crate) struct Executor {
    events: StepEvents,
    /// Orders the main lane with the caller's streams.
    hand_over: Event,
    /// Marks the start of a fused GEMM that is being captured.
    fused_start: Event,
    signal_ops: Vec<SignalOp>,
    begun: Option<CallState>,
}

impl Executor {
    pub fn new(device: &dyn Device) -> Result<Self> {
        Ok(Self {
            events: StepEvents::default(),
            hand_over: device.create_event()?,
            fused_start: device.create_event()?,
            signal_ops: Vec::new(),
            begun: None,
        })
    }

    /// Queues a call's steps up to its yield, or all of them if it has none. They follow the work on
    /// `sources`, or on `stream` if there are none.
    pub fn begin(
        &mut self,
        execution: &Execution,
        sources: &[Stream],
        stream: Stream,
    ) -> Result<()> {
        let (device, is_beside_stream) = (execution.device(), !sources.is_empty());
        self.events.prepare(device, execution.plan)?;
        let main = execution.lanes.main(stream, is_beside_stream);
        if !is_beside_stream {
            self.order(device, stream, main)?;
        }
        for &source in sources {
            // A capture cannot depend on a stream that is no part of it.
            let usable = device.capture_of(source)? == execution.call.capture;
            self.order(device, if usable { source } else { stream }, main)?;
        }
        let mut begun = CallState::new(execution, is_beside_stream);
        or_fail_group(execution, || self.queue_steps(execution, &mut begun, main))?;
        self.begun = Some(begun);
        Ok(())
    }

    /// Queues the rest of the call that has begun, and makes `stream` wait for it. A GEMM that has
    /// refused its operands gives its error here.
    pub fn finish(&mut self, execution: &Execution, stream: Stream) -> Result<()> {
        let mut begun = self.begun.take().expect("a call has begun");
        let main = execution.lanes.main(stream, begun.is_beside_stream);
        or_fail_group(execution, || {
            self.queue_steps(execution, &mut begun, main)?;
            let has_results = begun.refusal.is_none();
            if let (Some(swiglu), None) = (&execution.call.swiglu, execution.fused) {
                // SAFETY: its maker has vouched for its tensors, and the main lane has had all GEMMs.
                unsafe { execution.device().launch(swiglu, main)? };
            }
            for result in execution.call.results.iter().filter(|_| has_results) {
                // SAFETY: a result is the extent of one of the call's tensors, and the main lane has
                // joined all others, after every peer has closed.
                unsafe { execution.window.poison_if_failed(result.clone(), main)? };
            }
            self.order(execution.device(), main, stream)
        })?;
        begun.refusal.map_or(Ok(()), Err)?;
        let count = |entry| (execution.account).count(entry, execution.call.capture, stream);
        begun.entry.map_or(Ok(()), count)
    }

    /// Queues steps until one yields, or the plan ends.
    fn queue_steps(
        &mut self,
        execution: &Execution,
        state: &mut CallState,
        main: Stream,
    ) -> Result<()> {
        let (plan, streams) = (execution.plan, execution.lanes.streams(main));
        let mut queue = StepQueue {
            execution,
            state,
            signal_ops: &mut self.signal_ops,
            launched: None,
            fused_start: (plan.problem.needs_start_event()).then_some(&self.fused_start),
        };
        for (id, step) in plan.steps.iter().enumerate().skip(queue.state.next_step) {
            queue.state.next_step = id + 1;
            (self.events).await_predecessors(execution.device(), plan, step, &streams)?;
            queue.push(id, &step.action, streams[step.lane as usize])?;
            self.events.mark_queued(id, step);
            if step.action == Action::Yield {
                break;
            }
        }
        Ok(())
    }

    fn order(&self, device: &dyn Device, first: Stream, then: Stream) -> Result<()> {
        if first.raw() == then.raw() {
            return Ok(());
        }
        device.record(&self.hand_over, first, Reach::Local)?;
        device.wait(then, &self.hand_over, Reach::Local)
    }
}

/// Peers would wait for ever for the rest of a call, so an error or a panic in `queue` fails the group.
fn or_fail_group(execution: &Execution, queue: impl FnOnce() -> Result<()>) -> Result<()> {
    on_error(queue, |error: Error| execution.fail(&error))
}
