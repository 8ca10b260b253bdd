//! Finds which of its owner's layers a wait belongs to. A wait word has no room for that.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lru::LruCache;
use te_overlap_device::lock;

use crate::signals::call_id::CallId;
use crate::signals::wait_word::NUMBER_MASK;

/// More eager calls than a GPU's queue holds.
const RECENT: usize = 1024;
const MAX_CAPTURED: NonZeroUsize = NonZeroUsize::new(1 << 14).unwrap();

/// A number that a window's owner gives to calls, by which their waits are summed.
pub type Tag = u16;

/// The tags of one window's calls.
pub(crate) struct Tags {
    /// By the call's number. Each has a call's `key`, and below that its tag.
    recent: Box<[AtomicU64]>,
    /// The latest entry of `recent`, or 0.
    latest: AtomicU64,
    /// By `key`. A replay waits under the number that its call had in the capture.
    captured: Mutex<LruCache<u64, Tag>>,
}

/// All that a wait word shows of a call. It is never 0.
fn key(call: CallId) -> u64 {
    u64::from(call.signature) * (NUMBER_MASK + 1) + (call.number & NUMBER_MASK)
}

impl Tags {
    pub fn new() -> Self {
        Self {
            recent: (0..RECENT).map(|_| AtomicU64::new(0)).collect(),
            latest: AtomicU64::new(0),
            // One with a limit would allocate for all its entries at once.
            captured: Mutex::new(LruCache::unbounded()),
        }
    }

    fn place(&self, call: CallId) -> &AtomicU64 {
        &self.recent[(call.number & NUMBER_MASK) as usize % RECENT]
    }

    pub fn set(&self, call: CallId, is_captured: bool, tag: Tag) {
        let entry = key(call) << Tag::BITS | u64::from(tag);
        self.place(call).store(entry, Relaxed);
        self.latest.store(entry, Relaxed);
        if is_captured {
            let mut captured = lock(&self.captured);
            captured.put(key(call), tag);
            if captured.len() > MAX_CAPTURED.get() {
                captured.pop_lru();
            }
        }
    }

    /// A call that has none, such as an exchange of amaxes, goes with the latest call that has.
    pub fn of(&self, call: CallId) -> Option<Tag> {
        let tag = |entry: u64| Tag::try_from(entry & u64::from(Tag::MAX)).ok();
        let (recent, latest) = (self.place(call).load(Relaxed), self.latest.load(Relaxed));
        if recent >> Tag::BITS == key(call) {
            return tag(recent);
        }
        let captured = lock(&self.captured).get(&key(call)).copied();
        captured.or(tag(latest).filter(|_| latest != 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_look_alike_keep_their_tags_and_a_captured_one_for_good() {
        let (tags, call) = (Tags::new(), |number| CallId::new(number, [7]));
        assert_eq!(tags.of(call(1)), None);
        tags.set(call(1), true, 9);
        for number in 2..5000 {
            tags.set(call(number), false, (number % 3).try_into().unwrap());
        }
        let found = [1, 4500, 4501, 4502].map(|number| tags.of(call(number)));
        assert_eq!(found, [9, 0, 1, 2].map(Some));
    }
}
