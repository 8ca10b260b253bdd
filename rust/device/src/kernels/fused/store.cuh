// From a warp's accumulators to D: scaled, with the bias, rounded, and through shared memory.
#pragma once

#include "progress.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

DEVICE u32 pack(float low, float high) {
  u32 pair;
  if (D_TYPE == FP16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if (D_TYPE == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack(u32 pair) {
  if (D_TYPE == BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 values;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

// A warp's rows of a tile, as pairs of D's elements.
using EarlyHalf = u32[kEarlyBoxes * kBoxRegisters];
using LateHalf = u32[kLateBoxes * kBoxRegisters];

// Of each eight columns a lane holds two, in two rows.
DEVICE void round_tile(const Arguments &arguments, const Accumulators &sums, float scale,
                       u32 first_column, EarlyHalf &early, LateHalf &late) {
  constexpr int kEarly = sizeof early / sizeof(u32);
#pragma unroll
  for (int i = 0; i < WIDTH / 4; i++) {
    float low = sums[2 * i], high = sums[2 * i + 1];
    if (HAS_BIAS) {
      const u32 column = first_column + i / 2 * 8 + lane_id() % 4 * 2;
      const float2 bias = unpack(column < arguments.m ? __ldg(arguments.bias + column / 2) : 0);
      low = fmaf(low, scale, bias.x), high = fmaf(high, scale, bias.y);
    } else if (kIsFp8) {
      low *= scale, high *= scale;
    }
    (i < kEarly ? early[i] : late[i - kEarly]) = pack(low, high);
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

// A tile on its way to D, in three moves that can be spread over the next tile's products.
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
