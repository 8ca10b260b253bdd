// The kernel's tile, its warps and its shared memory.
#pragma once

#include "../common/scheduler.cuh"

static_assert(TILE_ROWS == 128 && CLUSTER_SIZE == 2);

constexpr int kBlockBytes = 128;  // A k block: one row of the 128-byte swizzle.
constexpr int kBlockK = kIsFp8 ? kBlockBytes : kBlockBytes / 2;

// The first warpgroup loads and schedules. Each of the other two multiplies 64 rows.
constexpr int kThreads = 384;
constexpr int kLoaderWarp = 0, kSchedulerWarp = 1, kFirstMathWarp = 4;
constexpr int kMathWarps = 8;
constexpr int kWarpRows = TILE_ROWS / kMathWarps;

// A warp stores its rows in TMA boxes. Shared memory has room for the early half of them, and the
// late half waits in registers.
constexpr int kBoxColumns = WIDTH % 128 == 0 ? 64 : 32;
constexpr int kBoxBytes = kWarpRows * kBoxColumns * 2;
constexpr int kBoxRegisters = kBoxColumns / 4;
constexpr int kEarlyBoxes = (WIDTH / kBoxColumns + 1) / 2;
constexpr int kLateBoxes = WIDTH / kBoxColumns - kEarlyBoxes;

constexpr int kSharedBytes = 226 * 1024;
constexpr int kXBytes = TILE_ROWS * kBlockBytes;
constexpr int kStageBytes = kXBytes + WIDTH * kBlockBytes;
constexpr int kStages = (kSharedBytes - 1024 - kMathWarps * kEarlyBoxes * kBoxBytes) / kStageBytes;

// The scheduler is never more than a tile for each stage, and three more, ahead of any warp.
constexpr int kQueuedTiles = 16;
static_assert(kQueuedTiles >= kStages + 3);

struct Shared {
  char stages[kStages][kStageBytes];
  char boxes[kMathWarps][kEarlyBoxes * kBoxBytes];
  u64 stage_full[kStages], stage_empty[kStages];
  u64 tile_wanted, tile_ready[kQueuedTiles];
  Tile tiles[kQueuedTiles];
};
static_assert(sizeof(Shared) <= kSharedBytes);
