//! Counts calls: an eager one when it is queued, and a captured one in each replay.
//!
//! A replay never enters the library. So each graph gets one more kernel, which counts its replays in
//! a word of host memory.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use te_overlap_device::{Device, Increment, Mapping, Memory, Result, Stream, lock};

/// Nothing tells when a graph is destroyed, so no word is used twice. A later graph's calls count once.
const MAX_GRAPHS: usize = 1 << 16;

/// A graph's count of replays.
pub(super) type Graph = &'static AtomicU32;

/// A count of calls.
#[derive(Default)]
pub(super) struct Tally {
    eager: AtomicU64,
    /// For each graph, its count of replays and how many of the calls it holds.
    graphs: Mutex<Vec<(Graph, u64)>>,
}

impl Tally {
    /// With the replays that have run by now.
    pub fn total(&self) -> u64 {
        let graphs = lock(&self.graphs);
        let replayed =
            (graphs.iter()).map(|(replays, calls)| u64::from(replays.load(Relaxed)) * calls);
        self.eager.load(Relaxed) + replayed.sum::<u64>()
    }

    /// Counts a call once, or in each of a graph's `replays`.
    pub fn add(&self, replays: Option<Graph>) {
        let Some(replays) = replays else {
            self.eager.fetch_add(1, Relaxed);
            return;
        };
        let mut graphs = lock(&self.graphs);
        let is_same = |(known, _): &&mut (&AtomicU32, u64)| std::ptr::eq(*known, replays);
        match graphs.iter_mut().rfind(is_same) {
            Some((_, calls)) => *calls += 1,
            None => graphs.push((replays, 1)),
        }
    }
}

/// The counts of replays of one device's graphs.
pub(super) struct Replays {
    words: Arc<Mapping>,
    on_device: Memory,
    /// The capture that each word belongs to.
    captures: Mutex<Vec<u64>>,
}

impl Replays {
    /// They last as long as the process, since a graph may.
    pub fn leak(device: &dyn Device) -> Result<&'static Self> {
        // Not the driver's memory, which a reset of the device would free.
        let words = Arc::new(Mapping::private(MAX_GRAPHS * size_of::<u32>())?);
        let on_device = device.pin(words.clone())?;
        let captures = Mutex::default();
        Ok(Box::leak(Box::new(Self {
            words,
            on_device,
            captures,
        })))
    }

    /// The count for the graph that `stream` is being captured into, in `capture`.
    pub fn of(
        &'static self,
        device: &dyn Device,
        capture: u64,
        stream: Stream,
    ) -> Result<Option<Graph>> {
        let mut captures = lock(&self.captures);
        let known = captures.iter().rposition(|&known| known == capture);
        let offset = known.unwrap_or(captures.len()) * size_of::<u32>();
        if known.is_none() {
            if captures.len() == MAX_GRAPHS {
                return Ok(None);
            }
            // SAFETY: the word is this graph's alone, and is never freed.
            unsafe { device.launch(&Increment(self.on_device.address() + offset), stream)? };
            captures.push(capture);
        }
        Ok(Some(self.words.word(offset)))
    }
}

#[cfg(test)]
mod tests {
    use te_overlap_device::open_host;

    use super::*;

    #[test]
    fn a_captured_call_counts_in_each_replay() {
        let (device, tallies) = (open_host(1), <[Tally; 2]>::default());
        let (replays, owner) = (
            Replays::leak(&*device).unwrap(),
            device.create_stream(0).unwrap(),
        );
        let call = |object: usize| {
            let capture = device.capture_of(owner.stream()).unwrap();
            let graph = |capture| replays.of(&*device, capture, owner.stream()).unwrap();
            tallies[object].add(capture.and_then(graph))
        };
        let capture = |objects: &[usize]| {
            // SAFETY: the graphs name only words that are never freed.
            unsafe { device.begin_capture(owner.stream()).unwrap() };
            objects.iter().copied().for_each(call);
            device.end_capture(owner.stream()).unwrap()
        };
        let totals = || tallies.each_ref().map(Tally::total);
        call(0);
        let mut graphs = [capture(&[0, 1, 1]), capture(&[1])];
        assert_eq!(totals(), [1, 0]);
        for graph in [0, 0, 1] {
            graphs[graph].replay(owner.stream()).unwrap();
        }
        device.finish_all().unwrap();
        assert_eq!(totals(), [3, 5]);
    }
}
