// GPU memory, and random data to fill it with.
#ifndef TE_OVERLAP_BENCH_GPU_MEMORY_H_
#define TE_OVERLAP_BENCH_GPU_MEMORY_H_

#include <cuda_runtime_api.h>
#include <transformer_engine/transformer_engine.h>

#include <cstddef>
#include <vector>

namespace bench {

using transformer_engine::DType;

// Throws, naming `what`, unless `status` is success.
void check(cudaError_t status, const char *what);

// Device memory that only grows, so that most rows allocate nothing.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer &) = delete;
  Buffer &operator=(const Buffer &) = delete;
  ~Buffer() { cudaFree(data_); }

  // Makes room for `bytes`. Growing moves the buffer and loses its contents.
  char *reserve(size_t bytes);

  [[nodiscard]] char *data() const { return static_cast<char *>(data_); }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  void *data_ = nullptr;
  size_t size_ = 0;
};

// Fills device memory with normally distributed values of `type` (bf16, fp16 or E4M3), and waits
// for the GPU. A GEMM on zeros draws less power and runs faster than a real one. The deviation is
// 1, or in E4M3 64, as after scaling; those bytes are finite in E5M2 too.
void fill_with_noise(void *memory, size_t bytes, DType type);

// Chooses the values, before the first fill. Workers with equal seeds get equal data.
void seed_noise(size_t seed);

// The size of a bf16, fp16 or E4M3 value.
inline size_t element_bytes(DType type) { return type == DType::kFloat8E4M3 ? 1 : 2; }

// About a thousand values, evenly spread, of the `count` at `memory` on the device.
std::vector<double> spot_values(const void *memory, size_t count, DType type);

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_GPU_MEMORY_H_
