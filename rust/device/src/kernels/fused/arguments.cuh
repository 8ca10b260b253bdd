// What the fused GEMM is given. Each struct is the same as its namesake in arguments.rs.
#pragma once

#include "base.cuh"

constexpr int kMaxFlags = 32;  // One for each lane of a warp.
constexpr u32 kMaxRanks = 8;
constexpr u32 kNone = ~0u;

// The words through which the kernel and the streams see each other. They start as 0.
struct Progress {
  u32 arrived[kMaxFlags];  // A stream raises one when that input chunk is complete.
  u32 stored[kMaxFlags];   // The tile group's `counts`, once all its tiles have been stored.
  u32 storing[kMaxFlags];  // How many warps have stored their part of a tile of that tile group.
  u32 next_ticket;
  u32 started_clusters;
  u32 gave_up;
  u32 give_ups_running;  // How many calls in a row have. It alone outlasts a call.
};

struct alignas(128) TensorMap {
  u64 opaque[16];
};

// A rectangle of tiles: row blocks of 128 rows, by columns of WIDTH. Each pair of them has a
// ticket.
struct TileGroup {
  u32 end_ticket;
  u32 first_block, end_block;
  u32 first_column, columns;
  u32 swizzle_pairs;  // So many pairs of row blocks go through the columns together.
  u32 urgent;         // As in `Tile`.
  u32 counts;         // Where its word in `Progress::storing` ends.
};

// Rows of X that are there from `first_k_block` on, up to where a later input chunk takes over.
struct InputChunk {
  u32 first_block, end_block;
  u32 first_k_block;
};

struct Arguments {
  TensorMap x, w, d;  // X and D are [slot, row, column], so that a tile ends with its slot.
  Progress *progress;
  u32 *starved;  // In host memory. It is set once `most_give_ups` calls in a row have given up.
  const float *x_scale, *w_scale;
  const u32 *bias;     // In pairs.
  const uint4 *parts;  // [rank, row, column]: what the peers add to this rank's slot.
  uint4 *total;        // [row, column]: the sum.
  u64 patience_ns;
  u32 most_give_ups;
  u32 is_second_launch;
  u32 gating_clusters;  // Nothing can arrive before so many clusters have started.
  u32 ranks, rank;
  u32 first_slot;  // That of row block 0. The row blocks go on from there, round the slots.
  u32 slot_rows, slot_blocks, m, k_blocks;
  u32 first_ticket, tickets;
  u32 counted_blocks;      // Tile groups that start before this row block count their stores.
  u32 first_summed_block;  // Tiles from this row block on are summed, and not stored.
  u32 input_chunk_mask;    // A bit for each of `input_chunks`.
  TileGroup tile_groups[kMaxFlags];
  InputChunk input_chunks[kMaxFlags];
};
