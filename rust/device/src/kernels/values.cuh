// An array whose type is known only when the kernel runs.
#pragma once

#include "elements.cuh"

// The same as `RawValues` in values.rs.
struct Values {
  const u8 *start;
  const float *scale;
  u32 type;
  u32 size;

  __device__ u32 bits(u64 index) const {
    if (size == 4) return reinterpret_cast<const u32 *>(start)[index];
    return size == 2 ? reinterpret_cast<const u16 *>(start)[index] : start[index];
  }

  // As it is stored, before it is divided by the scale.
  __device__ float stored(u64 index) const {
    const u32 word = bits(index);
    if (type == kF32) return decode<kF32>(word, 0);
    if (type == kF16) return decode<kF16>(word, 0);
    if (type == kBf16) return decode<kBf16>(word, 0);
    if (type == kE4M3) return decode<kE4M3>(word, 0);
    return type == kE5M2 ? decode<kE5M2>(word, 0) : static_cast<float>(word);
  }

  __device__ float factor() const { return scale == nullptr ? 1.0f : fabsf(*scale); }
};

__device__ inline float infinity() { return __uint_as_float(0x7f800000); }
