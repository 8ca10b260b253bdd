// One row of the benchmark: a layer's operands, and TE's classes driven as PyTorch drives them.
#ifndef TE_OVERLAP_BENCH_LAYER_H_
#define TE_OVERLAP_BENCH_LAYER_H_

#include <transformer_engine/comm_gemm_overlap.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "channel.h"
#include "gpu_memory.h"

namespace bench {

using transformer_engine::CommOverlapCore;
using transformer_engine::TensorWrapper;

enum class Suite { kRing, kPipeline, kBulk };

// Whether A and B are transposed, as in a forward pass (TN), a dgrad (NN) and a wgrad (NT).
enum class Layout { kTN, kNN, kNT };

// What is given to an object's constructor, under the names of initialize_ub's `ub_cfgs`.
struct Options {
  Suite method = Suite::kRing;
  int num_sm = 0;
  int cga_size = 0;
  bool set_sm_margin = false;
  int num_splits = 0;
  bool aggregate = false;
};

// D [tokens, m] = B [tokens, k] x A, with a collective over `ranks`. In the bulk suite, NN and NT
// stand for the dgrad and the wgrad of that GEMM, and the collective moves [tokens, k].
struct Shape {
  Suite suite = Suite::kRing;
  bool gather = true;  // an all-gather, else a reduce-scatter
  size_t ranks = 0;
  DType input = DType::kBFloat16;
  size_t tokens = 0;
  size_t m = 0;
  size_t k = 0;
  Layout layout = Layout::kTN;

  [[nodiscard]] bool fp8() const { return input == DType::kFloat8E4M3; }
  [[nodiscard]] DType output() const { return fp8() ? DType::kBFloat16 : input; }

  // The type of what the collective moves, and the width and size of its buffer.
  [[nodiscard]] DType moved() const { return gather ? input : output(); }
  [[nodiscard]] size_t buffer_width() const { return gather || suite == Suite::kBulk ? k : m; }
  [[nodiscard]] size_t buffer_bytes() const;
};

// The memory that one layer after another uses.
struct Storage {
  Noise noise;
  Buffer a, b, d, scattered, workspace, scale;
};

class Layer {
 public:
  Layer(const Shape &shape, Storage &storage);

  [[nodiscard]] const Shape &shape() const { return shape_; }

  // Constructs an object for the layer, and fills its buffer with random data.
  [[nodiscard]] std::unique_ptr<CommOverlapCore> construct(int rank, const Options &options,
                                                           Channel &channel) const;

  [[nodiscard]] static const void *buffer_of(const CommOverlapCore &object);

  // Queues the whole GEMM on all SMs.
  void gemm(cudaStream_t stream);

  // Queues the overlapped operation.
  void call(CommOverlapCore &object, cudaStream_t stream);

  // Values from all over what a finished call has left on `rank`.
  [[nodiscard]] std::vector<double> result(const CommOverlapCore &object, size_t rank) const;

 private:
  [[nodiscard]] transformer_engine::CommOverlapType collective() const;

  Shape shape_;
  // Hopper has FP8 GEMMs in TN alone, so there TE keeps transposed copies for the backward pass.
  bool transa_, transb_;
  bool backward_;
  Noise &noise_;
  TensorWrapper a_, b_, d_, scattered_, workspace_, none_;
};

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_LAYER_H_
