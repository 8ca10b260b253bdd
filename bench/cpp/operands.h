// The operands of one row of single calls, and its GEMM without any overlap.
#ifndef TE_OVERLAP_BENCH_OPERANDS_H_
#define TE_OVERLAP_BENCH_OPERANDS_H_

#include <transformer_engine/transformer_engine.h>

#include <cstddef>

#include "gpu_memory.h"

namespace bench {

using transformer_engine::TensorWrapper;

// The first three are the methods of TE's classes.
enum class Suite { kRing, kPipeline, kBulk, kCommGemm, kC };

enum class Op { kGather, kScatter, kReduce };

enum class Format { kBf16, kFp16, kFp8, kBlockFp8 };

// Whether A and B are transposed, as in a forward pass (TN), a dgrad (NN) and a wgrad (NT).
enum class Layout { kTN, kNN, kNT };

// D [tokens, m] = B [tokens, k] x A, with a collective over `ranks`. In the bulk suite, NN and NT
// stand for the dgrad and the wgrad of that GEMM, and the collective moves [tokens, k].
struct Shape {
  Suite suite = Suite::kRing;
  Op op = Op::kGather;
  size_t ranks = 0;
  Format format = Format::kBf16;
  size_t tokens = 0;
  size_t m = 0;
  size_t k = 0;
  Layout layout = Layout::kTN;

  [[nodiscard]] bool gathers() const { return op == Op::kGather; }
  [[nodiscard]] bool fp8() const { return format == Format::kFp8 || format == Format::kBlockFp8; }
  [[nodiscard]] DType output() const {
    return format == Format::kFp16 ? DType::kFloat16 : DType::kBFloat16;
  }
  [[nodiscard]] DType input() const { return fp8() ? DType::kFloat8E4M3 : output(); }

  // The type of what the collective moves, and the width and size of its buffer.
  [[nodiscard]] DType moved() const { return gathers() ? input() : output(); }
  [[nodiscard]] size_t buffer_width() const { return gathers() || suite == Suite::kBulk ? k : m; }
  [[nodiscard]] size_t buffer_bytes() const {
    return tokens * buffer_width() * element_bytes(moved());
  }
  // How many slots of the buffer a rank sends.
  [[nodiscard]] size_t slots_sent() const { return (op == Op::kReduce ? 2 : 1) * (ranks - 1); }
};

// The memory that one row after another uses.
struct Storage {
  Buffer a, b, d, scattered, workspace, scales;
};

struct Operands {
  Operands(const Shape &shape, Storage &storage);

  // Queues the whole GEMM on all SMs.
  void gemm(cudaStream_t stream);

  Shape shape;
  // Hopper has FP8 GEMMs in TN alone, so there TE keeps transposed copies for the backward pass.
  bool transa, transb;
  bool grad;
  bool split_accumulator;
  TensorWrapper a, b, d, workspace, none;
  TensorWrapper own_b;      // one rank's rows of B
  TensorWrapper scattered;  // one rank's rows of a sum
};

// The streams that TE's PyTorch modules give an object on Hopper and later.
constexpr int kStreams = 3;

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_OPERANDS_H_
