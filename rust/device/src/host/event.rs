//! Events of the host device. They also bring streams into a capture.

use std::sync::{Arc, Mutex};

use super::capture::{Action, Capture, EventPoint};
use super::stream::{HostStream, Lane};
use super::worker::Point;
use crate::device::Reach;
use crate::error::{Error, Result};
use crate::identity::DeviceId;
use crate::lock;
use crate::stream::{Event, Owned};

/// Where in a capture an event was recorded.
#[derive(Clone)]
struct Mark {
    capture: Arc<Capture>,
    step: usize,
}

/// What an event's handle points to.
pub(super) struct HostEvent {
    point: EventPoint,
    /// Takes the place of `point` from a record in a capture until the next one outside.
    mark: Mutex<Option<Mark>>,
}

fn no_replays() -> Error {
    Error::Invalid("an event reaches replays only from a stream in a capture".into())
}

impl HostEvent {
    pub fn create(device: DeviceId) -> Event {
        let event = Self {
            point: Arc::new(Mutex::new(Point::passed())),
            mark: Mutex::default(),
        };
        Event(Owned::pointer_to(event, device))
    }

    pub fn of(event: &Event, device: DeviceId) -> Result<&Self> {
        // SAFETY: a host event's handle is the address of the value that `event` owns.
        Ok(unsafe { &*(event.raw_on(device)? as *const Self) })
    }

    pub fn has_passed(&self) -> bool {
        lock(&self.point).has_passed()
    }

    /// See [`Device::record`](crate::Device::record).
    pub fn record(&self, stream: HostStream, reach: Reach) -> Result<()> {
        match (stream.lane(), reach) {
            (None, Reach::Local) => {
                let point = Point::default();
                stream.run_once(point.pass())?;
                *lock(&self.point) = point;
                *lock(&self.mark) = None;
            }
            (None, Reach::Replays) => return Err(no_replays()),
            (Some(lane), Reach::Local) => {
                let step = lane.add(Action::Mark)?;
                let capture = lane.capture;
                *lock(&self.mark) = Some(Mark { capture, step });
            }
            (Some(lane), Reach::Replays) => {
                _ = lane.add(Action::RecordEvent(self.point.clone()))?
            }
        }
        Ok(())
    }

    /// See [`Device::wait`](crate::Device::wait).
    pub fn hold(&self, stream: HostStream, reach: Reach) -> Result<()> {
        let mark = lock(&self.mark).clone();
        match (stream.lane(), reach, mark) {
            (None, Reach::Local, None) => {
                let wait = lock(&self.point).wait();
                stream.run_once(wait)
            }
            (None, Reach::Local, Some(Mark { capture, step })) => {
                let number = capture.add_lane()?;
                let lane = Lane { capture, number };
                lane.add(Action::AwaitMark(step))?;
                stream.enter(lane)
            }
            (None, Reach::Replays, _) => Err(no_replays()),
            (Some(lane), Reach::Local, Some(mark)) if mark.capture.id == lane.capture.id => {
                lane.add(Action::AwaitMark(mark.step)).map(drop)
            }
            (Some(lane), Reach::Local, _) => {
                Err((lane.capture).forbid("waiting for an event from outside the capture"))
            }
            (Some(lane), Reach::Replays, _) => {
                lane.add(Action::AwaitEvent(self.point.clone())).map(drop)
            }
        }
    }
}
