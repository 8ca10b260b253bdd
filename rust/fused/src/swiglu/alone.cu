// SwiGLU as a kernel of its own, behind a library's GEMM. Each warp takes one subtile.

#include "../swiglu/swiglu.cuh"

extern "C" __global__ void te_overlap_swiglu(const __grid_constant__ SwigluArguments arguments,
                                             const uint4 *gradient) {
  const u32 subtile = thread_index() / 32;
  const u32 across = (arguments.vectors + kSubtileVectors - 1) / kSubtileVectors;
  const u32 first_row = subtile / across * kSubtileSide + subtile_row(0);
  const u32 vector = subtile % across * kSubtileVectors + subtile_vector();
  const auto is_inside = [&](u32 step) {
    return first_row + step < arguments.rows && vector < arguments.vectors;
  };
  Swiglu swiglu(arguments);
  GateAndUp inputs[kSubtileSteps];
  uint4 rows[kSubtileSteps];
#pragma unroll
  for (u32 step = 0; step < kSubtileSteps; step++) {
    if (!is_inside(step)) break;
    inputs[step] = swiglu.load(first_row + step, vector);
    if (SWIGLU == BACKWARD) rows[step] = gradient[(first_row + step) * arguments.vectors + vector];
  }
#pragma unroll
  for (u32 step = 0; step < kSubtileSteps; step++) {
    if (!is_inside(step)) break;
    const u32 row = first_row + step;
    if (SWIGLU == FORWARD) swiglu.forward(row, vector, inputs[step]);
    if (SWIGLU == BACKWARD) rows[step] = swiglu.backward(row, vector, inputs[step], rows[step]);
  }
  if (swiglu.transposes() && is_inside(0)) swiglu.store_transposed(first_row, vector, rows);
  swiglu.end();
}
