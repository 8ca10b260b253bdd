// The product as it is.

DEVICE float2 epilogue(const Arguments &, float2 sums, float scale, Place) {
  return {sums.x * scale, sums.y * scale};
}
