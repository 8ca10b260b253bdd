//! What one rank has to compute, reduced to what a plan depends on.

use std::ops::Range;

use crate::fused_kernel::Fusable;
use crate::slots::{Peers, Slots};

/// A collective, and how it is tied to the GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// All-gather the buffer, and multiply it.
    GatherGemm,
    /// Multiply, and reduce-scatter the product.
    GemmScatter,
    /// Multiply, and all-reduce the product.
    GemmAllReduce,
    /// All-gather the buffer, beside unrelated work that the caller queues.
    BulkGather,
    /// Reduce-scatter the buffer, beside unrelated work that the caller queues.
    BulkScatter,
}

impl Operation {
    /// Every operation.
    pub const ALL: [Self; 5] = [
        Self::GatherGemm,
        Self::GemmScatter,
        Self::GemmAllReduce,
        Self::BulkGather,
        Self::BulkScatter,
    ];

    /// Whether the GEMM's results travel to other ranks.
    pub fn sends_products(self) -> bool {
        matches!(self, Self::GemmScatter | Self::GemmAllReduce)
    }

    /// Whether each rank's slot of the caller's data goes to all ranks.
    pub fn gathers(self) -> bool {
        !self.reduces()
    }

    /// Whether it has no GEMM of its own, and returns to the caller before it ends.
    pub fn is_bulk(self) -> bool {
        matches!(self, Self::BulkGather | Self::BulkScatter)
    }

    /// The scales that travel with FP8 rows that have one scale for the tensor.
    pub fn per_tensor_scales(self) -> Scales {
        match self {
            Self::GatherGemm => Scales::Equal,
            Self::GemmScatter | Self::GemmAllReduce | Self::BulkScatter => Scales::PerRank,
            Self::BulkGather => Scales::None,
        }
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

/// The FP8 scales that travel with the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// No scale travels.
    None,
    /// Each rank's parts of a sum have an `f32` scale of their own.
    PerRank,
    /// All gathered rows have one `f32` scale, and the ranks check that theirs are equal.
    Equal,
    /// An all-gather also gathers this many bytes of block or row scales from each rank. Every slot has rows.
    Blocks(usize),
}

/// The GEMM by which a rank chooses the tail of a sum. All ranks must arrive at the same tail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TailBasis {
    /// Its own, because all ranks have the same contracted width.
    OwnGemm,
    /// A GEMM with a contracted width of this many bytes, on which the ranks have agreed.
    KBytes(usize),
    /// None, because no rank knows its peers' GEMMs. They assume that the link is the bottleneck.
    AssumeLinkBound,
}

/// Work around the collective that no peer takes part in, nor needs to know of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LocalWork {
    /// An all-gather that feeds a GEMM first copies this rank's rows from the input to its slot,
    /// and any block scales to its row of the gathered scales.
    pub fill_slot: bool,
    /// An all-gather that feeds a GEMM also leaves all rows in [`Space::Copy`](crate::Space::Copy).
    pub keep_copy: bool,
    /// It also leaves any gathered scales in [`Space::ScalesCopy`](crate::Space::ScalesCopy).
    pub keep_scales: bool,
    /// A sum of products is added to the output, rather than replacing it.
    pub accumulate: bool,
    /// A sum of products ends with GELU.
    pub activate: bool,
    /// A bulk reduce-scatter leaves its sum in the rank's slot of the buffer.
    pub in_place: bool,
    /// The rows of the GEMM beside a bulk collective. With 0 the work beside it is unknown, and is
    /// assumed to outlast the transfers.
    pub side_gemm_rows: usize,
}

/// One rank's part in one call.
///
/// The GEMM turns `rows` x `k` into `rows` x `m`. Each rank owns one of the [`slots`](Self::slots).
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
    /// How a sum of products chooses its tail.
    pub tail_basis: TailBasis,
    /// Where the GEMM may be cut.
    pub grain: Grain,
    /// `None` if only a library can run the GEMM.
    pub fusable: Option<Fusable>,
    /// The scales that travel.
    pub scales: Scales,
    /// The call is being captured into a graph.
    pub is_captured: bool,
    /// What the call does before and after the collective.
    pub local: LocalWork,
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
            tail_basis: TailBasis::OwnGemm,
            grain: Grain::Rows(1),
            fusable: None,
            scales: Scales::None,
            is_captured: false,
            local: LocalWork {
                in_place: operation == Operation::BulkScatter,
                side_gemm_rows: if operation.is_bulk() { rows } else { 0 },
                ..LocalWork::default()
            },
        }
    }

    /// The GEMM's contracted width in bytes.
    pub fn k_bytes(&self) -> usize {
        self.k * self.operand_bytes
    }

    /// Whether block scales travel with the slots.
    pub fn gathers_scales(&self) -> bool {
        matches!(self.scales, Scales::Blocks(_))
    }

    /// Whether each part of a sum is multiplied by its rank's scale.
    pub fn scales_parts(&self) -> bool {
        self.scales == Scales::PerRank
    }

    /// The ranks that have rows, whose scales are those that count.
    pub fn scale_owners(&self) -> Range<usize> {
        0..self.rows.div_ceil(self.slots().block())
    }

    /// Whether each rank checks its one scale of B against those of its peers.
    pub fn compares_scales(&self) -> bool {
        self.scales == Scales::Equal && self.ranks > 1
    }

    /// How the ranks share out the rows.
    pub fn slots(&self) -> Slots {
        Slots::new(self.rows, self.ranks)
    }

    /// The group as this rank sees it.
    pub fn peers(&self) -> Peers {
        let Self { rank, ranks, .. } = *self;
        Peers { rank, ranks }
    }

    /// The rows that this rank owns.
    pub fn own_slot(&self) -> Range<usize> {
        self.slots().of(self.rank)
    }

    /// The rows before those, and the rows behind them.
    pub(crate) fn peers_rows(&self) -> [Range<usize>; 2] {
        [0..self.own_slot().start, self.own_slot().end..self.rows]
    }

    /// The rows that the rank `distance` ahead owns.
    pub(crate) fn slot_at(&self, distance: usize) -> Range<usize> {
        self.slots().of(self.peers().ahead(distance))
    }

    /// Whether rows for the peer at `distance` may go in a batch. The first peer's gate opens
    /// soonest, and the last peer's signal cannot be hidden, so theirs go alone.
    pub(crate) fn may_batch(&self, distance: usize) -> bool {
        (2..self.ranks - 1).contains(&distance)
    }

    /// The row at which this rank's GEMMs start. They go on from there and wrap round. Its own rows
    /// need not travel, so an all-gather takes them first and a reduce-scatter last.
    pub(crate) fn first_row(&self) -> usize {
        let distance = usize::from(self.operation.sends_products());
        self.slot_at(distance).start % self.rows
    }
}
