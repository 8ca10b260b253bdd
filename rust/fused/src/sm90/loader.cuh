// The warp that fills the stages. In an all-gather it is the one that waits for rows of X.
#pragma once

#include "../common/flags.cuh"
#include "tile_queue.cuh"
#include "tma.cuh"

// The next ticket is drawn this many k blocks before it is needed, which hides the round trip.
constexpr u32 kDrawAhead = 4;

// The two tiles of a cluster have the same columns, so each CTA loads half of W for both.
DEVICE void load_block(const Arguments &arguments, const Tile &tile, u32 k, u32 stage, u32 full) {
  const u32 w = stage + kXBytes;
  expect_bytes(full, kStageBytes);
  if (W_MN_MAJOR) {
    const u32 half = cluster_rank() * (kBlockK / 2);
#pragma unroll
    for (u32 column = 0; column < WIDTH; column += kBlockK) {
      const u32 to = w + (column + half) * kBlockBytes;
      multicast_box(to, arguments.w, {tile.column + column, k + half, 0}, full);
    }
  } else if (SWIGLU == FORWARD) {
    // The rows of gate and of up are W's two planes. A tile has a subtile's width of each in turn.
    constexpr u32 kSubtiles = WIDTH / 2 / kSubtileSide;
#pragma unroll
    for (u32 i = 0; i < kSubtiles; i++) {
      const u32 subtile = cluster_rank() * kSubtiles + i;
      const Corner at = {k, tile.column / 2 + subtile / 2 * kSubtileSide, subtile % 2};
      multicast_box(w + subtile * kSubtileSide * kBlockBytes, arguments.w, at, full);
    }
  } else {
    const u32 half = cluster_rank() * (WIDTH / 2);
    const u32 slice = IS_WHOLE && kIsFp8 ? k / arguments.slice_k : 0;
    const Corner at = {k - slice * arguments.slice_k, tile.column + half, slice};
    multicast_box(w + half * kBlockBytes, arguments.w, at, full);
  }
  if (X_MN_MAJOR) {
#pragma unroll
    for (u32 row = 0; row < TILE_ROWS; row += kBlockK) {
      load_box(stage + row * kBlockBytes, arguments.x, {tile.row + row, k, tile.slot}, full);
    }
  } else {
    load_box(stage, arguments.x, {k, tile.row, tile.slot}, full);
  }
}

// In the retry launch, `missed` has the input chunks that the first launch did not accept.
//
// A tile that belongs to the other launch is still multiplied, since the cluster's other CTA needs
// this one's half of W. It is dropped by moving it outside the tensors. The math warps read its
// slot only after its last stage, whose barrier this warp arrives on later.
DEVICE void load_tiles(const Arguments &arguments, Shared &shared, u32 missed) {
  Cursor<kStages> at;
  TileQueue queue;
  u32 pending = IS_WHOLE || arguments.is_retry ? 0 : arguments.input_chunk_mask;
  const u32 draw_at = arguments.k_blocks - min(arguments.k_blocks, kDrawAhead);
  while (Tile *const queued = queue.next(shared)) {
    const Tile tile = *queued;
    __syncwarp();
    if (missed != 0 && first_input_chunk(arguments, missed, tile.block) == kNone) {
      queued->slot = arguments.ranks;
    }
    u32 chunk = first_input_chunk(arguments, pending, tile.block);
    for (u32 k_block = 0; k_block < arguments.k_blocks; k_block++) {
      while (chunk != kNone && k_block >= arguments.input_chunks[chunk].first_k_block) {
        pending &= ~await_ready_flag(arguments, chunk);
        asm volatile("fence.proxy.async.global;" ::: "memory");
        const bool gave_up = pending >> chunk & 1;
        if (gave_up) queued->slot = arguments.ranks;
        chunk = gave_up ? kNone : first_input_chunk(arguments, pending, tile.block);
      }
      await_barrier(&shared.stage_empty[at.index], at.parity ^ 1);
      if (elect()) {
        load_block(arguments, tile, k_block * kBlockK, shared_address(shared.stages[at.index]),
                   shared_address(&shared.stage_full[at.index]));
        if (k_block == draw_at && cluster_rank() == 0) arrive(shared_address(&shared.tile_wanted));
      }
      at.advance();
    }
  }
  // The other CTA arrives on this one's barriers, so this one must outlast those arrivals.
  for (int i = 0; i < kStages; i++, at.advance()) {
    await_barrier(&shared.stage_empty[at.index], at.parity ^ 1);
  }
}
