//! What one rank has to compute, reduced to what a plan depends on.

use std::ops::Range;

/// A collective, and how it is tied to the GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// All-gather the buffer, and multiply it.
    GatherGemm,
    /// Multiply, and reduce-scatter the product.
    GemmScatter,
    /// Multiply, and all-reduce the product.
    GemmAllReduce,
    /// All-gather the buffer beside an unrelated GEMM.
    BulkGather,
    /// Reduce-scatter the buffer beside an unrelated GEMM.
    BulkScatter,
    /// All-gather the buffer.
    Gather,
}

impl Operation {
    /// Every operation.
    pub const ALL: [Self; 6] = [
        Self::GatherGemm,
        Self::GemmScatter,
        Self::GemmAllReduce,
        Self::BulkGather,
        Self::BulkScatter,
        Self::Gather,
    ];

    /// Whether the GEMM's results travel to other ranks.
    pub fn sends_products(self) -> bool {
        matches!(self, Self::GemmScatter | Self::GemmAllReduce)
    }

    /// Whether it sums over ranks, and so needs staging space.
    pub fn reduces(self) -> bool {
        self.sends_products() || self == Self::BulkScatter
    }
}

/// How data gets to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    /// Ranks map each other's buffers and copy to and from them.
    Copies,
    /// As `Copies`, and an all-gather writes to all buffers at once.
    Multicast,
    /// Matched sends and receives, as NCCL's.
    Messages,
}

/// Where the GEMM may be cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grain {
    /// At any multiple of this many rows.
    Rows(usize),
    /// At every slot boundary and nowhere else.
    Slots,
    /// Nowhere.
    Whole,
}

/// One rank's part in one call.
///
/// The GEMM turns `rows` x `k` into `rows` x `m`. Rank `j` owns rows [`slot(j)`](Self::slot).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// What to do.
    pub operation: Operation,
    /// How data travels.
    pub transport: Transport,
    /// This rank, below `ranks`.
    pub rank: usize,
    /// The size of the group, at least 1.
    pub ranks: usize,
    /// Rows of the whole tensor, at least 1.
    pub rows: usize,
    /// Bytes in a row as it travels.
    pub row_bytes: usize,
    /// The GEMM's output width.
    pub m: usize,
    /// The GEMM's contracted width.
    pub k: usize,
    /// Bytes in an element of the GEMM's inputs.
    pub operand_bytes: usize,
    /// Where the GEMM may be cut.
    pub grain: Grain,
    /// Each rank's partial sums come with a scale of their own.
    pub scaled: bool,
    /// An all-gather also leaves the gathered rows in [`Space::Copy`](crate::Space::Copy).
    pub keep_copy: bool,
    /// A bulk reduce-scatter leaves its sum in the rank's slot of the buffer.
    pub in_place: bool,
}

impl Problem {
    /// The plain case: bf16 throughout, moved by copies.
    pub fn bf16(
        operation: Operation,
        rank: usize,
        ranks: usize,
        rows: usize,
        m: usize,
        k: usize,
    ) -> Self {
        Self {
            operation,
            transport: Transport::Copies,
            rank,
            ranks,
            rows,
            row_bytes: 2 * if operation.sends_products() { m } else { k },
            m,
            k,
            operand_bytes: 2,
            grain: Grain::Rows(1),
            scaled: false,
            keep_copy: false,
            in_place: operation == Operation::BulkScatter,
        }
    }

    /// Rows in a full slot. Where `ranks` does not divide `rows`, the last slots are short or empty.
    pub fn block(&self) -> usize {
        self.rows.div_ceil(self.ranks)
    }

    /// The rows that `rank` owns.
    pub fn slot(&self, rank: usize) -> Range<usize> {
        let edge = |rank: usize| self.rows.min(rank * self.block());
        edge(rank)..edge(rank + 1)
    }

    /// The rank `distance` places further round the ring.
    pub fn ahead(&self, distance: usize) -> usize {
        (self.rank + distance) % self.ranks
    }

    /// The rank `distance` places back.
    pub fn behind(&self, distance: usize) -> usize {
        self.ahead(self.ranks - distance)
    }

    /// Whether pieces for the peer at `distance` may go in a batch. The first peer's gate opens
    /// soonest, and the last peer's signal cannot be hidden, so theirs go alone.
    pub(crate) fn may_batch(&self, distance: usize) -> bool {
        (2..self.ranks - 1).contains(&distance)
    }

    /// The row at which this rank's GEMMs start. They go on from there and wrap round.
    pub(crate) fn first_row(&self) -> usize {
        let first = self.ahead(usize::from(self.operation.sends_products()));
        self.slot(first).start % self.rows
    }
}

/// The rows that two ranges have in common; empty if none.
pub(crate) fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}
