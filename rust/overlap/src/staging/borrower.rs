//! An object's use of its group's staging spaces.
//!
//! An object's sums must follow each other, on whatever streams: they share its buffer and its
//! scratch words. While all are in the pool's first space, that space's turns see to it. Once one has
//! been in another, the object's own turns do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use te_overlap_device::{Address, Result, Stream, Turn, Turns};

use super::pool::{Staging, StagingPool};

/// One object's access to a pool. Its owner borrows for one call at a time.
pub(crate) struct StagingBorrower {
    pool: Arc<StagingPool>,
    /// Tells it from the pool's other borrowers.
    number: u64,
    /// A replay comes unannounced and uses the first space, so from then on all its calls do.
    has_been_captured: AtomicBool,
    has_left_first_space: AtomicBool,
}

impl StagingBorrower {
    pub fn new(pool: Arc<StagingPool>) -> Self {
        static BORROWERS: AtomicU64 = AtomicU64::new(0);
        Self {
            number: BORROWERS.fetch_add(1, Relaxed),
            has_been_captured: AtomicBool::new(false),
            has_left_first_space: AtomicBool::new(false),
            pool,
        }
    }

    /// Where the first space starts. All have its size and alignment.
    pub fn address(&self) -> Address {
        self.pool.first
    }

    /// The space for a call on `stream`, which is part of `capture`. Hold it until the call has been
    /// queued.
    pub fn borrow(&self, stream: Stream, capture: Option<u64>) -> Arc<Staging> {
        if capture.is_some() {
            self.has_been_captured.store(true, Relaxed);
        }
        let needs_first = self.has_been_captured.load(Relaxed);
        let space = self.pool.lend(self.number, stream, needs_first);
        if space.memory.address() != self.address() {
            self.has_left_first_space.store(true, Relaxed);
        }
        space
    }

    /// The turn that a sum needs among its object's `turns`, ahead of that in its space.
    pub fn object_turn<'a>(
        &self,
        turns: &'a Turns,
        stream: Stream,
        capture: Option<u64>,
    ) -> Result<Option<Turn<'a>>> {
        if self.has_left_first_space.load(Relaxed) {
            return turns.take(stream, capture).map(Some);
        }
        // Its end is marked all the same, for a next call that gets another space.
        Ok((!self.has_been_captured.load(Relaxed)).then(|| turns.take_without_waiting()))
    }
}
