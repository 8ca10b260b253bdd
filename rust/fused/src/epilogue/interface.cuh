// What a kernel and an epilogue agree on. The variant's epilogue is included here as
// "epilogue.cuh", and defines the function that is declared below.
#pragma once

#include "../common/arguments.cuh"

// Where two neighbouring elements of a row lie in the whole product.
struct Place {
  u32 row, column;
  // False outside the product, and in a tile that belongs to the call's other launch. The epilogue
  // must then write nothing, and its result is dropped.
  bool is_stored;
};

// The two values to store at `at`. The sums are still to be multiplied by `scale`, which is 1 but
// in FP8. In a reduce-scatter they are this rank's part, and both launches may pass over them.
DEVICE float2 epilogue(const Arguments &arguments, float2 sums, float scale, Place at);

#include "epilogue.cuh"
