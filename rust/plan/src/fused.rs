//! The work of the *fused GEMM*: one kernel whose tiles wait for arriving rows, or tell of their own.
//!
//! Each slot is cut into *row blocks* of [`TILE_ROWS`], which are numbered in the order in which a
//! rank goes through the slots. A tile is one row block by [`width`](FusedGemm::width) columns. The
//! kernel's clusters of two SMs each take a *pair* of tiles at a time, from neighbouring row blocks.

use std::ops::Range;

use crate::problem::Problem;
use crate::slots::common;
use crate::spaces::Space;

/// Rows of a tile.
pub const TILE_ROWS: usize = 128;
/// The contracted width is taken in *k blocks* of so many bytes.
pub const K_BLOCK_BYTES: usize = 128;
/// The largest group.
pub const MAX_FUSED_RANKS: usize = 8;
/// The most tile groups, and the most input chunks.
pub const MAX_FLAGS: usize = 32;

/// A rectangle of tiles, which are made before those of the next tile group start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TileGroup {
    /// Its row blocks.
    pub blocks: Range<usize>,
    /// Its columns, counted in tiles.
    pub columns: Range<usize>,
    /// So many pairs of row blocks go through the columns together, which keeps operands in L2.
    pub swizzle_pairs: usize,
    /// Its tiles are stored at once, and not during the next tile's products.
    pub urgent: bool,
}

impl TileGroup {
    /// How many pairs of row blocks it has. An odd block counts as one.
    pub fn row_pairs(&self) -> usize {
        self.blocks.len().div_ceil(2)
    }

    /// How many pairs of tiles.
    pub fn pairs(&self) -> usize {
        self.row_pairs() * self.columns.len()
    }

    /// The row blocks and the column of its pair `number`, where it is the kernel's tile group `index`.
    /// Groups go through the columns to and fro, so that each starts with what is in L2.
    pub fn pair(&self, index: usize, number: usize) -> (Range<usize>, usize) {
        let columns = self.columns.len();
        let group = number / (self.swizzle_pairs * columns);
        let first_pair = group * self.swizzle_pairs;
        let within = number - first_pair * columns;
        let pairs = self.swizzle_pairs.min(self.row_pairs() - first_pair);
        let column = match (group + index) % 2 {
            0 => self.columns.start + within / pairs,
            _ => self.columns.end - 1 - within / pairs,
        };
        let block = self.blocks.start + 2 * (first_pair + within % pairs);
        (block..self.blocks.end.min(block + 2), column)
    }
}

/// Part of an all-gather's rows, which the kernel is told of as one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputChunk {
    /// Its row blocks.
    pub blocks: Range<usize>,
    /// Its part of the contracted width. That of a row block arrives in order.
    pub k_blocks: Range<usize>,
}

/// What the kernel does in one call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FusedGemm {
    /// Columns of a tile.
    pub width: usize,
    /// How many clusters it is launched with. It works on any number of them that find SMs.
    pub clusters: usize,
    /// All of its tiles, in order. In a reduce-scatter each tile group with rows of a peer is counted,
    /// and sent when it has been stored.
    pub tile_groups: Vec<TileGroup>,
    /// What an all-gather's tiles wait for.
    pub input_chunks: Vec<InputChunk>,
    /// The tiles of a reduce-scatter's own slot wait for the peers' parts, as input chunk 0, and are
    /// added to them. Otherwise they are stored like the rest.
    pub sums: bool,
}

/// The rows that some row blocks have in one slot.
pub(crate) struct SlotRows {
    /// How far ahead the slot's owner is.
    pub distance: usize,
    /// Counted in the whole tensor.
    pub rows: Range<usize>,
}

impl Problem {
    /// Whether waits for the fused GEMM's tiles must follow an event for its start. A graph need not
    /// queue its nodes in the plan's order, and with one hardware queue a wait that came ahead of the
    /// kernel would never end.
    pub fn needs_start_event(&self) -> bool {
        self.is_captured && self.operation.sends_products()
    }

    /// Row blocks in each slot.
    pub fn slot_blocks(&self) -> usize {
        self.slots().block().div_ceil(TILE_ROWS)
    }

    /// Row blocks in all.
    pub fn row_blocks(&self) -> usize {
        self.ranks * self.slot_blocks()
    }

    /// How many k blocks the contracted width has.
    pub fn k_blocks(&self) -> usize {
        self.k_bytes().div_ceil(K_BLOCK_BYTES)
    }

    /// The rank whose slot has row block 0.
    pub fn first_slot(&self) -> usize {
        self.slots().owner(self.first_row())
    }

    /// The row blocks of this rank's slot.
    pub fn own_blocks(&self) -> Range<usize> {
        let place = (self.rank + self.ranks - self.first_slot()) % self.ranks;
        place * self.slot_blocks()..(place + 1) * self.slot_blocks()
    }

    /// Where the kernel finds X. In an all-gather the peers' rows are fetched to there.
    pub fn fused_input(&self) -> Space {
        match self.operation.sends_products() {
            true => Space::Input,
            false if self.may_bypass_buffer() => Space::Copy,
            false => Space::Buffer,
        }
    }

    /// The rows of `blocks`, slot by slot.
    pub(crate) fn rows_of(&self, blocks: &Range<usize>) -> impl Iterator<Item = SlotRows> + use<> {
        let (problem, blocks, each) = (*self, blocks.clone(), self.slot_blocks());
        (blocks.start / each..blocks.end.div_ceil(each)).map(move |place| {
            let owner = (problem.first_slot() + place) % problem.ranks;
            let slot = problem.slots().of(owner);
            let within = common(&blocks, &(place * each..(place + 1) * each));
            let row = |block: usize| {
                slot.end
                    .min(slot.start + (block - place * each) * TILE_ROWS)
            };
            SlotRows {
                distance: problem.peers().distance_to(owner),
                rows: row(within.start)..row(within.end),
            }
        })
    }

    /// Which bytes of a row that travels are `units` of `unit_bytes`; `None` for all.
    pub(crate) fn bytes_of(&self, units: &Range<usize>, unit_bytes: usize) -> Option<Range<usize>> {
        let byte = |unit: usize| self.row_bytes.min(unit.saturating_mul(unit_bytes));
        Some(byte(units.start)..byte(units.end)).filter(|bytes| bytes.len() < self.row_bytes)
    }
}

impl FusedGemm {
    /// Bytes in a row of a tile, whose elements have 16 bits.
    pub(crate) fn tile_row_bytes(&self) -> usize {
        2 * self.width
    }

    /// How many tiles the kernel counts for a tile group. An odd row block has an empty partner.
    pub fn tiles_counted_in(&self, tile_group: usize) -> usize {
        2 * self.tile_groups[tile_group].pairs()
    }

    /// How many words it waits for.
    pub fn awaited_input_chunks(&self) -> usize {
        self.input_chunks.len() + usize::from(self.sums)
    }

    /// How many tile groups are counted. They are the first.
    pub fn counted_tile_groups(&self, problem: &Problem) -> usize {
        let has_rows_to_send = |tile_group: &&TileGroup| {
            problem.operation.sends_products()
                && tile_group.blocks.start < problem.own_blocks().start
        };
        self.tile_groups.iter().filter(has_rows_to_send).count()
    }
}
