// The floating-point types, to and from fp32.
#pragma once

#include "base.cuh"

// In the order of `DType` in dtype.rs.
enum Type : u32 { kByte, kF32, kF16, kBf16, kE4M3, kE5M2 };

template <Type type>
constexpr int kSize = type == kF32 ? 4 : (type == kF16 || type == kBf16 ? 2 : 1);

__device__ inline float from_half(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(bits)));
  return value;
}

// Element `index` of a word.
template <Type type>
__device__ inline float decode(u32 word, int index) {
  const u32 bits = word >> (index * 8 * kSize<type>);
  if (type == kF32) return __uint_as_float(bits);
  if (type == kBf16) return __uint_as_float(bits << 16);
  if (type == kF16) return from_half(bits);
  if (type == kE5M2) return from_half(bits << 8);
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(word >> (index / 2 * 16))));
  return from_half(pair >> (index % 2 * 16));
#else
  // With its fields moved into those of an fp16, an E4M3 is too small by the difference in bias.
  const u32 magnitude = bits & 0x7f;
  return from_half(magnitude == 0x7f ? 0x7fff : ((bits & 0x80) << 8) | (magnitude << 7)) * 256.0f;
#endif
}

template <Type type>
__device__ inline u32 encode(float value) {
  if (type == kF32) return __float_as_uint(value);
  u16 bits;
  if (type == kF16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  if (type == kBf16) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
