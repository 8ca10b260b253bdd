// From a math warp's accumulators to its storer: through the epilogue, rounded, and into the boxes.
#pragma once

#include "../epilogue/interface.cuh"
#include "barrier.cuh"
#include "wgmma.cuh"

// A lane's part of some boxes: elements of D, or in 16 bits pairs of them.
using EarlyValues = u32[kEarlyBoxes * kBoxRegisters];
using LateValues = u32[kLateBoxes > 0 ? kLateBoxes *kBoxRegisters : 1];

// Of each eight columns a lane holds two, in two rows that are eight apart.
DEVICE void round_tile(const Arguments &arguments, const Accumulators &sums, float scale,
                       Corner corner, EarlyValues &early, LateValues &late) {
  constexpr int kEarly = sizeof early / sizeof(u32);
  const auto value = [&](int i) -> u32 & { return i < kEarly ? early[i] : late[i - kEarly]; };
#pragma unroll
  for (int i = 0; i < WIDTH / 4; i++) {
    const u32 row = corner.row + lane_id() / 4 + i % 2 * 8;
    const u32 column = corner.column + i / 2 * 8 + lane_id() % 4 * 2;
    const bool is_stored =
        corner.plane < arguments.ranks && row < arguments.slot_rows && column < arguments.m;
    const Place at = {corner.plane * arguments.slot_rows + row, column, is_stored};
    const float2 two = epilogue(arguments, {sums[2 * i], sums[2 * i + 1]}, scale, at);
    if (kIsFp32Result) {
      value(2 * i) = __float_as_uint(two.x), value(2 * i + 1) = __float_as_uint(two.y);
    } else {
      value(i) = pack(two.x, two.y);
    }
  }
}

// Where 16 bytes lie in a warp's rows of the boxes, which are swizzled as the tensor map of D
// expects.
DEVICE u32 box_address(u32 boxes, u32 row, u32 vector) {
  constexpr u32 kRowVectors = kBoxRowBytes / 16;
  const u32 twist = kRowVectors == 8 ? row % 8 : row / 2 % 4;
  const u32 within = row * kRowVectors + (vector % kRowVectors ^ twist);
  return boxes + vector / kRowVectors * kBoxBytes + within * 16;
}

DEVICE uint4 load_shared(u32 from) {
  uint4 vector;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "r"(from)
               : "memory");
  return vector;
}

DEVICE void store_shared(u32 to, uint4 vector) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(vector.x), "r"(vector.y),
               "r"(vector.z), "r"(vector.w)
               : "memory");
}

// No store may still be reading these boxes.
template <int count>
DEVICE void fill_boxes(u32 boxes, const u32 *values) {
#pragma unroll
  for (int i = 0; i < count * kBoxRegisters; i += 4) {
    if (kIsFp32Result) {
      const u32 to = box_address(boxes, lane_id() / 4, i / 2 + lane_id() % 4 / 2);
      asm volatile("st.shared.v2.u32 [%0], {%1,%2}; st.shared.v2.u32 [%0 + %5], {%3,%4};" ::"r"(
                       to + lane_id() % 2 * 8),
                   "r"(values[i]), "r"(values[i + 1]), "r"(values[i + 2]), "r"(values[i + 3]),
                   "n"(8 * kBoxRowBytes)
                   : "memory");
    } else {
      const u32 to = box_address(boxes, lane_id() % 16, i / 2 + lane_id() / 16);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to),
                   "r"(values[i]), "r"(values[i + 1]), "r"(values[i + 2]), "r"(values[i + 3])
                   : "memory");
    }
  }
}

// A warp's rows of a tile on their way to D, in moves that can be spread over the next tile's MMAs.
class Outgoing {
 public:
  const u32 boxes;  // The warp's rows of the first box.
  LateValues late = {};
  Corner at = {kNone};  // The column is kNone when nothing is on its way.

  DEVICE Outgoing(Shared &shared, u32 warp)
      : boxes(shared_address(shared.boxes[warp / kWarpgroupWarps]) +
              warp % kWarpgroupWarps * kWarpRows * kBoxRowBytes),
        handover_(shared.handovers[warp / kWarpgroupWarps]),
        warp_(warp) {}

  // Frees the accumulators, and leaves the early values in the boxes.
  DEVICE void take(const Arguments &arguments, const Accumulators &sums, float scale,
                   const Tile &tile) {
    EarlyValues early;
    at = {tile.column, tile.row + kWarpRows * warp_, tile.slot};
    round_tile(arguments, sums, scale, at, early, late);
    describe(tile.counter);
    fill_boxes<kEarlyBoxes>(boxes, early);
  }

  // Hands the tile to the storer, from `move` on, and calls `meanwhile` between the moves.
  template <int move = 0, typename Work>
  DEVICE void store(Work meanwhile) {
    constexpr int kFirst = move * kMoveBoxes;
    if (at.column != kNone) {
      if constexpr (kFirst >= kEarlyBoxes) {
        await_empty(move);
        fill_boxes<least(kMoveBoxes, kBoxes - kFirst)>(
            boxes + kFirst % kEarlyBoxes * kBoxBytes,
            late + (kFirst - kEarlyBoxes) * kBoxRegisters);
      }
      arrive_as_warp(&handover_.full[move % kMoveBuffers]);
      if (move + 1 == kMoves) phases_.end_tile(), at.column = kNone;
    }
    if constexpr (move + 1 < kMoves) {
      meanwhile();
      store<move + 1>(meanwhile);
    }
  }

  DEVICE void flush() {
    store([] {});
  }

  // Stores what is left, and lets the storer end.
  DEVICE void close() {
    flush();
    describe(kNone);
    arrive_as_warp(&handover_.full[0]);
  }

 private:
  DEVICE void await_empty(u32 move) const {
    await_barrier(&handover_.empty[move % kMoveBuffers], phases_.parity(move) ^ 1);
  }

  // Waits until the storer has done with the tile before. It frees the buffers in order.
  DEVICE void describe(u32 counter) const {
    await_empty((kMoves - 1) % kMoveBuffers);
    if (warp_ % kWarpgroupWarps == 0) handover_.at = at, handover_.counter = counter;
  }

  Handover &handover_;
  const u32 warp_;
  Phases phases_;
};
