// A math warp's way through the stages: the product of one tile, some k blocks at a time.
#pragma once

#include "barrier.cuh"
#include "wgmma.cuh"

class Multiplier {
 public:
  DEVICE Multiplier(const Shared &shared, u32 warp)
      : shared_(shared), inputs_(shared_address(shared.stages), warp / kWarpgroupWarps) {}

#if SPLIT_ACCUMULATION
  // Starts a tile of so many `blocks`. Adding to -0 changes nothing. If the first MMA wrote the
  // totals, each would lie in one register bank with what is added to it, which halves the rate of
  // the additions.
  DEVICE void begin(Accumulators &sums, u32 blocks) {
    left_ = blocks;
#pragma unroll
    for (float &sum : sums) sum = -0.0f;
  }

  // Takes up to `blocks` more. One warpgroup adds while the other's MMAs run. Those of half a tile
  // are so short that a warpgroup must acquire its next stage during its own.
  DEVICE void add(Accumulators &sums, u32 blocks) {
    constexpr bool kAcquiresAhead = MMA_WIDTH < WIDTH;
    blocks = take(blocks);
    if (kAcquiresAhead && blocks > 0) acquire();
#pragma unroll 1
    for (; blocks > 0; blocks--) {
      const u32 stage = kAcquiresAhead ? in_use_ : acquire();
      MmaSums part;
#pragma unroll
      for (int column = 0; column < WIDTH; column += MMA_WIDTH) {
        if (column == 0) multiply_block<Product::kStarts>(part, inputs_, stage);
        if (column > 0) multiply_block<Product::kRestarts>(part, inputs_, stage, column);
        const bool is_last = column + MMA_WIDTH == WIDTH;
        if (kAcquiresAhead && is_last && blocks > 1) acquire();
        await_products<0>();
        if (is_last) release(stage);
        pin(part);
#pragma unroll
        for (int i = 0; i < MMA_WIDTH / 2; i++) sums[column / 2 + i] += part[i];
      }
    }
  }

  // Takes the rest.
  DEVICE void end(Accumulators &sums) { add(sums, left_); }
#else
  // Takes the first of a tile's `blocks`.
  DEVICE void begin(Accumulators &sums, u32 blocks) {
    left_ = blocks - 1;
    multiply_block<Product::kStarts>(sums, inputs_, acquire());
  }

  // Takes up to `blocks` more. The last is still in flight afterwards.
  DEVICE void add(Accumulators &sums, u32 blocks) {
#pragma unroll 1
    for (blocks = take(blocks); blocks > 0; blocks--) {
      const u32 previous = in_use_;
      multiply_block<Product::kAdds>(sums, inputs_, acquire());
      await_products<1>();
      release(previous);
    }
  }

  // Takes the rest, and waits for the sums.
  DEVICE void end(Accumulators &sums) {
    add(sums, left_);
    await_products<0>();
    release(in_use_);
    pin(sums);
  }
#endif

 private:
  DEVICE u32 take(u32 blocks) {
    blocks = min(blocks, left_);
    left_ -= blocks;
    return blocks;
  }

  DEVICE u32 acquire() {
    await_barrier(&shared_.stage_full[at_.index], at_.parity);
    in_use_ = at_.index;
    at_.advance();
    return in_use_;
  }

  // In both CTAs of the cluster, as both have loaded into it.
  DEVICE void release(u32 stage) const {
    if (elect()) {
      for (u32 rank = 0; rank < CLUSTER_SIZE; rank++) {
        arrive(cluster_address(&shared_.stage_empty[stage], rank));
      }
    }
  }

  const Shared &shared_;
  const Inputs inputs_;
  Cursor<kStages> at_;
  u32 in_use_ = 0, left_ = 0;
};
