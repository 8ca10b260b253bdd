#include "operands.h"

#include <transformer_engine/gemm.h>

#include <algorithm>
#include <vector>

namespace bench {
namespace {

using Dims = std::vector<size_t>;

constexpr size_t kWorkspaceBytes = kStreams * ((size_t{32} << 20U) + 1024);
// The side of a block that shares a scale.
constexpr size_t kBlock = 128;

// D [rows, columns], from products over `inner`.
struct Product {
  size_t rows, columns, inner;
};

Product product_of(const Shape &shape) {
  if (shape.layout == Layout::kNT) return {shape.m, shape.k, shape.tokens};
  if (shape.layout == Layout::kNN && shape.suite == Suite::kBulk) {
    return {shape.tokens, shape.k, shape.m};
  }
  return {shape.tokens, shape.m, shape.k};
}

Dims scales_of(NVTEScalingMode mode, size_t rows, size_t columns) {
  const auto padded = [](size_t count) { return (count + 3) / 4 * 4; };
  if (mode == NVTE_BLOCK_SCALING_1D) return {columns / kBlock, padded(rows)};
  if (mode == NVTE_BLOCK_SCALING_2D) return {rows / kBlock, padded(columns / kBlock)};
  return {1};
}

}  // namespace

Operands::Operands(const Shape &row, Storage &storage)
    : shape(row),
      transa(shape.fp8() || shape.layout == Layout::kTN),
      transb(!shape.fp8() && shape.layout == Layout::kNT),
      grad(shape.layout != Layout::kTN),
      // comm_gemm.h and matmul.h always accumulate exactly, and TE's modules in a backward pass.
      split_accumulator(grad || shape.suite == Suite::kCommGemm || shape.suite == Suite::kC),
      workspace(storage.workspace.reserve(kWorkspaceBytes), Dims{kWorkspaceBytes}, DType::kByte),
      none(nullptr, Dims{0}, shape.output()) {
  // As in TE's recipe, weights have square blocks and activations blocks of one row.
  const bool has_blocks = shape.format == Format::kBlockFp8;
  const auto a_mode = has_blocks ? NVTE_BLOCK_SCALING_2D : NVTE_DELAYED_TENSOR_SCALING;
  const auto b_mode = has_blocks ? NVTE_BLOCK_SCALING_1D : NVTE_DELAYED_TENSOR_SCALING;
  const std::vector<float> ones(has_blocks ? (shape.tokens + shape.m) * shape.k / kBlock : 1, 1);
  const size_t scale_bytes = ones.size() * sizeof(float);
  void *scales = storage.scales.reserve(scale_bytes);
  check(cudaMemcpy(scales, ones.data(), scale_bytes, cudaMemcpyDefault), "setting the FP8 scales");

  const auto matrix = [&](Buffer &memory, size_t rows, size_t columns, DType type,
                          NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING) {
    const size_t bytes = rows * columns * element_bytes(type);
    fill_with_noise(memory.reserve(bytes), bytes, type);
    float *scale_inv = type == DType::kFloat8E4M3 ? static_cast<float *>(scales) : nullptr;
    return TensorWrapper(memory.data(), Dims{rows, columns}, type, nullptr, nullptr, scale_inv,
                         scales_of(mode, rows, columns), mode);
  };
  const auto [rows, columns, inner] = product_of(shape);
  a = transa ? matrix(storage.a, columns, inner, shape.input(), a_mode)
             : matrix(storage.a, inner, columns, shape.input());
  b = transb ? matrix(storage.b, inner, rows, shape.input())
             : matrix(storage.b, rows, inner, shape.input(), b_mode);
  own_b = matrix(storage.b, rows / shape.ranks, inner, shape.input(), b_mode);
  d = matrix(storage.d, rows, columns, shape.output());
  scattered = matrix(storage.scattered, shape.tokens / shape.ranks, shape.m, shape.output());
}

void Operands::gemm(cudaStream_t stream) {
  nvte_cublas_gemm(a.data(), b.data(), d.data(), none.data(), none.data(), transa, transb, grad,
                   workspace.data(), /*accumulate=*/false, split_accumulator, /*math_sm_count=*/0,
                   stream);
}

}  // namespace bench
