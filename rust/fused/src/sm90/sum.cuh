// The end of a reduce-scatter: a tile of this rank's slot is added to the peers' parts. As in the
// sum kernel, the parts have been rounded, and are added in fp32 and in rank order.
#pragma once

#include "../common/flags.cuh"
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

DEVICE void prefetch_part(const uint4 *from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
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

// There is nothing to do while a sum loads.
struct Idle {};

// Half of a warp's rows of a tile. It lies in the boxes, from which lanes can take whole vectors.
// A half that `lacks_registers` cannot keep loads in flight during the next tile's MMAs.
template <int boxes, bool lacks_registers>
struct Half {
  static constexpr u32 kRowVectors = boxes * kBoxColumns / 8;
  static constexpr u32 kVectors = kWarpRows * kRowVectors / 32;  // For each lane.

  const Arguments &arguments;
  u32 address;
  Corner at;

  DEVICE static u32 row(u32 i) { return (lane_id() + 32 * i) / kRowVectors; }
  DEVICE static u32 vector(u32 i) { return (lane_id() + 32 * i) % kRowVectors; }
  DEVICE uint4 own(u32 i) const { return load_shared(box_address(address, row(i), vector(i))); }
  DEVICE bool is_peer(u32 rank) const { return rank < arguments.ranks && rank != arguments.rank; }
  DEVICE u64 part_vectors() const { return u64{arguments.slot_rows} * (arguments.m / 8); }

  // Where this lane's vector `i` lies in a slot, or kNone.
  DEVICE u32 offset(u32 i) const {
    const u32 y = at.row + row(i), x = at.column / 8 + vector(i), pitch = arguments.m / 8;
    return y < arguments.slot_rows && x < pitch ? y * pitch + x : kNone;
  }

  // Takes one rank at a time, which has the most loads in flight.
  DEVICE void sum(Idle) const {
    u32 offsets[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; i++) offsets[i] = offset(i);
    Total totals[kVectors];
    const uint4 *part = arguments.parts;
#pragma unroll 1
    for (u32 rank = 0; rank < arguments.ranks; rank++, part += part_vectors()) {
      uint4 vectors[kVectors];
      if (rank == arguments.rank) {
#pragma unroll
        for (u32 i = 0; i < kVectors; i++) vectors[i] = own(i);
      } else {
#pragma unroll
        for (u32 i = 0; i < kVectors; i++) {
          vectors[i] = load_part(part + (offsets[i] == kNone ? 0 : offsets[i]));
        }
      }
#pragma unroll
      for (u32 i = 0; i < kVectors; i++) totals[i].add(vectors[i]);
    }
#pragma unroll
    for (u32 i = 0; i < kVectors; i++) {
      if (offsets[i] != kNone) arguments.total[offsets[i]] = totals[i].rounded();
    }
  }

  // Takes one vector at a time, which needs few registers, and calls `meanwhile` while each loads.
  template <typename Work>
  DEVICE void sum(Work meanwhile) const {
#pragma unroll 1
    for (u32 i = 0; i < kVectors; i++) {
      const u32 to = offset(i);
      const uint4 *const first = arguments.parts + (to == kNone ? 0 : to);
      if (lacks_registers) {
#pragma unroll
        for (u32 rank = 0; rank < kMaxRanks; rank++) {
          if (is_peer(rank)) prefetch_part(first + rank * part_vectors());
        }
        meanwhile();
      }
      uint4 vectors[kMaxRanks] = {};
#pragma unroll
      for (u32 rank = 0; rank < kMaxRanks; rank++) {
        if (is_peer(rank)) vectors[rank] = load_part(first + rank * part_vectors());
      }
      if (!lacks_registers) meanwhile();
      Total total;
#pragma unroll
      for (u32 rank = 0; rank < kMaxRanks; rank++) {
        if (rank < arguments.ranks) total.add(rank == arguments.rank ? own(i) : vectors[rank]);
      }
      if (to != kNone) arguments.total[to] = total.rounded();
      __syncwarp();
    }
  }
};

// Two sets of wide accumulators and the late half fill the registers.
using EarlySum = Half<kEarlyBoxes, (SPLIT_ACCUMULATION && WIDTH > 160)>;
using LateSum = Half<kBoxes / 2, false>;

// Sums an outgoing tile, once the peers' parts are there. If the wait for them gives up, the tile
// is moved below the slot's last row, where nothing is stored.
template <typename Work>
DEVICE void sum_tile(const Arguments &arguments, Outgoing &tile, Work meanwhile) {
  if (!arguments.is_retry && !(await_ready_flag(arguments, 0) & 1))
    tile.at.row = arguments.slot_rows;
  __syncwarp();
  EarlySum{arguments, tile.boxes, tile.at}.sum(meanwhile);
  __syncwarp();
  fill_boxes<kLateBoxes>(tile.boxes, tile.late);
  __syncwarp();
  tile.at.column += kEarlyBoxes * kBoxColumns;
  LateSum{arguments, tile.boxes, tile.at}.sum(meanwhile);
  tile.at.column = kNone;
}
