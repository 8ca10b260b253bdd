//! An object's use of its group's staging spaces.
//!
//! An object's sums must follow each other, on whatever streams: they share its buffer and its
//! scratch words. While all are in the pool's first space, that space's turns see to it. Once one has
//! been in another, the object's own turns do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use te_overlap_device::{Address, Result, Stream, Turn, Turns};

use super::pool::{Choice, Staging, StagingPool};

/// One object's access to a pool. Its owner borrows for one call at a time.
pub(crate) struct StagingBorrower {
    pool: Arc<StagingPool>,
    /// Tells it from the pool's other borrowers.
    number: u64,
    turns: Turns,
    /// A replay comes unannounced and uses the first space, so from then on all its calls do.
    has_been_captured: AtomicBool,
    has_left_first_space: AtomicBool,
}

/// A space for one call. Hold it until the call has been queued.
pub(crate) struct StagingLoan<'a> {
    borrower: &'a StagingBorrower,
    space: Arc<Staging>,
}

/// The right to queue a sum.
pub(crate) struct LoanTurn<'a> {
    space: Turn<'a>,
    object: Option<Turn<'a>>,
}

impl StagingBorrower {
    pub(crate) fn new(pool: Arc<StagingPool>) -> Result<Self> {
        Ok(Self {
            number: pool.next_borrower(),
            turns: Turns::new(pool.device.clone())?,
            has_been_captured: AtomicBool::new(false),
            has_left_first_space: AtomicBool::new(false),
            pool,
        })
    }

    /// Where the first space starts. All have its size and alignment.
    pub fn address(&self) -> Address {
        self.pool.first
    }

    /// The space for a call on `stream`, which is part of `capture`.
    pub fn borrow(&self, stream: Stream, capture: Option<u64>) -> StagingLoan<'_> {
        if capture.is_some() {
            self.has_been_captured.store(true, Relaxed);
        }
        let choice = match self.has_been_captured.load(Relaxed) {
            true => Choice::First,
            false => Choice::Any,
        };
        let space = self.pool.lend(self.number, stream, choice);
        if space.memory.address() != self.address() {
            self.has_left_first_space.store(true, Relaxed);
        }
        StagingLoan {
            borrower: self,
            space,
        }
    }
}

impl StagingLoan<'_> {
    /// Where the space starts.
    pub fn address(&self) -> Address {
        self.space.memory.address()
    }

    /// Makes `stream`, which is part of `capture`, wait for the space's and the object's latest sum.
    pub fn take_turn(&self, stream: Stream, capture: Option<u64>) -> Result<LoanTurn<'_>> {
        let StagingBorrower {
            turns,
            has_been_captured,
            has_left_first_space,
            ..
        } = self.borrower;
        let object = if has_left_first_space.load(Relaxed) {
            Some(turns.take(stream, capture)?)
        } else {
            // Its end is marked all the same, for a next call that gets another space.
            (!has_been_captured.load(Relaxed)).then(|| turns.take_without_waiting())
        };
        let space = self.space.turns.take(stream, capture)?;
        Ok(LoanTurn { space, object })
    }
}

impl LoanTurn<'_> {
    /// Ends the turn at the current end of `stream`.
    pub fn end(self, stream: Stream) -> Result<()> {
        self.space.end(stream)?;
        self.object.map_or(Ok(()), |turn| turn.end(stream))
    }
}
