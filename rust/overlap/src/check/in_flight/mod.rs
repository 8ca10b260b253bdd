//! The *check in flight*: some of a job's own calls are made again, by NCCL and a library's GEMM.
//!
//! ```text
//! before the call   what the call may overwrite is copied, or multiplied: all on this rank alone
//! after it          NCCL exchanges the inputs, the results are made again, and a kernel compares
//! ```
//!
//! Nothing waits for a peer ahead of the call, and the CPU waits for nothing. So the call runs into the
//! same races as without the check, and a graph can capture both. The check writes only its own memory.
//!
//! Gathered rows and sums of given rows must have the same bits. A GEMM's results are compared within
//! their [rounding](rounding). On a difference the kernel holds the stream, and the watchdog fails the group.

mod findings;
mod gather;
mod product;
mod queue;
mod rounding;
mod scratch;
mod sum;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use te_overlap_device::{Error, Event, Result, Stream};
use te_overlap_userbuffers::{Bootstrap, Window, refuse};

use crate::executor::Execution;
use crate::request::{Call, Label};
use findings::Findings;
use queue::Queue;
pub(crate) use scratch::ScratchPool;
use scratch::{Layout, Scratch};

/// Checks one engine's calls.
pub(crate) struct Checker {
    period: NonZeroU64,
    eager_calls: AtomicU64,
    /// Carries the check's messages. Its buffer has the words that the kernels need.
    nccl: Window,
    findings: Arc<Findings>,
    /// Marks the end of what the caller has queued to fill the buffer.
    filled: Event,
}

/// The check of one call, with its memory. It queues nothing unless the call is marked.
pub(crate) struct Check {
    checker: Arc<Checker>,
    scratch: Arc<Scratch>,
    places: Places,
}

enum Places {
    Gather(gather::Places),
    Sum(sum::Places),
}

impl Checker {
    /// Checks one in every `period` of the calls on `window`. All ranks make it together.
    pub fn new(
        period: NonZeroU64,
        window: &Window,
        bootstrap: &mut dyn Bootstrap,
    ) -> Result<Arc<Self>> {
        let filled = window.group().device().create_event();
        let filled = filled.map_err(|error| refuse(bootstrap, error))?;
        let nccl = window.connect_by_nccl(bootstrap, queue::WORDS_BYTES);
        let lacking = |error| Error::Setup(format!("TE_OVERLAP_CHECK needs NCCL: {error}"));
        let nccl = nccl.map_err(|error| match error {
            Error::Unavailable(reason) => lacking(reason),
            other => other,
        })?;
        Ok(Arc::new(Self {
            period,
            eager_calls: AtomicU64::new(0),
            filled,
            nccl,
            findings: Findings::of(window),
        }))
    }

    /// Counts a call, and marks it if its turn has come. Every call holds the memory for its check, so
    /// that none is allocated late in a job or during a capture.
    pub fn admit(self: &Arc<Self>, call: &mut Call, pool: &ScratchPool) -> Result<Option<Check>> {
        if matches!(call.label, Label::Growth(_)) {
            return Ok(None);
        }
        let scratch = pool.borrow()?;
        let layout = &mut Layout::new(&scratch, call.capture.is_some());
        let places = match call.problem.operation.reduces() {
            true => Places::Sum(sum::Places::new(call, layout)?),
            false => Places::Gather(gather::Places::new(call, layout)?),
        };
        // A replay repeats the choice that its capture has made, so a graph has all its calls checked.
        call.is_checked =
            call.capture.is_some() || is_due(self.eager_calls.fetch_add(1, Relaxed), self.period);
        Ok(Some(Check {
            checker: self.clone(),
            scratch: scratch.clone(),
            places,
        }))
    }
}

impl Check {
    /// Queues what must come before the call. It involves no peer.
    pub fn before(&self, execution: &Execution, stream: Stream) -> Result<()> {
        if !execution.call.is_checked {
            return Ok(());
        }
        self.in_turn(execution, stream, |queue| {
            // SAFETY: the places were laid out for this call, and it is this check's turn to use them.
            unsafe {
                match &self.places {
                    Places::Gather(places) => places.before(queue),
                    Places::Sum(places) => places.before(queue),
                }
            }
        })
    }

    /// Queues the rest behind the call, on all ranks. An error fails the group.
    pub fn after(&self, execution: &Execution, stream: Stream) -> Result<()> {
        let (call, window) = (execution.call, execution.window);
        if !call.is_checked {
            return Ok(());
        }
        let queued = self.in_turn(execution, stream, |queue| {
            // SAFETY: as in `before`. The results are the call's, which has ended on this stream.
            unsafe {
                match &self.places {
                    Places::Gather(places) => places.after(queue)?,
                    Places::Sum(places) => places.after(queue)?,
                }
                (call.results.iter()).try_for_each(|it| window.poison_if_failed(it.clone(), stream))
            }
        });
        queued.map_err(|error| execution.fail(&error))?;
        execution.account.count_checked(call.capture, stream)
    }

    fn in_turn(
        &self,
        execution: &Execution,
        stream: Stream,
        work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<()> {
        let turn = self.scratch.turns.take(stream, execution.call.capture)?;
        let queued = work(&Queue::new(&self.checker, execution, stream));
        turn.end(stream).and(queued)
    }
}

/// Whether the call that follows so many `earlier` ones is checked. The first is, and then one in each
/// run of `period`. A fixed place in the run would meet the same few layers in every step.
fn is_due(earlier: u64, period: NonZeroU64) -> bool {
    let (run, mut hasher) = (earlier / period, DefaultHasher::new());
    run.hash(&mut hasher);
    let place = if run == 0 {
        0
    } else {
        hasher.finish() % period
    };
    earlier % period == place
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn one_call_in_each_run_is_due_and_every_layer_gets_its_turn() {
        let (period, layers) = (NonZeroU64::new(100).unwrap(), 20);
        let due = Vec::from_iter((0..20_000).filter(|&earlier| is_due(earlier, period)));
        assert_eq!(due[0], 0);
        assert!(due.iter().map(|call| call / 100).eq(0..200));
        let checked_layers = BTreeSet::from_iter(due.iter().map(|call| call % layers));
        assert_eq!(checked_layers.len() as u64, layers);
        assert!((0..10).all(|earlier| is_due(earlier, NonZeroU64::MIN)));
    }
}
