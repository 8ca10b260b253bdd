// The element types, and pairs of the 16-bit type D_TYPE.
#pragma once

#include "base.cuh"

#define DEVICE __device__ __forceinline__

// The values of Rust's `DType`.
#define FP32 1
#define FP16 2
#define BF16 3
#define E4M3 4
#define E5M2 5

DEVICE u32 lane_id() { return threadIdx.x % 32; }

// Rounds two values to a pair.
DEVICE u32 pack(float low, float high) {
  u32 pair = 0;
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
