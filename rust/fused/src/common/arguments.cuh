// What the fused GEMM is given. Rust has the same structs in arguments.rs and flags.rs.
//
// These macros choose a variant:
//
//   TILE_ROWS, WIDTH    rows and columns of a tile
//   CLUSTER_SIZE        CTAs in a cluster, which make the same columns of neighbouring row blocks
//   X_TYPE, W_TYPE      the inputs, and D_TYPE the result: one of those in types.cuh
//   W_MN_MAJOR          W is [k, m] (NN or NT), and not [m, k] (TN)
//   X_MN_MAJOR          X is [k, rows] (NT), and not [rows, k]
//   SPLIT_ACCUMULATION  each k block's FP8 products are added to the total in fp32
//   ADDS_TO_RESULT      the epilogue's values, once rounded, are added to those that D holds
//   IS_WHOLE            there is no collective, so no tile waits, or is counted or summed
//   SWIGLU, SWIGLU_TYPE see swiglu.cuh
#pragma once

#include "../swiglu/swiglu.cuh"

constexpr bool kIsFp8 = X_TYPE == E4M3 || X_TYPE == E5M2;
constexpr bool kIsFp32Result = D_TYPE == FP32;
constexpr int kMaxFlags = 32;  // One for each lane of a warp.
constexpr u32 kMaxRanks = 8;
constexpr int kMaxOperands = 3;
constexpr u32 kNone = ~0u;
constexpr u64 kGaveUp = u64{1} << kMaxFlags;

// The words through which the kernel and the streams see each other. They start as 0.
struct Progress {
  u32 ready[kMaxFlags];    // A stream sets one when that input chunk is complete.
  u32 stored[kMaxFlags];   // The kernel sets one when that tile group has been stored.
  u32 storing[kMaxFlags];  // How many warps have stored their part of a tile of that tile group.
  u64 accepted;            // A bit for each ready flag that the first launch may use, and kGaveUp.
  u32 next_ticket;
  u32 started_clusters;
  u32 give_ups_running;  // How many calls in a row have given up. It alone outlasts a call.
};

struct alignas(128) TensorMap {
  u64 opaque[16];
};

// A rectangle of tiles. Each of its cluster tiles has a ticket.
struct TileGroup {
  u32 end_ticket;
  u32 first_block, end_block;
  u32 first_column, columns;
  u32 swizzle;  // So many rows of cluster tiles go through the columns together: see `tile_of`.
  u32 urgent;   // Its tiles are stored before the next tile starts.
  u32 stores;   // What its word in `Progress::storing` reaches in the end.
};

// Rows of X that are there from `first_k_block` on, up to where a later input chunk takes over.
struct InputChunk {
  u32 first_block, end_block;
  u32 first_k_block;
};

struct Arguments {
  TensorMap x, w, d;  // X and D are [slot, row, column], so that a tile ends with its slot.
  Progress *progress;
  u32 *starved;  // In host memory. It is set once `max_give_ups` calls in a row have given up.
  const float *scales[2];        // Of X and W, or null.
  void *operands[kMaxOperands];  // The epilogue's.
  const uint4 *parts;            // [rank, row, column]: what the peers add to this rank's slot.
  uint4 *total;                  // [row, column]: the sum.
  SwigluArguments swiglu;
  u64 patience_ns;
  u32 max_give_ups;
  u32 is_retry;
  u32 gating_clusters;  // No ready flag can be set before so many clusters have started.
  u32 ranks, rank;
  u32 first_slot;  // The slot of row block 0. The row blocks go on from there, round the slots.
  u32 slot_rows, slot_blocks, m, k_blocks;
  u32 slice_k;  // A whole GEMM in FP8 takes so much of the contracted width from each plane of W.
  u32 first_ticket, tickets;
  u32 counted_blocks;      // Tile groups that start before this row block count their stores.
  u32 first_summed_block;  // Tiles from this row block on are summed, and not stored.
  u32 input_chunk_mask;    // A bit for each of `input_chunks`.
  TileGroup tile_groups[kMaxFlags];
  InputChunk input_chunks[kMaxFlags];
};
