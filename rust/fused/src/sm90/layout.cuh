// The kernel's tile, its warps and its shared memory.
#pragma once

#include "../common/scheduler.cuh"

static_assert(TILE_ROWS == 128 && CLUSTER_SIZE == 2);

constexpr int kBlockBytes = 128;  // A k block: one row of the 128-byte swizzle.
constexpr int kBlockK = kIsFp8 ? kBlockBytes : kBlockBytes / 2;
// An MN-major operand lies in a stage as squares: a k block by as many columns.
constexpr int kSquareBytes = kBlockK * kBlockBytes;

// The first warpgroup loads, schedules and stores. Each of the next two multiplies 64 rows, and has
// a storer warp of its own, which applies any SwiGLU. Two storers each keep up better with that,
// and are then a fourth warpgroup. ptxas refuses the widest MMAs in so large a block.
constexpr int kStorers = SWIGLU && WIDTH < 256 ? 2 : 1;  // For each math warpgroup.
constexpr int kThreads = kStorers == 1 ? 384 : 512;
constexpr int kLoaderWarp = 0, kSchedulerWarp = 1, kFirstMathWarp = 4;
constexpr int kFirstStorerWarp = kStorers == 1 ? 2 : 12;
constexpr int kMathWarps = 8, kMathWarpgroups = 2, kWarpgroupWarps = 4;
constexpr int kWarpRows = TILE_ROWS / kMathWarps;

// For each thread. The first warpgroup needs more where it waits for flags, or has a SwiGLU.
constexpr int kFirstRegisters = IS_WHOLE ? 24 : SWIGLU && kStorers == 1 ? 88 : 40;
constexpr int kFourthRegisters = kStorers == 1 ? 0 : 56;
constexpr int kMathRegisters = (512 - kFirstRegisters - kFourthRegisters) / 16 * 8;

// Split accumulation needs registers for the totals and for the MMAs' sums. At the widest they fit
// only if the MMAs take half of the columns at a time.
#if SPLIT_ACCUMULATION && WIDTH == 256
#define MMA_WIDTH 128
#else
#define MMA_WIDTH WIDTH
#endif

// What a math warp has besides those, and the 16 that its loops need.
constexpr int kSpareRegisters = kMathRegisters - 16 - (WIDTH + SPLIT_ACCUMULATION * MMA_WIDTH) / 2;

constexpr int kSharedBytes = 226 * 1024;
constexpr int kBufferBytes = kSharedBytes - 1024;  // For the stages and the boxes.
constexpr int kXBytes = TILE_ROWS * kBlockBytes;
constexpr int kStageBytes = kXBytes + WIDTH * kBlockBytes;

DEVICE constexpr int least(int a, int b) { return a < b ? a : b; }

// A warpgroup's rows are stored in TMA boxes, during the next tile's MMAs. Until then the early
// boxes wait in shared memory, and the late ones in registers.
constexpr int kBoxRows = TILE_ROWS / kMathWarpgroups;
constexpr int kBoxColumns = WIDTH % 128 == 0 && !kIsFp32Result ? 64 : 32;
constexpr int kBoxRowBytes = kBoxColumns * (kIsFp32Result ? 4 : 2);
constexpr int kBoxBytes = kBoxRows * kBoxRowBytes;
constexpr int kBoxRegisters = kWarpRows * kBoxRowBytes / 4 / 32;
constexpr int kBoxes = WIDTH / kBoxColumns;
// A fourth warpgroup leaves no registers for late boxes.
constexpr int kLateBoxes = kIsFp32Result  ? least(kBoxes - 2, kSpareRegisters / kBoxRegisters)
                           : kStorers > 1 ? 0
                                          : kBoxes / 2;
constexpr int kEarlyBoxes = kBoxes - kLateBoxes;

// A tile leaves in moves of so many boxes: in 16 bits, in halves. All SMs end their tiles at about
// the same time, and an fp32 result takes so much of the memory's bandwidth that it is spread box
// by box.
constexpr int kMoveBoxes = kIsFp32Result ? 1 : kEarlyBoxes;
constexpr int kMoves = (kBoxes + kMoveBoxes - 1) / kMoveBoxes;
constexpr int kMoveBuffers = kEarlyBoxes / kMoveBoxes;

constexpr int kStages = (kBufferBytes - kMathWarpgroups * kEarlyBoxes * kBoxBytes) / kStageBytes;
static_assert(kStages >= 4);

// The scheduler is never more than a tile for each stage, and three more, ahead of any warp.
constexpr int kQueuedTiles = 16;
static_assert(kQueuedTiles >= kStages + 3);

// Where a TMA box starts in a tensor.
struct Corner {
  u32 column, row, plane;
};

// What a math warpgroup and its storer share, besides the boxes.
struct Handover {
  u64 full[kMoveBuffers], empty[kMoveBuffers];
  Corner at;    // Of the warpgroup's rows of the tile. The column is kNone after the last tile.
  u32 counter;  // As `Tile::counter`.
};

// The phases of a handover's barriers. Its buffers take a tile's moves in turn.
class Phases {
 public:
  DEVICE u32 parity(u32 move) const {
    return (odd_ >> move % kMoveBuffers ^ move / kMoveBuffers) % 2;
  }

  DEVICE void end_tile() {
#pragma unroll
    for (u32 move = 0; move < kMoves; move++) odd_ ^= 1 << move % kMoveBuffers;
  }

 private:
  u32 odd_ = 0;  // A bit for each buffer that the tiles before have used an odd number of times.
};

struct Shared {
  char stages[kStages][kStageBytes];
  char boxes[kMathWarpgroups][kEarlyBoxes * kBoxBytes];
  u64 stage_full[kStages], stage_empty[kStages];
  u64 tile_wanted, tile_ready[kQueuedTiles];
  Tile tiles[kQueuedTiles];
  Handover handovers[kMathWarpgroups];
};
static_assert(sizeof(Shared) <= kSharedBytes);
