// From a warp's accumulators to D: through the epilogue, rounded, and through shared memory.
#pragma once

#include "../common/flags.cuh"
#include "../epilogue/interface.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

// A warp's rows of a tile, as pairs of D's elements.
using EarlyHalf = u32[kEarlyBoxes * kBoxRegisters];
using LateHalf = u32[kLateBoxes * kBoxRegisters];

// Of each eight columns a lane holds two, in two rows that are eight apart.
DEVICE void round_tile(const Arguments &arguments, const Accumulators &sums, float scale,
                       Corner corner, EarlyHalf &early, LateHalf &late) {
  constexpr int kEarly = sizeof early / sizeof(u32);
#pragma unroll
  for (int i = 0; i < WIDTH / 4; i++) {
    const u32 row = corner.row + lane_id() / 4 + i % 2 * 8;
    const u32 column = corner.column + i / 2 * 8 + lane_id() % 4 * 2;
    const bool is_stored =
        corner.plane < arguments.ranks && row < arguments.slot_rows && column < arguments.m;
    const Place at = {corner.plane * arguments.slot_rows + row, column, is_stored};
    const float2 values = epilogue(arguments, {sums[2 * i], sums[2 * i + 1]}, scale, at);
    (i < kEarly ? early[i] : late[i - kEarly]) = pack(values.x, values.y);
  }
}

// Where 16 bytes lie in a warp's boxes, which are swizzled as the tensor map of D expects.
DEVICE u32 box_address(u32 boxes, u32 row, u32 vector) {
  constexpr u32 kRowVectors = kBoxColumns / 8;
  const u32 twist = kRowVectors == 8 ? row % 8 : row / 2 % 4;
  const u32 within = row * kRowVectors + (vector % kRowVectors ^ twist);
  return boxes + vector / kRowVectors * kBoxBytes + within * 16;
}

template <int count>
DEVICE void fill_boxes(u32 boxes, const u32 (&half)[count]) {
  await_stores_read();
#pragma unroll
  for (int i = 0; i < count; i += 4) {
    const u32 to = box_address(boxes, lane_id() % 16, i / 2 + lane_id() / 16);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to),
                 "r"(half[i]), "r"(half[i + 1]), "r"(half[i + 2]), "r"(half[i + 3])
                 : "memory");
  }
}

// A tile on its way to D, in three moves that can be spread over the next tile's MMAs.
// At first its early half is in the boxes.
struct Outgoing {
  LateHalf late = {};
  Corner at = {kNone};
  u32 counter = kNone;

  DEVICE void store_early(const Arguments &arguments, u32 boxes) const {
    if (at.column != kNone) store_boxes<kEarlyBoxes>(arguments, boxes, 0);
  }

  DEVICE void store_late(const Arguments &arguments, u32 boxes) const {
    if (at.column == kNone) return;
    fill_boxes(boxes, late);
    store_boxes<kLateBoxes>(arguments, boxes, kEarlyBoxes);
  }

  DEVICE void count(const Arguments &arguments) {
    count_stores(arguments, counter);
    at.column = counter = kNone;
  }

  DEVICE void flush(const Arguments &arguments, u32 boxes) {
    store_early(arguments, boxes);
    store_late(arguments, boxes);
    count(arguments);
  }

 private:
  template <int count>
  DEVICE void store_boxes(const Arguments &arguments, u32 boxes, u32 first) const {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (lane_id() == 0) {
#pragma unroll
      for (u32 box = 0; box < count; box++) {
        const Corner corner = {at.column + (first + box) * kBoxColumns, at.row, at.plane};
        store_box(arguments.d, corner, boxes + box * kBoxBytes);
      }
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
    __syncwarp();
  }
};
