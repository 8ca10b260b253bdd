//! What the kernel is given. `arguments.cuh` has the same structs, and explains their fields.

use te_overlap_device::{Address, Error, Launcher, Result, TensorMap, TiledTensor};

use super::{FusedLaunch, MAX_FLAGS, Matrix, Pass};
use crate::epilogue::MAX_OPERANDS;
use crate::swiglu::SwigluArguments;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct TileGroup {
    pub end_ticket: u32,
    pub first_block: u32,
    pub end_block: u32,
    pub first_column: u32,
    pub columns: u32,
    pub swizzle: u32,
    pub urgent: u32,
    pub stores: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct InputChunk {
    pub first_block: u32,
    pub end_block: u32,
    pub first_k_block: u32,
}

#[repr(C)]
pub(super) struct Arguments {
    pub x: TensorMap,
    pub w: TensorMap,
    pub d: TensorMap,
    pub progress: Address,
    pub starved: Address,
    pub scales: [Address; 2],
    pub operands: [Address; MAX_OPERANDS],
    pub parts: Address,
    pub total: Address,
    pub swiglu: SwigluArguments,
    pub patience_ns: u64,
    pub max_give_ups: u32,
    pub is_retry: u32,
    pub gating_clusters: u32,
    pub ranks: u32,
    pub rank: u32,
    pub first_slot: u32,
    pub slot_rows: u32,
    pub slot_blocks: u32,
    pub m: u32,
    pub k_blocks: u32,
    pub slice_k: u32,
    pub first_ticket: u32,
    pub tickets: u32,
    pub counted_blocks: u32,
    pub first_summed_block: u32,
    pub input_chunk_mask: u32,
    pub tile_groups: [TileGroup; MAX_FLAGS],
    pub input_chunks: [InputChunk; MAX_FLAGS],
}

pub(crate) fn narrow(value: usize) -> Result<u32> {
    let too_large = |_| Error::Invalid("the GEMM is too large for the fused kernel".into());
    u32::try_from(value).map_err(too_large)
}

impl Arguments {
    pub fn of(launch: &FusedLaunch, pass: Pass, gpu: &dyn Launcher) -> Result<Self> {
        let (call, gemm, tiling) = (&launch.call, &launch.gemm, &launch.gemm.tiling);
        let (mut tile_groups, mut tickets) = ([TileGroup::default(); MAX_FLAGS], 0);
        for (index, (to, group)) in tile_groups.iter_mut().zip(&gemm.tile_groups).enumerate() {
            tickets += tiling.cluster_tiles_in(group);
            *to = TileGroup {
                end_ticket: narrow(tickets)?,
                first_block: narrow(group.blocks.start)?,
                end_block: narrow(group.blocks.end)?,
                first_column: narrow(group.columns.start)?,
                columns: narrow(group.columns.len())?,
                swizzle: narrow(group.swizzle)?,
                urgent: group.urgent.into(),
                stores: narrow(gemm.tiles_counted_in(index) * call.generation.storing_warps)?,
            };
        }
        let (mut input_chunks, mut input_chunk_mask) = ([InputChunk::default(); MAX_FLAGS], 0);
        for (to, chunk) in input_chunks.iter_mut().zip(&gemm.input_chunks) {
            input_chunk_mask = input_chunk_mask << 1 | 1;
            *to = InputChunk {
                first_block: narrow(chunk.blocks.start)?,
                end_block: narrow(chunk.blocks.end)?,
                first_k_block: narrow(chunk.k_blocks.start)?,
            };
        }
        // The tile groups that are counted never wait, so the retry launch starts behind them.
        let is_retry = matches!(pass, Pass::Retry);
        let counted = &tile_groups[..gemm.counted_tile_groups()];
        let last_skipped = counted.last().filter(|_| is_retry);
        let own_start = narrow(tiling.own_blocks().start)?;
        let map = |matrix: Matrix, planes: usize, tile| {
            gpu.tensor_map(&TiledTensor {
                address: matrix.address,
                dtype: matrix.dtype,
                shape: [planes, matrix.rows / planes, matrix.columns],
                tile,
            })
        };
        let [x_box, w_box, d_box] = (call.generation.boxes)(&launch.variant());
        let w_planes = if call.has_gate_and_up() {
            2
        } else {
            call.w_slices
        };
        Ok(Self {
            x: map(call.x, tiling.peers.ranks, x_box)?,
            w: map(call.w_in_memory(), w_planes, w_box)?,
            d: map(call.epilogue.result, tiling.peers.ranks, d_box)?,
            progress: launch.progress.0,
            starved: launch.starved,
            scales: call.scales,
            operands: (call.epilogue.operands).map(|operand| operand.map_or(0, |it| it.address)),
            parts: launch.parts,
            total: launch.total,
            swiglu: (call.swiglu).map_or(Ok(Default::default()), |it| it.arguments())?,
            patience_ns: launch.patience.as_nanos().try_into().unwrap_or(u64::MAX),
            max_give_ups: launch.max_give_ups,
            is_retry: is_retry.into(),
            gating_clusters: match pass {
                Pass::First(Some(_)) => narrow(gemm.clusters)?,
                Pass::First(None) | Pass::Retry => 0,
            },
            ranks: narrow(tiling.peers.ranks)?,
            rank: narrow(tiling.peers.rank)?,
            first_slot: narrow(tiling.first_slot)?,
            slot_rows: narrow(tiling.slot_rows)?,
            slot_blocks: narrow(tiling.slot_blocks)?,
            m: narrow(call.shape().m)?,
            k_blocks: narrow(tiling.k_blocks)?,
            slice_k: narrow(call.shape().k / call.w_slices)?,
            first_ticket: last_skipped.map_or(0, |group| group.end_ticket),
            tickets: narrow(tickets)?,
            counted_blocks: own_start,
            first_summed_block: if gemm.sums { own_start } else { u32::MAX },
            input_chunk_mask,
            tile_groups,
            input_chunks,
        })
    }
}
