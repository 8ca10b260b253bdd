//! A collective that has been begun, and whose end is queued later.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use te_overlap_device::{Result, Stream, ensure, lock};

use super::{Engine, Label, Work, check_may_grow, end_turns};
use crate::check::in_flight::Check;
use crate::executor::Planned;
use crate::request::Call;

/// A collective whose transfers have been queued, and that nothing waits for yet.
///
/// Until it is [finished](Self::finish), work on its stream runs beside the transfers and must not
/// touch the buffer, and its object refuses all other calls. Other objects may be called. All ranks
/// must begin, call and finish in the same order. Dropping it finishes it.
#[must_use = "dropping it finishes the collective at once"]
pub struct Pending<'a> {
    engine: Arc<Engine>,
    /// `None` once it has been finished.
    begun: Option<(Call<'a>, Planned, Option<Check>)>,
    stream: Stream<'a>,
}

impl Engine {
    /// Queues a bulk collective that has no GEMM, up to its plan's yield.
    pub fn begin<'a>(self: &Arc<Self>, work: Work<'a>, stream: Stream<'a>) -> Result<Pending<'a>> {
        self.guard(|| {
            let is_bulk = matches!(work, Work::AllGather(None) | Work::ReduceScatter(None, _));
            ensure!(is_bulk, "only a collective with no GEMM can be begun");
            // A peer that makes the whole call at once would wait for this rank's finish.
            let request = work.labelled(Label::Text("in two parts"));
            let call = self.prepare(&request, &self.whole_buffer(), stream)?;
            let mut call = call.expect("a buffer is never empty");
            let mut state = lock(&self.state);
            self.check_idle()?;
            if call.problem.operation.reduces() {
                let staging = match &mut state.pending_staging {
                    Some(staging) => staging,
                    none => {
                        let bytes = call.buffers.capacity.bytes;
                        check_may_grow(bytes, call.capture.is_some())?;
                        none.insert(self.group.device().allocate_unzeroed(bytes)?)
                    }
                };
                call.buffers.staging = staging.address();
                self.order_among_sums(&call, stream)?;
            }
            let check = self.admit_to_check(&mut call)?;
            let planned = self.plan(&mut state, &call, None)?;
            let execution = self.execution(&call, &planned, None);
            (check.iter()).try_for_each(|check| check.before(&execution, stream))?;
            state.executor.begin(&execution, &[], stream)?;
            self.is_pending.store(true, SeqCst);
            Ok(Pending {
                engine: self.clone(),
                begun: Some((call, planned, check)),
                stream,
            })
        })
    }

    /// An object's sums follow each other on any streams. A begun sum cannot hold a turn from its begin
    /// to its finish, so it takes an empty turn at each.
    fn order_among_sums(&self, call: &Call, stream: Stream) -> Result<()> {
        match self.borrow_staging(call, stream) {
            Some(space) => end_turns(self.turns_of_sum(&space, stream, call.capture)?, stream),
            None => Ok(()),
        }
    }
}

impl Pending<'_> {
    /// Queues the rest of the collective. Later work on its stream follows it, and sees its result.
    ///
    /// A collective that was begun in a graph's capture must be finished in the same capture, and one
    /// that was begun outside must be finished outside. Otherwise the group fails.
    pub fn finish(mut self) -> Result<()> {
        self.finish_once()
    }

    fn finish_once(&mut self) -> Result<()> {
        let (engine, Some((call, planned, check))) = (&self.engine, self.begun.take()) else {
            return Ok(());
        };
        let (executor, stream) = (&mut lock(&engine.state).executor, self.stream);
        let execution = engine.execution(&call, &planned, None);
        engine.is_pending.store(false, SeqCst);
        let mut queue_rest = || {
            ensure!(
                engine.group.device().capture_of(stream)? == call.capture,
                "a graph's capture has started or ended between its begin and its finish"
            );
            executor.finish(&execution, stream)?;
            (check.iter()).try_for_each(|check| check.after(&execution, stream))?;
            engine.order_among_sums(&call, stream)
        };
        queue_rest().map_err(|error| execution.fail(&error))?;
        engine.check_finished()
    }
}

impl Drop for Pending<'_> {
    /// An error here has failed the group, which reports it.
    fn drop(&mut self) {
        let _ = self.finish_once();
    }
}
