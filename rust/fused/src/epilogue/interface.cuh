// What a kernel and an epilogue agree on. The variant's epilogue is included here as
// "epilogue.cuh", and defines the function that is declared below.
#pragma once

#include "../common/arguments.cuh"

// Two values as a pair of a 16-bit result's elements, and back.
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

// Where two neighbouring elements of a row lie in the whole product.
struct Place {
  u32 row, column;
  // False outside the product, and in a tile that belongs to the call's other launch. The epilogue
  // must then write nothing, and its result is dropped.
  bool is_stored;
};

// The two values to store at `at`. The sums are still to be multiplied by `scale`, which is 1 but
// in FP8. In a reduce-scatter they are this rank's part, and both launches may pass over them.
DEVICE float2 epilogue(const Arguments &arguments, float2 sums, float scale, Place at);

#include "epilogue.cuh"
