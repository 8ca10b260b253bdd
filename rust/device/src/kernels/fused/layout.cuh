// The fused GEMM's tile, its warps and its shared memory. These macros choose a variant:
//
//   WIDTH              columns of a tile
//   X_TYPE, W_TYPE     the inputs, and D_TYPE the result: indices of `TYPES` in sum.rs
//   W_MN_MAJOR           W is [k, m] (NN), and not [m, k] (TN)
//   SPLIT_ACCUMULATION each k block's FP8 products are added to the total in fp32
//   HAS_BIAS
#pragma once

#include "base.cuh"

#define DEVICE __device__ __forceinline__
#define FP16 1
#define BF16 2
#define E4M3 3
#define E5M2 4

constexpr bool kIsFp8 = X_TYPE == E4M3 || X_TYPE == E5M2;
constexpr int kTileRows = 128;
constexpr int kBlockBytes = 128;  // A k block: one row of the 128-byte swizzle.
constexpr int kBlockK = kIsFp8 ? kBlockBytes : kBlockBytes / 2;

// The first warpgroup loads and schedules. Each of the other two multiplies 64 rows.
constexpr int kThreads = 384;
constexpr int kLoaderWarp = 0, kSchedulerWarp = 1, kFirstMathWarp = 4;
constexpr int kMathWarps = 8;
constexpr int kWarpRows = kTileRows / kMathWarps;

// A warp stores its rows in boxes. The early ones fit in shared memory, and the late ones follow.
constexpr int kBoxColumns = WIDTH % 128 == 0 ? 64 : 32;
constexpr int kBoxBytes = kWarpRows * kBoxColumns * 2;
constexpr int kBoxRegisters = kBoxColumns / 4;
constexpr int kEarlyBoxes = (WIDTH / kBoxColumns + 1) / 2;
constexpr int kLateBoxes = WIDTH / kBoxColumns - kEarlyBoxes;

constexpr int kSharedBytes = 226 * 1024;  // The same as `SHARED_BYTES` in mod.rs.
constexpr int kXBytes = kTileRows * kBlockBytes;
constexpr int kStageBytes = kXBytes + WIDTH * kBlockBytes;
constexpr int kStages = (kSharedBytes - 1024 - kMathWarps * kEarlyBoxes * kBoxBytes) / kStageBytes;

// The scheduler is never more than a tile for each stage, and three more, ahead of any warp.
constexpr int kQueuedTiles = 16;
static_assert(kQueuedTiles >= kStages + 3);

struct Tile {
  u32 block;  // Its row block, or kNone after the last tile.
  u32 slot, row, column;
  u32 counter;  // Which of `Progress::stored` counts it, or kNone.
  u32 urgent;   // It is stored before the next tile starts.
};

struct Shared {
  char stages[kStages][kStageBytes];
  char boxes[kMathWarps][kEarlyBoxes * kBoxBytes];
  u64 stage_full[kStages], stage_empty[kStages];
  u64 tile_wanted, tile_ready[kQueuedTiles];
  Tile tiles[kQueuedTiles];
};
static_assert(sizeof(Shared) <= kSharedBytes);
