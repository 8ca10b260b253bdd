//! Chooses a staging space for each call, so that taking turns orders no calls that were unordered.
//!
//! Were a call on one stream to wait for the turn of a call on another, two ranks that queue the two
//! in opposite orders would deadlock. So a call takes a space only where it follows the latest turn
//! anyway, and otherwise gets a new one. A program that keeps to one stream at a time has one space,
//! and none has more than it has objects.

use std::sync::{Arc, Mutex};

use te_overlap_device::{Address, Device, Memory, Result, Stream, Turns, lock};

/// Device memory that one call at a time may use, whatever streams and graphs the calls are in.
pub(crate) struct Staging {
    pub memory: Memory,
    pub turns: Turns,
}

/// Staging spaces of one size.
pub(crate) struct StagingPool {
    device: Arc<dyn Device>,
    pub(crate) bytes: usize,
    /// The one that is there from the start. All graphs use it, as nothing tells on which streams
    /// they will be replayed.
    pub(super) first: Address,
    spaces: Mutex<Vec<Entry>>,
}

struct Entry {
    space: Arc<Staging>,
    latest: Option<User>,
}

/// Who takes a turn. An object's sums are in one order, and so are a stream's.
#[derive(Clone, Copy)]
struct User {
    object: u64,
    stream: usize,
}

impl Entry {
    fn new(device: &Arc<dyn Device>, bytes: usize) -> Result<Self> {
        let memory = device.allocate_unzeroed(bytes)?;
        let turns = Turns::new(device.clone())?;
        let (space, latest) = (Arc::new(Staging { memory, turns }), None);
        Ok(Self { space, latest })
    }
}

impl StagingPool {
    pub(crate) fn new(device: Arc<dyn Device>, bytes: usize) -> Result<Self> {
        let first = Entry::new(&device, bytes)?;
        Ok(Self {
            device,
            bytes,
            first: first.space.memory.address(),
            spaces: Mutex::new(vec![first]),
        })
    }

    /// The space for a call of `object` on `stream`. Hold it until the call has been queued.
    pub(super) fn lend(&self, object: u64, stream: Stream, needs_first: bool) -> Arc<Staging> {
        let mut spaces = lock(&self.spaces);
        let stream = stream.raw();
        let find = |suits: &dyn Fn(&Entry) -> bool| {
            let is_free = |entry: &Entry| Arc::strong_count(&entry.space) == 1;
            spaces.iter().position(|it| is_free(it) && suits(it))
        };
        let found = needs_first
            .then_some(0)
            .or_else(|| find(&|entry| entry.latest.is_none_or(|user| user.object == object)))
            .or_else(|| find(&|entry| entry.latest.is_some_and(|user| user.stream == stream)))
            .or_else(|| find(&|entry| entry.space.turns.is_idle()));
        let bytes = self.bytes;
        let index = found.unwrap_or_else(|| match Entry::new(&self.device, bytes) {
            Ok(entry) => {
                log::info!("calls on another stream get {bytes} bytes of staging space");
                spaces.push(entry);
                spaces.len() - 1
            }
            Err(error) => {
                log::info!("calls on two streams share a staging space: {error}");
                0
            }
        });
        spaces[index].latest = Some(User { object, stream });
        spaces[index].space.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use te_overlap_device::open_host;

    use super::*;

    #[test]
    fn only_a_call_that_would_wait_for_another_stream_and_object_gets_another_space() {
        let device = open_host(1);
        let pool = StagingPool::new(device.clone(), 64).unwrap();
        let streams = [(); 3].map(|()| device.create_stream(0).unwrap());
        let call = |object, stream: usize| {
            let stream = streams[stream].stream();
            let space = pool.lend(object, stream, false);
            space.turns.take(stream, None).unwrap().end(stream).unwrap();
            space.memory.address()
        };
        let (unblock, blocked) = channel::<()>();
        let block = Box::new(move || _ = blocked.recv());
        device.call_host(streams[0].stream(), block).unwrap();

        let busy = [call(0, 0), call(1, 0), call(1, 1)];
        let other = call(0, 2);
        drop(unblock);
        assert_eq!(busy, [pool.first; 3]);
        assert_ne!(other, pool.first);
        device.finish_all().unwrap();
        assert_eq!(call(2, 0), pool.first);
    }
}
