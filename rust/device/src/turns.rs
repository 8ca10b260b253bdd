//! Puts pieces of work in one order, whatever streams and graphs they are in.

use std::sync::{Arc, Mutex, MutexGuard};

use crate::{Device, DeviceId, Event, Reach, Result, Stream, lock};

/// Events that graphs may still name. Replaying a graph whose event has been destroyed crashes in
/// the driver, so these wait here for the device's next [`Turns`].
static NAMED_BY_GRAPHS: Mutex<Vec<(DeviceId, Arc<Event>)>> = Mutex::new(Vec::new());

/// Each turn follows the one before.
pub struct Turns {
    device: Arc<dyn Device>,
    /// The end of the latest turn that has been queued or replayed.
    free: Arc<Event>,
    /// Whether `free` came from an earlier owner.
    is_inherited: bool,
    /// The end of the latest turn in the graph that is being captured.
    free_in_capture: Event,
    latest_capture: Mutex<Option<u64>>,
}

/// The right to queue work that follows all earlier turns.
pub struct Turn<'a> {
    turns: &'a Turns,
    capture: Option<u64>,
    _exclusive: MutexGuard<'a, Option<u64>>,
}

impl Turns {
    /// For the streams of `device`.
    pub fn new(device: Arc<dyn Device>) -> Result<Self> {
        let free_in_capture = device.create_event()?;
        let mut spare = lock(&NAMED_BY_GRAPHS);
        let inherited = spare.iter().position(|it| it.0 == device.info().id);
        let free = match inherited {
            Some(index) => spare.swap_remove(index).1,
            None => device.create_event()?.into(),
        };
        Ok(Self {
            free,
            is_inherited: inherited.is_some(),
            free_in_capture,
            latest_capture: Mutex::default(),
            device,
        })
    }

    /// An eager turn for a stream that is known to follow the previous one.
    pub fn take_without_waiting(&self) -> Turn<'_> {
        Turn {
            turns: self,
            capture: None,
            _exclusive: lock(&self.latest_capture),
        }
    }

    /// Whether every turn so far has run.
    pub fn is_idle(&self) -> bool {
        self.device.has_passed(&self.free) == Ok(true)
    }

    /// Makes `stream`, which is part of `capture`, wait for the previous turn.
    pub fn take(&self, stream: Stream, capture: Option<u64>) -> Result<Turn<'_>> {
        let mut latest = lock(&self.latest_capture);
        let (event, reach) = match capture {
            None => (&*self.free, Reach::Local),
            Some(_) if capture == *latest => (&self.free_in_capture, Reach::Local),
            Some(_) => (&*self.free, Reach::Replays),
        };
        self.device.wait(stream, event, reach)?;
        *latest = capture.or(*latest);
        Ok(Turn {
            turns: self,
            capture,
            _exclusive: latest,
        })
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        if self.is_inherited || lock(&self.latest_capture).is_some() {
            lock(&NAMED_BY_GRAPHS).push((self.device.info().id, self.free.clone()));
        }
    }
}

impl Turn<'_> {
    /// Ends the turn at the current end of `stream`.
    pub fn end(self, stream: Stream) -> Result<()> {
        let (device, free) = (&self.turns.device, &self.turns.free);
        if self.capture.is_none() {
            return device.record(free, stream, Reach::Local);
        }
        device.record(free, stream, Reach::Replays)?;
        device.record(&self.turns.free_in_capture, stream, Reach::Local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::open_host;

    #[test]
    fn an_event_that_a_graph_names_outlives_its_owner_and_serves_the_next() {
        let device = open_host(1);
        let kept = || {
            let spare = lock(&NAMED_BY_GRAPHS);
            let ours = spare.iter().filter(|(owner, _)| *owner == device.info().id);
            ours.map(|(_, event)| event.raw()).collect::<Vec<_>>()
        };
        let new = || Turns::new(device.clone()).unwrap();
        drop(new());
        assert!(kept().is_empty());

        let (turns, owner) = (new(), device.create_stream(0).unwrap());
        let (stream, event) = (owner.stream(), turns.free.raw());
        // SAFETY: the graph is never replayed.
        unsafe { device.begin_capture(stream).unwrap() };
        let turn = turns.take(stream, device.capture_of(stream).unwrap());
        turn.unwrap().end(stream).unwrap();
        device.end_capture(stream).unwrap();
        drop(turns);
        assert_eq!(kept(), [event]);
        drop(new());
        assert_eq!(kept(), [event]);
    }
}
