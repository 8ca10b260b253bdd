// The little of CUDA that the tests need, with the host device's equivalent.
#ifndef TE_OVERLAP_TESTS_HARNESS_DEVICE_H_
#define TE_OVERLAP_TESTS_HARNESS_DEVICE_H_

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>

namespace te_overlap::test {

bool on_gpu();
bool has_graphs();

// These ask in a child, so that the caller can still fork ranks.
int count_gpus();
bool has_fused_gemm();

// Everything below is for ranks only.

// Takes a GPU by rank, sharing if there are too few.
void open_device(int rank);

void check_cuda(cudaError_t status, const char *call);

// The stream on which this rank works. Null on the host device, where work is done at once.
cudaStream_t &main_stream();

// Copies in stream order, between any two kinds of memory.
void copy(void *to, const void *from, size_t bytes, cudaStream_t stream = main_stream());
void synchronize();

// Holds back the work queued on `stream` after this.
void delay(cudaStream_t stream, std::chrono::microseconds time);

// Device memory whose every byte starts as `kUnwritten`, a NaN in each floating-point type.
using Memory = std::unique_ptr<char, void (*)(void *)>;
constexpr char kUnwritten = '\xff';
Memory allocate(size_t bytes);

// The work that `queue` puts on the main stream, captured in the strict mode that PyTorch uses.
class Graph {
 public:
  explicit Graph(const std::function<void()> &queue);
  Graph(const Graph &) = delete;
  Graph &operator=(const Graph &) = delete;
  ~Graph();

  [[nodiscard]] size_t nodes() const;
  void replay();

 private:
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_DEVICE_H_
