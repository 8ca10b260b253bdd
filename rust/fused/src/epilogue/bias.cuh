// The product with a bias added to each row. Operand 0 is the bias, of the result's type.

DEVICE float2 epilogue(const Arguments &arguments, float2 sums, float scale, Place at) {
  const u32 *const pairs = static_cast<const u32 *>(arguments.operands[0]);
  const float2 bias = unpack(at.column < arguments.m ? __ldg(pairs + at.column / 2) : 0);
  return {fmaf(sums.x, scale, bias.x), fmaf(sums.y, scale, bias.y)};
}
