// The FP8 scale that takes the largest of some amaxes to the type's largest value.

#include "base.cuh"

extern "C" __global__ void te_overlap_scale_from_amax(const float *amaxes, u32 count, float epsilon,
                                                      float largest, u32 mask, float *scale) {
  float amax = epsilon;
  for (u32 i = 0; i < count; i++) amax = fmaxf(amax, amaxes[i]);
  const float quotient = fminf(__fdiv_rn(largest, amax), __uint_as_float(0x7f7fffff));
  *scale = amax == 0.0f || isinf(amax) ? 1.0f : __uint_as_float(__float_as_uint(quotient) & mask);
}
