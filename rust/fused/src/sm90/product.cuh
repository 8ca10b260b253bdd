// A math warp's way through the stages: the product of one tile, some k blocks at a time.
#pragma once

#include "barrier.cuh"
#include "wgmma.cuh"

class Multiplier {
 public:
  // Lanes 0 and 1 free a stage in the cluster's CTAs 0 and 1, as both have loaded into it.
  DEVICE Multiplier(const Shared &shared, u32 warp)
      : shared_(shared),
        warpgroup_(warp / 4),
        empty_barriers_(cluster_address(shared.stage_empty, lane_id() % 2)) {}

  // Takes the first of a tile's `blocks`.
  DEVICE void begin(Accumulators &sums, u32 blocks) {
    left_ = blocks - 1;
    multiply_block<Product::kStarts>(sums, acquire(), warpgroup_);
    if (SPLIT_ACCUMULATION) finish_block(sums);
  }

  // Takes up to `blocks` more.
  DEVICE void add(Accumulators &sums, u32 blocks) {
    blocks = min(blocks, left_);
    left_ -= blocks;
#pragma unroll 1
    for (; blocks > 0; blocks--) {
      if (SPLIT_ACCUMULATION) {
        Accumulators block_sums;
        multiply_block<Product::kStarts>(block_sums, acquire(), warpgroup_);
        finish_block(block_sums);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) sums[i] += block_sums[i];
      } else {
        const u32 previous = in_use_;
        multiply_block<Product::kAdds>(sums, acquire(), warpgroup_);
        await_products<1>();
        release(previous);
      }
    }
  }

  // Takes the rest, and waits for the sums.
  DEVICE void end(Accumulators &sums) {
    add(sums, left_);
    if (!SPLIT_ACCUMULATION) finish_block(sums);
  }

 private:
  DEVICE u32 acquire() {
    await_barrier(&shared_.stage_full[at_.index], at_.parity);
    in_use_ = at_.index;
    at_.advance();
    return shared_address(shared_.stages[in_use_]);
  }

  DEVICE void release(u32 stage) const {
    if (lane_id() < 2) arrive(empty_barriers_ + sizeof(u64) * stage);
  }

  DEVICE void finish_block(Accumulators &sums) const {
    await_products<0>();
    release(in_use_);
    pin(sums);
  }

  const Shared &shared_;
  const u32 warpgroup_, empty_barriers_;
  Cursor<kStages> at_;
  u32 in_use_ = 0, left_ = 0;
};
