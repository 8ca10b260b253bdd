// Translates between TE's tensors and the bridge's matrices.
#ifndef TE_OVERLAP_SHIM_TENSORS_H_
#define TE_OVERLAP_SHIM_TENSORS_H_

#include <transformer_engine/transformer_engine.h>

#include <array>
#include <cstddef>
#include <vector>

#include "te_overlap_bridge.h"

namespace te_overlap {

using transformer_engine::TensorWrapper;

// Addresses, streams and events cross the bridge as integers.
inline size_t to_integer(const void *pointer) { return reinterpret_cast<size_t>(pointer); }

template <typename Pointer = void *>
Pointer to_pointer(size_t integer) {
  return reinterpret_cast<Pointer>(integer);  // NOLINT(performance-no-int-to-ptr)
}

// The product of all dimensions but the last, and the last.
std::array<size_t, 2> flatten(const size_t *shape, size_t dimensions);

Matrix describe(NVTETensor tensor);
inline Matrix describe(const TensorWrapper &tensor) { return describe(tensor.data()); }

// A tensor on the matrix's memory. `shape` must flatten to the matrix's.
TensorWrapper view(const Matrix &matrix, const std::vector<size_t> &shape);
inline TensorWrapper view(const Matrix &matrix) { return view(matrix, {matrix.rows, matrix.cols}); }

}  // namespace te_overlap

#endif  // TE_OVERLAP_SHIM_TENSORS_H_
