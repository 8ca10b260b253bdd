//! What the fused GEMM is given. Each struct is the same as its namesake in `arguments.cuh`.

use te_overlap_plan::{FusedForm, K_BLOCK_BYTES, MAX_FLAGS, TILE_ROWS};

use super::{FusedLaunch, FusedPass};
use crate::error::{Error, Result};
use crate::kernel::{Launcher, TensorMap, TiledTensor};
use crate::memory::Address;

/// Rows of D that one warp stores.
const WARP_ROWS: usize = 16;

#[repr(C)]
pub(super) struct Progress {
    pub arrived: [u32; MAX_FLAGS],
    pub stored: [u32; MAX_FLAGS],
    storing: [u32; MAX_FLAGS],
    next_ticket: u32,
    started_clusters: u32,
    pub gave_up: u32,
    pub give_ups_running: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct TileGroup {
    end_ticket: u32,
    first_block: u32,
    end_block: u32,
    first_column: u32,
    columns: u32,
    swizzle_pairs: u32,
    urgent: u32,
    counts: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct InputChunk {
    first_block: u32,
    end_block: u32,
    first_k_block: u32,
}

#[repr(C)]
pub(super) struct Arguments {
    x: TensorMap,
    w: TensorMap,
    d: TensorMap,
    progress: Address,
    starved: Address,
    scales: [Address; 2],
    bias: Address,
    parts: Address,
    total: Address,
    patience_ns: u64,
    most_give_ups: u32,
    is_second_launch: u32,
    gating_clusters: u32,
    ranks: u32,
    rank: u32,
    first_slot: u32,
    slot_rows: u32,
    slot_blocks: u32,
    m: u32,
    k_blocks: u32,
    first_ticket: u32,
    tickets: u32,
    counted_blocks: u32,
    first_summed_block: u32,
    input_chunk_mask: u32,
    tile_groups: [TileGroup; MAX_FLAGS],
    input_chunks: [InputChunk; MAX_FLAGS],
}

pub(super) fn narrow(value: usize) -> Result<u32> {
    let too_large = |_| Error::Invalid("the GEMM is too large for the fused kernel".into());
    u32::try_from(value).map_err(too_large)
}

impl Arguments {
    pub fn of(launch: &FusedLaunch, gpu: &dyn Launcher) -> Result<Self> {
        let (problem, gemm) = (&launch.problem, &launch.gemm);
        let (mut tile_groups, mut tickets) = ([TileGroup::default(); MAX_FLAGS], 0);
        for (index, (to, tile_group)) in tile_groups.iter_mut().zip(&gemm.tile_groups).enumerate() {
            tickets += tile_group.pairs();
            *to = TileGroup {
                end_ticket: narrow(tickets)?,
                first_block: narrow(tile_group.blocks.start)?,
                end_block: narrow(tile_group.blocks.end)?,
                first_column: narrow(tile_group.columns.start)?,
                columns: narrow(tile_group.columns.len())?,
                swizzle_pairs: narrow(tile_group.swizzle_pairs)?,
                urgent: tile_group.urgent.into(),
                counts: narrow(gemm.tiles_counted_in(index) * super::COUNTS_IN_TILE as usize)?,
            };
        }
        let (mut input_chunks, mut input_chunk_mask) = ([InputChunk::default(); MAX_FLAGS], 0);
        for (to, input_chunk) in input_chunks.iter_mut().zip(&gemm.input_chunks) {
            input_chunk_mask = input_chunk_mask << 1 | 1;
            *to = InputChunk {
                first_block: narrow(input_chunk.blocks.start)?,
                end_block: narrow(input_chunk.blocks.end)?,
                first_k_block: narrow(input_chunk.k_blocks.start)?,
            };
        }
        let skipped = launch.first_tile_group().checked_sub(1);
        let [x, w, d] = tensors(launch);
        Ok(Self {
            x: gpu.tensor_map(&x)?,
            w: gpu.tensor_map(&w)?,
            d: gpu.tensor_map(&d)?,
            progress: launch.progress.0,
            starved: launch.starved,
            most_give_ups: launch.most_give_ups,
            scales: launch.scales,
            bias: launch.bias,
            parts: launch.parts,
            total: launch.total,
            patience_ns: launch.patience.as_nanos().try_into().unwrap_or(u64::MAX),
            is_second_launch: (launch.pass == FusedPass::Retry).into(),
            gating_clusters: match problem.needs_start_event() {
                true => narrow(gemm.clusters)?,
                false => 0,
            },
            ranks: narrow(problem.ranks)?,
            rank: narrow(problem.rank)?,
            first_slot: narrow(problem.first_slot())?,
            slot_rows: narrow(problem.slots().block())?,
            slot_blocks: narrow(problem.slot_blocks())?,
            m: narrow(problem.m)?,
            k_blocks: narrow(problem.k_blocks())?,
            first_ticket: skipped.map_or(0, |last| tile_groups[last].end_ticket),
            tickets: narrow(tickets)?,
            // In an all-gather the rank's own blocks are the first, so none is counted.
            counted_blocks: narrow(problem.own_blocks().start)?,
            first_summed_block: launch.first_summed_block().map_or(Ok(u32::MAX), narrow)?,
            input_chunk_mask,
            tile_groups,
            input_chunks,
        })
    }
}

/// X, W and D, with the boxes that `loader.cuh` and `store.cuh` move.
fn tensors(launch: &FusedLaunch) -> [TiledTensor; 3] {
    let (problem, variant) = (&launch.problem, launch.variant);
    let (slots, slot_rows) = (problem.ranks, problem.slots().block());
    let (m, k, element_bytes) = (problem.m, problem.k, variant.x_type.size());
    let block_k = K_BLOCK_BYTES / element_bytes;
    let x = TiledTensor {
        address: launch.x,
        element_bytes,
        shape: [slots, slot_rows, k],
        tile: [TILE_ROWS, block_k],
    };
    let (shape, tile) = match variant.form {
        FusedForm::MnMajor => ([1, k, m], [block_k / 2, block_k]),
        FusedForm::KMajor | FusedForm::SplitAccumulation => {
            ([1, m, k], [variant.width / 2, block_k])
        }
    };
    let w = TiledTensor {
        address: launch.w,
        element_bytes,
        shape,
        tile,
    };
    let box_columns = if variant.width.is_multiple_of(128) {
        64
    } else {
        32
    };
    let d = TiledTensor {
        address: launch.d,
        element_bytes: variant.d_type.size(),
        shape: [slots, slot_rows, m],
        tile: [WARP_ROWS, box_columns],
    };
    [x, w, d]
}
