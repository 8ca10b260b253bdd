//! Records the work of streams in place of running it, and keeps CUDA's rules for that.
//!
//! Each stream in a capture has a *lane*, a number. The stream that began the capture has lane 0.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::worker::Point;
use crate::error::{Error, Result};
use crate::{ensure, lock};

pub(super) const ORIGIN: usize = 0;

/// The point that an event marks outside captures. Replays can await it and move it.
pub(super) type EventPoint = Arc<Mutex<Point>>;

/// What a stream was told to do.
pub(super) enum Action {
    /// A copy, signals or a kernel.
    Run(Arc<dyn Fn() + Send + Sync>),
    /// An event was recorded with [`Reach::Local`](crate::Reach::Local).
    Mark,
    /// Waits for the `Mark` with this index among the steps.
    AwaitMark(usize),
    /// An event was recorded with [`Reach::Replays`](crate::Reach::Replays).
    RecordEvent(EventPoint),
    /// An event was awaited with [`Reach::Replays`](crate::Reach::Replays).
    AwaitEvent(EventPoint),
}

pub(super) struct Step {
    pub lane: usize,
    pub action: Action,
}

/// What a capture has recorded, in the order in which it was queued.
pub(super) struct Recording {
    pub lanes: usize,
    pub steps: Vec<Step>,
}

impl Recording {
    /// Whether the end of lane 0 follows all work.
    fn is_joined(&self) -> bool {
        // Going backwards, a lane is joined from its last mark that a joined lane awaits.
        let mut joined = vec![false; self.lanes];
        let mut awaited = vec![false; self.steps.len()];
        joined[ORIGIN] = true;
        for (index, &Step { lane, ref action }) in self.steps.iter().enumerate().rev() {
            match *action {
                Action::Mark => joined[lane] |= awaited[index],
                Action::AwaitMark(mark) => awaited[mark] |= joined[lane],
                _ if !joined[lane] => return false,
                Action::Run(_) | Action::RecordEvent(_) | Action::AwaitEvent(_) => {}
            }
        }
        true
    }
}

/// What the streams in a capture share.
pub(super) struct Capture {
    pub id: u64,
    /// An error once a forbidden call has spoilt it: its streams then take no work until it has been
    /// ended. `None` from then on.
    state: Mutex<Option<Result<Recording>>>,
}

impl Capture {
    pub fn begin() -> Arc<Self> {
        static BEGUN: AtomicU64 = AtomicU64::new(0);
        let recording = Recording {
            lanes: 1,
            steps: Vec::new(),
        };
        Arc::new(Self {
            id: BEGUN.fetch_add(1, Relaxed) + 1,
            state: Mutex::new(Some(Ok(recording))),
        })
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).is_none()
    }

    /// Returns the lane of a stream that joins.
    pub fn add_lane(&self) -> Result<usize> {
        self.record(|recording| {
            recording.lanes += 1;
            recording.lanes - 1
        })
    }

    /// The error for `what`, which CUDA forbids. As there, it also spoils the capture.
    pub fn forbid(&self, what: &str) -> Error {
        let mut state = lock(&self.state);
        let error = format!("{what} is not allowed during a capture");
        if let Some(Ok(_)) = *state {
            *state = Some(Err(Error::Invalid(format!(
                "the capture has failed: {error}"
            ))));
        }
        Error::Invalid(error)
    }

    /// Releases all of its streams, whatever the outcome.
    pub fn end(&self) -> Result<Recording> {
        let recording = lock(&self.state).take().ok_or_else(ended)??;
        ensure!(
            recording.is_joined(),
            "the capture has work that was not joined to the stream that began it"
        );
        Ok(recording)
    }

    /// Changes the recording, unless the capture has failed or ended.
    pub fn record<T>(&self, change: impl FnOnce(&mut Recording) -> T) -> Result<T> {
        let mut state = lock(&self.state);
        let recording = state.as_mut().ok_or_else(ended)?.as_mut();
        recording.map(change).map_err(|error| error.clone())
    }
}

fn ended() -> Error {
    Error::Invalid("the event or stream is part of a capture that has ended".into())
}
