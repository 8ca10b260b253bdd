// Hands each tile from the scheduler warp to the other warps of its cluster.
#pragma once

#include "../common/scheduler.cuh"
#include "barrier.cuh"

// One warp of the cluster's first CTA runs this, and its lanes 0 and 1 serve the two CTAs.
DEVICE void schedule_tiles(const Arguments &arguments, Shared &shared, u32 ticket) {
  Cursor<kQueuedTiles> queue;
  for (u32 group = 0, parity = 0;; queue.advance(), parity ^= 1) {
    Tile tile = {kNone};
    if (ticket < arguments.tickets) {
      while (ticket >= arguments.tile_groups[group].end_ticket) group++;
      tile = tile_of(arguments, group, ticket, lane_id() % 2);
    }
    if (lane_id() < 2) {
      const u32 to = cluster_address(&shared.tiles[queue.index], lane_id());
      const u32 words[] = {tile.block, tile.slot, tile.row, tile.column, tile.counter, tile.urgent};
      static_assert(sizeof words == sizeof tile);
#pragma unroll
      for (u32 i = 0; i < sizeof tile / 4; i++) {
        asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(to + 4 * i), "r"(words[i])
                     : "memory");
      }
      arrive_and_publish(cluster_address(&shared.tile_ready[queue.index], lane_id()));
    }
    if (ticket >= arguments.tickets) return;
    await_barrier(&shared.tile_wanted, parity);
    ticket = draw_ticket(arguments);
  }
}

// One warp's view of the tiles that its CTA has been dealt.
struct TileQueue {
  Cursor<kQueuedTiles> at;

  // Null after the last.
  DEVICE Tile *next(Shared &shared) {
    await_published(&shared.tile_ready[at.index], at.parity);
    Tile *const tile = &shared.tiles[at.index];
    at.advance();
    return __shfl_sync(~0u, tile->block, 0) == kNone ? nullptr : tile;
  }
};
