// The end of a reduce-scatter: a tile of this rank's slot is added to the peers' parts. As in the sum
// kernel, the parts have been rounded, and are added in fp32 and in rank order.
#pragma once

#include "store.cuh"

// A part is read once, so it must not push the GEMM's operands out of the cache.
DEVICE uint4 load_part(const uint4 *from) {
  uint4 vector;
  asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "l"(from)
               : "memory");
  return vector;
}

DEVICE uint4 load_own(u32 from) {
  uint4 vector;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "r"(from)
               : "memory");
  return vector;
}

// The running sums of one vector. Adding to -0 changes nothing.
struct Total {
  float2 pairs[4] = {{-0.0f, -0.0f}, {-0.0f, -0.0f}, {-0.0f, -0.0f}, {-0.0f, -0.0f}};

  DEVICE void add(uint4 vector) {
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 part = unpack(words[i]);
      pairs[i].x += part.x, pairs[i].y += part.y;
    }
  }

  DEVICE uint4 rounded() const {
    const auto word = [&](int i) { return pack(pairs[i].x, pairs[i].y); };
    return {word(0), word(1), word(2), word(3)};
  }
};

// Sums half of a warp's rows of a tile. It goes through the boxes so that lanes take whole vectors.
template <int count>
DEVICE void sum_half(const Arguments &arguments, u32 boxes, const u32 (&half)[count], Corner at) {
  constexpr u32 kRowVectors = count / 2, kEach = kWarpRows * kRowVectors / 32;
  const u32 pitch = arguments.m / 8;
  const auto row = [](u32 i) { return (lane_id() + 32 * i) / kRowVectors; };
  const auto vector = [](u32 i) { return (lane_id() + 32 * i) % kRowVectors; };
  u32 offsets[kEach];  // kNone outside the slot.
#pragma unroll
  for (u32 i = 0; i < kEach; i++) {
    const u32 y = at.row + row(i), x = at.column / 8 + vector(i);
    offsets[i] = y < arguments.slot_rows && x < pitch ? y * pitch + x : kNone;
  }
  fill_boxes(boxes, half);
  __syncwarp();

  Total totals[kEach];
  const uint4 *part = arguments.parts;
#pragma unroll 1
  for (u32 rank = 0; rank < arguments.ranks; rank++, part += u64{arguments.slot_rows} * pitch) {
    uint4 vectors[kEach];
    if (rank == arguments.rank) {
#pragma unroll
      for (u32 i = 0; i < kEach; i++) vectors[i] = load_own(box_address(boxes, row(i), vector(i)));
    } else {
#pragma unroll
      for (u32 i = 0; i < kEach; i++) vectors[i] = load_part(part + (offsets[i] == kNone ? 0 : offsets[i]));
    }
#pragma unroll
    for (u32 i = 0; i < kEach; i++) totals[i].add(vectors[i]);
  }
#pragma unroll
  for (u32 i = 0; i < kEach; i++) {
    if (offsets[i] != kNone) arguments.total[offsets[i]] = totals[i].rounded();
  }
}
