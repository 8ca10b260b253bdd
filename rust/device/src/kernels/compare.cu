// Finds the first element that is not what it should be, and shows it to the CPU.

#include "values.cuh"

// The same as `CompareArguments` in compare.rs.
struct CompareArguments {
  Values actual;
  Values expected;
  u64 count;
  const float *bounds;
  u64 *remaining;  // How many elements there are from the first wrong one on, or 0.
  volatile u64 *finding;
  u64 tag;
  u64 call;
  const volatile u32 *alarm;
  u64 holds_for_ever;
};

extern "C" __global__ void te_overlap_compare(CompareArguments it) {
  const u64 index = thread_index();
  if (index >= it.count) return;
  const float actual = it.actual.stored(index);
  const float expected = it.expected.stored(index);
  bool is_right = false;
  if (it.bounds == nullptr) {
    const bool both_nan = isnan(actual) && isnan(expected);
    is_right = it.actual.bits(index) == it.expected.bits(index) || both_nan;
  } else {
    const float bound = it.bounds[index];
    is_right = bound == infinity() || fabsf(actual - expected) / it.actual.factor() <= bound;
  }
  if (!is_right) atomicMax(it.remaining, it.count - index);
}

extern "C" __global__ void te_overlap_show_finding(CompareArguments it) {
  if (*it.remaining == 0) return;
  const u64 index = it.count - *it.remaining;
  *it.remaining = 0;
  if (it.finding[0] == 0) {
    const float scale = it.actual.factor();
    it.finding[1] = it.call;
    it.finding[2] = index;
    it.finding[3] = __float_as_uint(it.actual.stored(index) / scale);
    it.finding[4] = __float_as_uint(it.expected.stored(index) / scale);
    it.finding[5] = it.bounds == nullptr ? 0 : __float_as_uint(it.bounds[index]);
    __threadfence_system();
    it.finding[0] = it.tag;
    __threadfence_system();
  }
  while (it.holds_for_ever != 0 || *it.alarm == 0) __nanosleep(1000000);
}
