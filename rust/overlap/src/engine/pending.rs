//! A collective that has been begun, and whose end is queued later.

use std::sync::Arc;

use te_overlap_device::{Error, Result, Stream, ensure, lock};

use super::{Engine, Label, Request, Work, check_may_grow};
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
    begun: Option<(Call<'a>, Planned)>,
    stream: Stream<'a>,
}

impl Engine {
    /// Queues a bulk collective that has no GEMM, up to its plan's yield.
    pub fn begin<'a>(self: &Arc<Self>, work: Work<'a>, stream: Stream<'a>) -> Result<Pending<'a>> {
        self.guard(|| {
            let is_bulk = matches!(work, Work::Gather(None) | Work::Scatter(None, _));
            ensure!(is_bulk, "only a collective with no GEMM can be begun");
            // A peer that makes the whole call at once would wait for this rank's finish.
            let label = Label::Text("begun, and finished later");
            let call = self.check(
                &Request {
                    label,
                    ..work.into()
                },
                stream,
            )?;
            let mut call = call.expect("a buffer is never empty");
            let mut state = self.idle_state()?;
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
            }
            let planned = self.plan(&mut state, &call, None)?;
            (state.executor).begin(&self.execution(&call, &planned, None), &[], stream)?;
            Ok(Pending {
                engine: self.clone(),
                begun: Some((call, planned)),
                stream,
            })
        })
    }
}

impl Pending<'_> {
    /// Queues the rest of the collective. Later work on its stream follows it, and sees its result.
    ///
    /// A collective that was begun in a graph's capture must be finished in the same capture, and one
    /// that was begun outside must be finished outside.
    pub fn finish(mut self) -> Result<()> {
        self.finish_once()
    }

    fn finish_once(&mut self) -> Result<()> {
        let (engine, Some((call, planned))) = (&self.engine, self.begun.take()) else {
            return Ok(());
        };
        let executor = &mut lock(&engine.state).executor;
        let execution = engine.execution(&call, &planned, None);
        let fault = match (call.capture, engine.group.device().capture_of(self.stream)) {
            (begun_in, Ok(now_in)) if begun_in == now_in => {
                executor.finish(&execution, self.stream)?;
                return engine.check_finished();
            }
            // The peers are in the call, so it ends outside the capture, on the object's own streams.
            (None, _) => {
                executor.finish(&execution, engine.streams()[0])?;
                "before a graph's capture, and so cannot be finished in it"
            }
            // A capture that ends with streams unjoined gives no graph, so none of the call will run.
            (Some(_), _) => {
                executor.abandon();
                "in a graph's capture, which has ended before it was finished"
            }
        };
        Err(Error::Invalid(format!(
            "the {} was begun {fault}",
            call.problem.operation
        )))
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.finish_once() {
            log::info!(
                "{}: a dropped collective: {error}",
                self.engine.window.name()
            );
        }
    }
}
