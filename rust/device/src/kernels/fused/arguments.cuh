// What the fused GEMM is given. Each struct is the same as its namesake in arguments.rs.
#pragma once

#include "../base.cuh"

constexpr int kMostPieces = 32;  // One for each lane of a warp.
constexpr u32 kMostRanks = 8;
constexpr u32 kNone = ~0u;

// The words through which the kernel and the streams see each other. All are 0 between calls.
struct Progress {
  u32 arrived[kMostPieces];  // A stream raises one when that arrival is complete.
  u32 stored[kMostPieces];   // How many warps have stored their part of a tile of that sweep.
  u32 next_ticket;
  u32 gave_up;
};

struct alignas(128) TensorMap {
  u64 opaque[16];
};

// A rectangle of tiles. Each pair of them has a ticket.
struct Sweep {
  u32 end_ticket;
  u32 first_block, end_block;
  u32 first_column, columns;
  u32 group_pairs;
  u32 urgent;
};

// Rows of X that are there from `first_k_block` on, up to where a later arrival takes over.
struct Arrival {
  u32 first_block, end_block;
  u32 first_k_block;
};

struct Arguments {
  TensorMap x, w, d;  // X and D are [slot, row, column], so that a tile ends with its slot.
  Progress *progress;
  const float *x_scale, *w_scale;
  const u32 *bias;     // In pairs.
  const uint4 *parts;  // [rank, row, column]: what the peers add to this rank's slot.
  uint4 *total;        // [row, column]: the sum.
  u64 patience_ns;
  u32 resumes;  // This is the call's second launch.
  u32 ranks, rank, first_slot;
  u32 slot_rows, slot_blocks, m, k_blocks;
  u32 first_ticket, tickets;
  u32 counted_blocks;      // Sweeps that start before this row block count their stores.
  u32 first_summed_block;  // Tiles from this row block on are summed, and not stored.
  u32 arrival_mask;
  Sweep sweeps[kMostPieces];
  Arrival arrivals[kMostPieces];
};
