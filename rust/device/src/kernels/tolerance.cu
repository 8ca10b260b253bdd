// Carries the bounds on an array's rounding errors through one more operation.

#include "values.cuh"

// The same as `Rounding` in tolerance.rs.
struct Rounding {
  float growth;
  float relative;
  float absolute;
  float smallest;
  float largest;
};

extern "C" __global__ void te_overlap_tolerance(Values values, u64 count, float *bounds,
                                                Rounding rounding) {
  const u64 index = thread_index();
  if (index >= count) return;
  const float stored = fabsf(values.stored(index));
  const float scale = values.factor();
  const float own = __fmaf_rn(rounding.relative, stored, rounding.smallest) / scale;
  const float bound = __fmaf_rn(rounding.growth, fabsf(bounds[index]), own) + rounding.absolute;
  bounds[index] = __fmaf_rn(bound, scale, stored) < rounding.largest ? bound : infinity();
}
