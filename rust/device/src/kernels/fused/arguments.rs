//! What the fused GEMM is given. Each struct is the same as its namesake in `arguments.cuh`.

use te_overlap_plan::{FusedForm, K_BLOCK_BYTES, MOST_PIECES, TILE_ROWS};

use super::{FusedLaunch, FusedPass};
use crate::error::{Error, Result};
use crate::kernel::{Launcher, TensorMap, TiledTensor};
use crate::memory::Address;

/// Rows of D that one warp stores.
const WARP_ROWS: usize = 16;

#[repr(C)]
pub(super) struct Progress {
    pub arrived: [u32; MOST_PIECES],
    pub stored: [u32; MOST_PIECES],
    storing: [u32; MOST_PIECES],
    next_ticket: u32,
    started_clusters: u32,
    pub gave_up: u32,
    pub give_ups_running: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Sweep {
    end_ticket: u32,
    first_block: u32,
    end_block: u32,
    first_column: u32,
    columns: u32,
    group_pairs: u32,
    urgent: u32,
    counts: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Arrival {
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
    arrival_mask: u32,
    sweeps: [Sweep; MOST_PIECES],
    arrivals: [Arrival; MOST_PIECES],
}

pub(super) fn narrow(value: usize) -> Result<u32> {
    let too_large = |_| Error::Invalid("the GEMM is too large for the fused kernel".into());
    u32::try_from(value).map_err(too_large)
}

impl Arguments {
    pub fn of(launch: &FusedLaunch, gpu: &dyn Launcher) -> Result<Self> {
        let (problem, gemm) = (&launch.problem, &launch.gemm);
        let (mut sweeps, mut tickets) = ([Sweep::default(); MOST_PIECES], 0);
        for (index, (to, sweep)) in sweeps.iter_mut().zip(&gemm.sweeps).enumerate() {
            tickets += sweep.pairs();
            *to = Sweep {
                end_ticket: narrow(tickets)?,
                first_block: narrow(sweep.blocks.start)?,
                end_block: narrow(sweep.blocks.end)?,
                first_column: narrow(sweep.columns.start)?,
                columns: narrow(sweep.columns.len())?,
                group_pairs: narrow(sweep.group_pairs)?,
                urgent: sweep.urgent.into(),
                counts: narrow(gemm.tiles_counted_in(index) * super::COUNTS_IN_TILE as usize)?,
            };
        }
        let (mut arrivals, mut arrival_mask) = ([Arrival::default(); MOST_PIECES], 0);
        for (to, arrival) in arrivals.iter_mut().zip(&gemm.arrivals) {
            arrival_mask = arrival_mask << 1 | 1;
            *to = Arrival {
                first_block: narrow(arrival.blocks.start)?,
                end_block: narrow(arrival.blocks.end)?,
                first_k_block: narrow(arrival.k_blocks.start)?,
            };
        }
        let skipped = launch.first_sweep().checked_sub(1);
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
            is_second_launch: (launch.pass == FusedPass::Resume).into(),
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
            first_ticket: skipped.map_or(0, |last| sweeps[last].end_ticket),
            tickets: narrow(tickets)?,
            // In an all-gather the rank's own blocks are the first, so none is counted.
            counted_blocks: narrow(problem.own_blocks().start)?,
            first_summed_block: launch.first_summed_block().map_or(Ok(u32::MAX), narrow)?,
            arrival_mask,
            sweeps,
            arrivals,
        })
    }
}

/// X, W and D, with the boxes that `loader.cuh` and `store.cuh` move.
fn tensors(launch: &FusedLaunch) -> [TiledTensor; 3] {
    let (problem, variant) = (&launch.problem, launch.variant);
    let (slots, slot_rows) = (problem.ranks, problem.slots().block());
    let (m, k, element_bytes) = (problem.m, problem.k, variant.x_type.size());
    let depth = K_BLOCK_BYTES / element_bytes;
    let x = TiledTensor {
        address: launch.x,
        element_bytes,
        shape: [slots, slot_rows, k],
        tile: [TILE_ROWS, depth],
    };
    let (shape, tile) = match variant.form {
        FusedForm::Across => ([1, k, m], [depth / 2, depth]),
        FusedForm::Along | FusedForm::SplitAccumulation => ([1, m, k], [variant.width / 2, depth]),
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
