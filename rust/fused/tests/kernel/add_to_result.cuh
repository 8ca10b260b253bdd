// An epilogue for the tests, which shows a tile that is stored twice: it adds the product to what
// is in the result. Operand 0 is the result.

DEVICE float2 epilogue(const Arguments &arguments, float2 sums, float scale, Place at) {
  const u32 *const pairs = static_cast<const u32 *>(arguments.operands[0]);
  const float2 old = unpack(at.is_stored ? pairs[(at.row * arguments.m + at.column) / 2] : 0);
  return {fmaf(sums.x, scale, old.x), fmaf(sums.y, scale, old.y)};
}
