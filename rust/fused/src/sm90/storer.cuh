// The warp that stores a math warpgroup's boxes, and counts them. The fences and the start of a
// store take hundreds of cycles, for which a math warp would leave the tensor cores idle.
#pragma once

#include "../common/flags.cuh"
#include "tma.cuh"

// Returns when the boxes of a move have been read.
DEVICE void store_move(const Arguments &arguments, Corner tile, u32 move, u32 boxes) {
  // It also covers the math warps' writes, which the barrier has ordered before it.
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  for (u32 box = move * kMoveBoxes; box < least((move + 1) * kMoveBoxes, kBoxes); box++) {
    const Corner at = {tile.column + box * kBoxColumns, tile.row, tile.plane};
    (ADDS_TO_RESULT ? add_box : store_box)(arguments.d, at, boxes + box % kEarlyBoxes * kBoxBytes);
  }
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void store_tiles(const Arguments &arguments, Shared &shared, u32 warpgroup) {
  const Handover &handover = shared.handovers[warpgroup];
  for (Phases phases;; phases.end_tile()) {
    Corner at;
    u32 counter;
#pragma unroll
    for (u32 move = 0; move < kMoves; move++) {
      const u32 buffer = move % kMoveBuffers;
      await_barrier(&handover.full[buffer], phases.parity(move));
      if (move == 0) at = handover.at, counter = handover.counter;
      if (at.column == kNone) return;
      if (lane_id() == 0) store_move(arguments, at, move, shared_address(shared.boxes[warpgroup]));
      arrive_as_warp(&handover.empty[buffer]);
    }
    count_stores(arguments, counter);
  }
}
