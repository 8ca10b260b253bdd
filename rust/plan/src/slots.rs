//! How ranks share out a tensor's rows, and how they count their way round the group.

use std::ops::Range;

/// Rows shared out in rank order. The rows that a rank owns are its *slot*.
///
/// Each rank takes a *block* of rows while any are left, so of 5 rows four ranks get 2, 2, 1 and 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    rows: usize,
    ranks: usize,
    block: usize,
}

impl Slots {
    /// Shares `rows` among `ranks`, which is at least 1.
    pub fn new(rows: usize, ranks: usize) -> Self {
        let block = rows.div_ceil(ranks);
        Self { rows, ranks, block }
    }

    /// Rows in a full slot.
    pub fn block(self) -> usize {
        self.block
    }

    /// The rows that `rank` owns.
    pub fn of(self, rank: usize) -> Range<usize> {
        let edge = |rank: usize| self.rows.min(rank.saturating_mul(self.block));
        edge(rank)..edge(rank + 1)
    }

    /// Every slot, in rank order.
    pub fn all(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.ranks).map(move |rank| self.of(rank))
    }

    /// The rank that owns `row`.
    pub fn owner(self, row: usize) -> usize {
        row / self.block
    }

    /// Whether all slots are full.
    pub fn are_equal(self) -> bool {
        self.rows.is_multiple_of(self.ranks)
    }

    /// Whether some rank gets no row.
    pub fn any_is_empty(self) -> bool {
        self.of(self.ranks - 1).is_empty()
    }

    /// Rows of memory that has a full block for each rank.
    pub fn padded_rows(self) -> usize {
        self.ranks * self.block
    }

    /// `rows`, counted from the start of block `rank` of such memory. The parts of a sum lie so,
    /// each in the block of the rank that it came from.
    pub fn in_block(self, rank: usize, rows: &Range<usize>) -> Range<usize> {
        shifted(rows, rank * self.block)
    }

    /// `rows` of the slot of `rank`, counted from the start of that slot.
    pub fn within(self, rank: usize, rows: &Range<usize>) -> Range<usize> {
        let start = self.of(rank).start;
        rows.start - start..rows.end - start
    }
}

/// The group as one rank sees it: each peer is at a *distance*, from 1 to `ranks - 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peers {
    /// This rank, below `ranks`.
    pub rank: usize,
    /// The size of the group.
    pub ranks: usize,
}

impl Peers {
    /// The distances of all peers.
    pub fn distances(self) -> Range<usize> {
        1..self.ranks
    }

    /// The rank `distance` places further round.
    pub fn ahead(self, distance: usize) -> usize {
        (self.rank + distance) % self.ranks
    }

    /// The rank `distance` places back.
    pub fn behind(self, distance: usize) -> usize {
        self.ahead(self.ranks - distance % self.ranks)
    }

    /// How far ahead `peer` is.
    pub fn distance_to(self, peer: usize) -> usize {
        (peer + self.ranks - self.rank) % self.ranks
    }
}

/// `rows`, moved on `by` so many.
pub(crate) fn shifted(rows: &Range<usize>, by: usize) -> Range<usize> {
    rows.start.saturating_add(by)..rows.end.saturating_add(by)
}

/// The rows that two ranges have in common; empty if none.
pub(crate) fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_slots_are_short_or_empty() {
        let slots = Slots::new(5, 4);
        assert_eq!(Vec::from_iter(slots.all()), [0..2, 2..4, 4..5, 5..5]);
        assert_eq!((slots.padded_rows(), slots.owner(4)), (8, 2));
        assert!(slots.any_is_empty() && !slots.are_equal());
        assert_eq!(Slots::new(0, 3).of(1), 0..0);
        assert_eq!(Slots::new(usize::MAX, 2).of(1).end, usize::MAX);
    }
}
