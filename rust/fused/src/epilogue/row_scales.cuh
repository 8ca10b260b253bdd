// The product of FP8 inputs that have a scale for each row. Operands 0 and 1 are the scales of X
// and of W, and if HAS_BIAS is 1, operand 2 is a bias of the result's type.

// An all-gather brings X's scales with the rows, during the kernel, so no SM may keep a copy.
//
// The load is not volatile, which lets a lane's many calls share one for each row. It still follows
// the tile's ready flags, because the address depends on the tile's slot, which is read after them.
DEVICE float load_row_scale(const float *address) {
  float scale;
  asm("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(scale) : "l"(address));
  return scale;
}

DEVICE float2 epilogue(const Arguments &arguments, float2 sums, float, Place at) {
  // A place outside the product takes the scales at its edge, and is dropped.
  const u32 row = min(at.row, arguments.ranks * arguments.slot_rows - 1);
  const u32 pair = min(at.column, arguments.m - 2) / 2;
  const float of_x = load_row_scale(static_cast<const float *>(arguments.operands[0]) + row);
  const float2 of_w = __ldg(static_cast<const float2 *>(arguments.operands[1]) + pair);
  const float2 scaled = {sums.x * of_w.x, sums.y * of_w.y};
  if (!HAS_BIAS) return {scaled.x * of_x, scaled.y * of_x};
  const float2 bias = unpack(__ldg(static_cast<const u32 *>(arguments.operands[2]) + pair));
  return {fmaf(scaled.x, of_x, bias.x), fmaf(scaled.y, of_x, bias.y)};
}
