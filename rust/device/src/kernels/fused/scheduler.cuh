// Deals out the tiles. A cluster draws a ticket for a pair of them only when it is about to run out
// of work. So tiles start in the order of their tickets, on however many SMs are free.
#pragma once

#include "arguments.cuh"
#include "barrier.cuh"

// Each cluster ends by drawing a ticket that is past the last. The last of those leaves the words
// as the next launch needs them.
DEVICE u32 draw_ticket(const Arguments &arguments) {
  u32 ticket = 0;
  if (lane_id() == 0) {
    Progress *const progress = arguments.progress;
    ticket = arguments.first_ticket + atomicAdd(&progress->next_ticket, 1);
    if (ticket == arguments.tickets + gridDim.x / 2 - 1) {
      progress->next_ticket = 0;
      if (arguments.is_second_launch) progress->gave_up = 0;
    }
  }
  return __shfl_sync(~0u, ticket, 0);
}

// The tile of CTA `rank` for a ticket in tile group `index`. It is `TileGroup::pair` of the
// planner.
DEVICE Tile tile_of(const Arguments &arguments, u32 index, u32 ticket, u32 rank) {
  const TileGroup &tile_group = arguments.tile_groups[index];
  const u32 number = ticket - (index > 0 ? arguments.tile_groups[index - 1].end_ticket : 0);
  const u32 group = number / (tile_group.swizzle_pairs * tile_group.columns);
  const u32 first_pair = group * tile_group.swizzle_pairs,
            within = number - first_pair * tile_group.columns;
  const u32 all_pairs = (tile_group.end_block - tile_group.first_block + 1) / 2;
  const u32 pairs = min(tile_group.swizzle_pairs, all_pairs - first_pair);
  const u32 step = within / pairs;
  const u32 column = (group + index) % 2 ? tile_group.columns - 1 - step : step;

  Tile tile;
  tile.block = tile_group.first_block + 2 * (first_pair + within % pairs) + rank;
  tile.slot = (arguments.first_slot + tile.block / arguments.slot_blocks) % arguments.ranks;
  // An odd block's partner lies outside the tensors, where it loads zeros and stores nothing.
  if (tile.block >= tile_group.end_block) tile.block -= 1, tile.slot = arguments.ranks;
  tile.row = tile.block % arguments.slot_blocks * kTileRows;
  tile.column = (tile_group.first_column + column) * WIDTH;
  tile.counter = tile_group.first_block < arguments.counted_blocks ? index : kNone;
  tile.urgent = tile_group.urgent;
  return tile;
}

// One warp of the cluster's first CTA runs this, and its lanes 0 and 1 serve the two CTAs.
DEVICE void schedule_tiles(const Arguments &arguments, Shared &shared, u32 ticket) {
  Cursor<kQueuedTiles> queue;
  for (u32 tile_group = 0, parity = 0;; queue.advance(), parity ^= 1) {
    Tile tile = {kNone};
    if (ticket < arguments.tickets) {
      while (ticket >= arguments.tile_groups[tile_group].end_ticket) tile_group++;
      tile = tile_of(arguments, tile_group, ticket, lane_id() % 2);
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
  DEVICE const Tile *next(const Shared &shared) {
    await_published(&shared.tile_ready[at.index], at.parity);
    const Tile *const tile = &shared.tiles[at.index];
    at.advance();
    return __shfl_sync(~0u, tile->block, 0) == kNone ? nullptr : tile;
  }
};
