// Copies some columns of a matrix of 32-bit words into a matrix of another width.

#include "base.cuh"

// The source is cut into blocks of `block_columns` columns, each stored as a matrix of its own.
extern "C" __global__ void te_overlap_copy_columns(u32 *to, u64 to_pitch, const u32 *from,
                                                   u64 block_columns, u64 rows, u64 first,
                                                   u64 columns) {
  for (u64 i = thread_index(); i < rows * columns; i += u64{gridDim.x} * blockDim.x) {
    const u64 row = i / columns;
    const u64 column = i % columns;
    const u64 block = (first + column) / block_columns;
    const u64 in_block = (first + column) % block_columns;
    to[row * to_pitch + column] = from[(block * rows + row) * block_columns + in_block];
  }
}
