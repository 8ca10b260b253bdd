// Deals out the tiles. A cluster draws a ticket for a cluster tile only when it is about to run out
// of work. So tiles start in the order of their tickets, on however many SMs are free.
#pragma once

#include "../common/arguments.cuh"

struct Tile {
  u32 block;  // Its row block, or kNone after the last tile.
  u32 slot;   // `Arguments::ranks` puts it outside the tensors, where nothing is stored.
  u32 row, column;
  u32 counter;  // The tile group that counts it, or kNone.
  u32 urgent;   // It is stored before the next tile starts.
};

// Each cluster ends by drawing a ticket that is past the last tile. The last cluster to do so
// leaves the words as the next launch needs them. Needs the whole warp.
DEVICE u32 draw_ticket(const Arguments &arguments) {
  u32 ticket = 0;
  if (lane_id() == 0) {
    Progress *const progress = arguments.progress;
    ticket = arguments.first_ticket + atomicAdd(&progress->next_ticket, 1);
    if (ticket == arguments.tickets + gridDim.x / CLUSTER_SIZE - 1) {
      progress->next_ticket = 0;
      if (arguments.is_retry) progress->accepted = 0;
    }
  }
  return __shfl_sync(~0u, ticket, 0);
}

// The tile of the cluster's CTA `rank` for a ticket in tile group `index`. Each swizzle goes
// through the columns in the other direction than the one before, so it starts with what is in L2.
//
// In a whole GEMM rows and columns change places, so that neighbouring tickets share their rows of
// X. The clusters of a GPC tend to draw such tickets, and L2 is then read once for several of them.
DEVICE Tile tile_of(const Arguments &arguments, u32 index, u32 ticket, u32 rank) {
  const TileGroup &group = arguments.tile_groups[index];
  const u32 number = ticket - (index > 0 ? arguments.tile_groups[index - 1].end_ticket : 0);
  const u32 rows = (group.end_block - group.first_block + CLUSTER_SIZE - 1) / CLUSTER_SIZE;
  const u32 lines = IS_WHOLE ? group.columns : rows, length = IS_WHOLE ? rows : group.columns;
  const u32 swizzles_before = number / (group.swizzle * length);
  const u32 first_line = swizzles_before * group.swizzle;
  const u32 within = number - first_line * length;
  const u32 together = min(group.swizzle, lines - first_line);
  const u32 line = first_line + within % together, step = within / together;
  const u32 place = (swizzles_before + index) % 2 ? length - 1 - step : step;
  const u32 row = IS_WHOLE ? place : line, column = IS_WHOLE ? line : place;

  Tile tile;
  tile.block = group.first_block + CLUSTER_SIZE * row + rank;
  tile.slot = (arguments.first_slot + tile.block / arguments.slot_blocks) % arguments.ranks;
  // A CTA with no row block left still loads its share of W, and multiplies zeros.
  if (tile.block >= group.end_block) tile.block = group.end_block - 1, tile.slot = arguments.ranks;
  tile.row = tile.block % arguments.slot_blocks * TILE_ROWS;
  tile.column = (group.first_column + column) * WIDTH;
  tile.counter = group.first_block < arguments.counted_blocks ? index : kNone;
  tile.urgent = group.urgent;
  return tile;
}

// The first of the input chunks in the mask `chunks` that has rows of `block`, or kNone.
DEVICE u32 first_input_chunk(const Arguments &arguments, u32 chunks, u32 block) {
  for (; chunks != 0; chunks &= chunks - 1) {
    const u32 index = __ffs(chunks) - 1;
    const InputChunk &chunk = arguments.input_chunks[index];
    if (chunk.first_block <= block && block < chunk.end_block) return index;
  }
  return kNone;
}
