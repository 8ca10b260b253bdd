//! The work of the *fused GEMM*: one kernel whose tiles wait for an all-gather's rows, or are sent by
//! a reduce-scatter as soon as they have been stored.
//!
//! Each slot is cut into *row blocks*, which are numbered in the order in which a rank goes through
//! the slots. A tile is one row block by [`width`](Tiling::width) columns. A cluster of SMs takes one
//! *cluster tile* at a time, and a *wave* is a cluster tile on each cluster.

use std::ops::Range;

use crate::fused_kernel::FusedKernel;
use crate::problem::Problem;
use crate::slots::{Peers, common};
use crate::spaces::Space;

/// How one rank's GEMM is cut into tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Gives the tile's height, the k block and the cluster.
    pub kernel: &'static FusedKernel,
    /// Columns of a tile.
    pub width: usize,
    /// The rank's place in its group.
    pub peers: Peers,
    /// The rank whose slot has row block 0.
    pub first_slot: usize,
    /// Rows in each slot.
    pub slot_rows: usize,
    /// Row blocks in each slot. The last may be short.
    pub slot_blocks: usize,
    /// Columns of tiles.
    pub columns: usize,
    /// How many k blocks the contracted width has.
    pub k_blocks: usize,
    /// Bytes that the epilogue writes for one row of a tile.
    pub(crate) tile_row_bytes: usize,
    /// Bytes in a row as it travels.
    row_bytes: usize,
}

/// Some rows of one slot.
pub struct SlotRows {
    /// How far ahead the slot's owner is.
    pub distance: usize,
    /// Counted in the whole tensor.
    pub rows: Range<usize>,
}

impl Tiling {
    /// `None` unless the problem has equal slots, and a kernel that takes its ranks and this width.
    pub(crate) fn of(problem: &Problem, width: usize) -> Option<Self> {
        let (fusable, slots) = (problem.fusable?, problem.slots());
        let kernel = fusable.kernel;
        let fits = kernel.widths.iter().any(|&(known, _)| known == width)
            && (2..=kernel.max_ranks).contains(&problem.ranks)
            && slots.are_equal();
        fits.then(|| Self {
            kernel,
            width,
            peers: problem.peers(),
            first_slot: slots.owner(problem.first_row()),
            slot_rows: slots.block(),
            slot_blocks: slots.block().div_ceil(kernel.tile_rows),
            columns: problem.m.div_ceil(width),
            k_blocks: problem.k_bytes().div_ceil(kernel.k_block_bytes),
            tile_row_bytes: width * fusable.result_bytes,
            row_bytes: problem.row_bytes,
        })
    }

    /// Row blocks in all.
    pub fn row_blocks(&self) -> usize {
        self.peers.ranks * self.slot_blocks
    }

    /// The row blocks of this rank's slot: the first of an all-gather, and the last of a reduce-scatter.
    pub fn own_blocks(&self) -> Range<usize> {
        let place = (self.peers.rank + self.peers.ranks - self.first_slot) % self.peers.ranks;
        place * self.slot_blocks..(place + 1) * self.slot_blocks
    }

    /// How many rows of cluster tiles cover `blocks` row blocks. The last may have idle SMs.
    pub(crate) fn cluster_rows(&self, blocks: usize) -> usize {
        blocks.div_ceil(self.kernel.cluster_size)
    }

    /// How many cluster tiles cover all columns of `blocks` row blocks.
    pub(crate) fn cluster_tiles(&self, blocks: usize) -> usize {
        self.cluster_rows(blocks) * self.columns
    }

    /// How many cluster tiles a tile group has.
    pub fn cluster_tiles_in(&self, group: &TileGroup) -> usize {
        self.cluster_rows(group.blocks.len()) * group.columns.len()
    }

    /// The rows of `blocks`, slot by slot.
    pub fn rows_of(&self, blocks: &Range<usize>) -> impl Iterator<Item = SlotRows> + use<> {
        let (tiling, blocks, each) = (*self, blocks.clone(), self.slot_blocks);
        (blocks.start / each..blocks.end.div_ceil(each)).map(move |place| {
            let owner = (tiling.first_slot + place) % tiling.peers.ranks;
            let within = common(&blocks, &(place * each..(place + 1) * each));
            let row = |block: usize| {
                let in_slot = (block - place * each) * tiling.kernel.tile_rows;
                owner * tiling.slot_rows + in_slot.min(tiling.slot_rows)
            };
            SlotRows {
                distance: tiling.peers.distance_to(owner),
                rows: row(within.start)..row(within.end),
            }
        })
    }

    /// The same without this rank's own rows.
    pub(crate) fn peer_rows(
        &self,
        blocks: &Range<usize>,
    ) -> impl Iterator<Item = SlotRows> + use<> {
        self.rows_of(blocks).filter(|slot| slot.distance > 0)
    }

    /// Which bytes of each gathered row an input chunk has; `None` for all.
    pub(crate) fn fetched_bytes(&self, chunk: &InputChunk) -> Option<Range<usize>> {
        self.bytes_of(&chunk.k_blocks, self.kernel.k_block_bytes)
    }

    /// Which bytes of each row of the result a tile group has; `None` for all.
    pub(crate) fn stored_bytes(&self, group: &TileGroup) -> Option<Range<usize>> {
        self.bytes_of(&group.columns, self.tile_row_bytes)
    }

    fn bytes_of(&self, units: &Range<usize>, unit_bytes: usize) -> Option<Range<usize>> {
        let byte = |unit: usize| self.row_bytes.min(unit.saturating_mul(unit_bytes));
        Some(byte(units.start)..byte(units.end)).filter(|bytes| bytes.len() < self.row_bytes)
    }
}

/// A rectangle of tiles, which all start before those of the next tile group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TileGroup {
    /// Its row blocks.
    pub blocks: Range<usize>,
    /// Its columns, counted in tiles.
    pub columns: Range<usize>,
    /// So many rows of cluster tiles go through the columns together, which keeps operands in L2.
    pub swizzle: usize,
    /// Its tiles are stored at once, and not during the next tile's MMAs.
    pub urgent: bool,
}

/// Part of an all-gather's rows, with a ready flag of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputChunk {
    /// Its row blocks.
    pub blocks: Range<usize>,
    /// Its part of the contracted width. The parts of a row block arrive in order.
    pub k_blocks: Range<usize>,
}

/// What the kernel does in one call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FusedGemm {
    /// The tiles.
    pub tiling: Tiling,
    /// How many clusters it is launched with. It works on any number of them that find SMs.
    pub clusters: usize,
    /// All of its tiles, in order. In a reduce-scatter each tile group with rows of a peer is counted,
    /// and sent when it has been stored.
    pub tile_groups: Vec<TileGroup>,
    /// What an all-gather's tiles wait for.
    pub input_chunks: Vec<InputChunk>,
    /// The tiles of a reduce-scatter's own slot wait for the peers' parts, on ready flag 0, and are
    /// added to them. Otherwise they are stored like the rest.
    pub sums: bool,
}

impl FusedGemm {
    /// A GEMM of one rank that waits for nothing and sends nothing, as one tile group. Its product is
    /// `[rows, m]`, and `k_bytes` its contracted width. Its `swizzle` counts columns of tiles.
    pub fn whole(
        kernel: &'static FusedKernel,
        [rows, m, k_bytes]: [usize; 3],
        width: usize,
        clusters: usize,
        swizzle: usize,
    ) -> Self {
        let tiling = Tiling {
            kernel,
            width,
            peers: Peers { rank: 0, ranks: 1 },
            first_slot: 0,
            slot_rows: rows,
            slot_blocks: rows.div_ceil(kernel.tile_rows),
            columns: m.div_ceil(width),
            k_blocks: k_bytes.div_ceil(kernel.k_block_bytes),
            tile_row_bytes: 0,
            row_bytes: 0,
        };
        let all = TileGroup {
            blocks: 0..tiling.slot_blocks,
            columns: 0..tiling.columns,
            swizzle,
            urgent: false,
        };
        Self {
            tiling,
            clusters,
            tile_groups: vec![all],
            input_chunks: Vec::new(),
            sums: false,
        }
    }

    /// How many tiles the kernel counts for a tile group, with the empty ones of idle SMs.
    pub fn tiles_counted_in(&self, tile_group: usize) -> usize {
        self.tiling.kernel.cluster_size
            * self.tiling.cluster_tiles_in(&self.tile_groups[tile_group])
    }

    /// How many ready flags it waits for.
    pub(crate) fn ready_flags(&self) -> usize {
        self.input_chunks.len() + usize::from(self.sums)
    }

    /// How many tile groups are counted: those that start before the rank's own slot.
    pub fn counted_tile_groups(&self) -> usize {
        let own = self.tiling.own_blocks();
        (self.tile_groups).partition_point(|group| group.blocks.start < own.start)
    }
}

impl Problem {
    /// Whether waits for the fused GEMM's tiles must follow an event for its start. A graph need not
    /// queue its nodes in the plan's order, and with one hardware queue a wait that came ahead of the
    /// kernel would never end.
    pub fn needs_start_event(&self) -> bool {
        self.is_captured && self.operation.sends_products()
    }

    /// Where the kernel finds X. In an all-gather the peers' rows are fetched to there.
    pub fn fused_input(&self) -> Space {
        match self.operation.sends_products() {
            true => Space::Input,
            false if self.may_bypass_buffer() => Space::Copy,
            false => Space::Buffer,
        }
    }
}
