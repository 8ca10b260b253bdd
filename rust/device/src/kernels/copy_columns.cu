// Copies some columns of a matrix of 32-bit words into a matrix of another width.

#include "base.cuh"

// A thread takes so many rows of a column, which spreads the cost of its divisions.
constexpr u32 kRows = 8;

// The source is cut into blocks of `block_columns` columns, each stored as a matrix of its own.
extern "C" __global__ void te_overlap_copy_columns(u32 *__restrict__ to, u64 to_pitch,
                                                   const u32 *__restrict__ from, u64 block_columns,
                                                   u64 rows, u64 first, u64 columns) {
  for (u64 i = thread_index(); i < (rows + kRows - 1) / kRows * columns;
       i += u64{gridDim.x} * blockDim.x) {
    const u64 first_row = i / columns * kRows;
    const u64 column = i % columns;
    const u64 block = (first + column) / block_columns;
    const u32 *const source =
        from + block * rows * block_columns + (first + column) % block_columns;
    u32 words[kRows];
#pragma unroll
    for (u32 row = 0; row < kRows; row++) {
      if (first_row + row < rows) words[row] = source[(first_row + row) * block_columns];
    }
#pragma unroll
    for (u32 row = 0; row < kRows; row++) {
      if (first_row + row < rows) to[(first_row + row) * to_pitch + column] = words[row];
    }
  }
}
