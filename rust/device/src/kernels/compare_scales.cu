// Raises an alarm if any peer's scale differs from this rank's.

#include "base.cuh"

extern "C" __global__ void te_overlap_compare_scales(const u32 *own, const u32 *table, u32 count,
                                                     u32 rank, volatile u32 *alarm, u32 code,
                                                     u32 holds_stream) {
  bool differs = false;
  for (u32 peer = 0; peer < count; peer++) differs |= peer != rank && table[peer] != *own;
  if (!differs) return;
  if (*alarm == 0) *alarm = code;
  __threadfence_system();
  while (holds_stream && *alarm != 0) __nanosleep(1000000);
}
