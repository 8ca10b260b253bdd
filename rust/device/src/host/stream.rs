//! Streams of the host device. Work on one goes to its thread, or else into its capture.

use std::sync::{Arc, Mutex};

use super::capture::{Action, Capture, ORIGIN, Step};
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::identity::DeviceId;
use crate::stream::{Owned, OwnedStream, Stream};
use crate::{ensure, lock};

/// CUDA's names for default streams are small numbers.
const LAST_DEFAULT_STREAM: usize = 2;

/// A stream's place in a capture.
#[derive(Clone)]
pub(super) struct Lane {
    pub capture: Arc<Capture>,
    pub number: usize,
}

impl Lane {
    /// Records a step, and returns its index.
    pub fn add(&self, action: Action) -> Result<usize> {
        let lane = self.number;
        self.capture.record(|recording| {
            recording.steps.push(Step { lane, action });
            recording.steps.len() - 1
        })
    }
}

/// What the handle of a stream that was created points to.
pub(super) struct Created {
    worker: Worker,
    /// In the latest capture that it joined, which may have ended.
    lane: Mutex<Option<Lane>>,
}

impl Drop for Created {
    /// No other stream could end a capture that this one began.
    fn drop(&mut self) {
        if let Some(lane) = lock(&self.lane).take().filter(|lane| lane.number == ORIGIN) {
            let _ = lane.capture.end();
        }
    }
}

/// A [`Stream`] that has been checked to be a host device's.
#[derive(Clone, Copy)]
pub(super) enum HostStream<'a> {
    /// The calling thread, which runs work at once.
    Default,
    Created(&'a Created),
}

impl<'a> HostStream<'a> {
    pub fn create(device: DeviceId, worker: Worker) -> OwnedStream {
        let lane = Mutex::default();
        OwnedStream(Owned::pointer_to(Created { worker, lane }, device))
    }

    pub fn of(stream: Stream<'a>, device: DeviceId) -> Result<Self> {
        Ok(match stream.raw_on(device)? {
            0..=LAST_DEFAULT_STREAM => Self::Default,
            // SAFETY: any other host stream's handle points to a `Created` that outlives `stream`.
            raw => Self::Created(unsafe { &*(raw as *const Created) }),
        })
    }

    /// Its lane, while it is in a capture.
    pub fn lane(self) -> Option<Lane> {
        let Self::Created(created) = self else {
            return None;
        };
        let mut lane = lock(&created.lane);
        lane.take_if(|lane| lane.capture.has_ended());
        lane.clone()
    }

    /// Makes it part of a capture.
    pub fn enter(self, lane: Lane) -> Result<()> {
        let Self::Created(created) = self else {
            return Err(lane.capture.forbid("using the default stream"));
        };
        *lock(&created.lane) = Some(lane);
        Ok(())
    }

    /// An error that names `what` if the stream is in a capture, which then fails.
    pub fn forbid_in_capture(self, what: &str) -> Result<()> {
        self.lane()
            .map_or(Ok(()), |lane| Err(lane.capture.forbid(what)))
    }

    pub fn begin_capture(self) -> Result<Arc<Capture>> {
        ensure!(self.lane().is_none(), "the stream is in a capture already");
        let (capture, number) = (Capture::begin(), ORIGIN);
        let lane = Lane { capture, number };
        self.enter(lane.clone())?;
        Ok(lane.capture)
    }

    /// The capture that this stream began.
    pub fn own_capture(self) -> Result<Arc<Capture>> {
        match self.lane() {
            Some(lane) if lane.number == ORIGIN => Ok(lane.capture),
            Some(lane) => Err(lane
                .capture
                .forbid("ending it on a stream that only joined it")),
            None => Err(Error::Invalid("the stream is in no capture".into())),
        }
    }

    /// Queues work, or records it if the stream is in a capture.
    pub fn run(self, work: impl Fn() + Send + Sync + 'static) -> Result<()> {
        match self.lane() {
            Some(lane) => lane.add(Action::Run(Arc::new(work))).map(drop),
            None => self.run_once(work),
        }
    }

    /// Queues work on a stream that is in no capture.
    pub fn run_once(self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        match self {
            Self::Default => work(),
            Self::Created(created) => created.worker.push(work)?,
        }
        Ok(())
    }

    /// Blocks until the stream is idle.
    pub fn finish(self) -> Result<()> {
        if let Self::Created(created) = self {
            created.worker.finish()?;
        }
        self.forbid_in_capture("waiting for the stream")
    }
}
