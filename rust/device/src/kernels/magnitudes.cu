// Copies floating-point values without their signs.

#include "values.cuh"

extern "C" __global__ void te_overlap_magnitudes(Values from, u64 count, u8 *to) {
  const u64 index = thread_index();
  if (index >= count) return;
  const u32 bits = from.bits(index);
  if (from.size == 4) reinterpret_cast<u32 *>(to)[index] = bits & 0x7fffffff;
  if (from.size == 2) reinterpret_cast<u16 *>(to)[index] = static_cast<u16>(bits & 0x7fff);
  if (from.size == 1) to[index] = static_cast<u8>(bits & 0x7f);
}
