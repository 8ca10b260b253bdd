#include "gpu_memory.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {
namespace {

// 16 times a prime: copies stay aligned, and neighbouring rows of a matrix never repeat.
constexpr size_t kPatternElements = size_t{16} * 65537;

// Calls `visit` with a zero of the C++ type that `type` names.
template <typename Visit>
auto with_element(DType type, const Visit &visit) {
  if (type == DType::kBFloat16) return visit(__nv_bfloat16());
  if (type == DType::kFloat16) return visit(__half());
  return visit(__nv_fp8_e4m3());
}

size_t noise_seed = 0;

const Buffer &pattern_of(DType type) {
  // Never destroyed: at exit the CUDA runtime may have gone first.
  static auto &patterns = *new std::map<DType, Buffer>();
  Buffer &pattern = patterns[type];
  if (pattern.size() > 0) return pattern;
  std::mt19937 generator(noise_seed);
  std::normal_distribution<float> normal(0, type == DType::kFloat8E4M3 ? 64 : 1);
  with_element(type, [&](auto zero) {
    std::vector<decltype(zero)> values(kPatternElements);
    for (auto &value : values) {
      value = decltype(zero)(std::clamp(normal(generator), -256.0F, 256.0F));
    }
    const size_t bytes = values.size() * sizeof(zero);
    check(cudaMemcpy(pattern.reserve(bytes), values.data(), bytes, cudaMemcpyHostToDevice),
          "uploading random data");
  });
  return pattern;
}

}  // namespace

void check(cudaError_t status, const char *what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
  }
}

char *Buffer::reserve(size_t bytes) {
  if (bytes > size_) {
    check(cudaFree(data_), "freeing GPU memory");
    data_ = nullptr;
    size_ = 0;
    check(cudaMalloc(&data_, bytes), ("allocating " + std::to_string(bytes) + " bytes").c_str());
    size_ = bytes;
  }
  return data();
}

void seed_noise(size_t seed) { noise_seed = seed; }

void fill_with_noise(void *memory, size_t bytes, DType type) {
  const Buffer &values = pattern_of(type);
  check(cudaDeviceSynchronize(), "finishing before a fill");
  // The pattern once, then what is filled so far, doubling it each time.
  for (size_t filled = 0; filled < bytes;) {
    const size_t piece = std::min(bytes - filled, filled == 0 ? values.size() : filled);
    check(cudaMemcpy(static_cast<char *>(memory) + filled, filled == 0 ? values.data() : memory,
                     piece, cudaMemcpyDeviceToDevice),
          "spreading random data");
    filled += piece;
  }
  check(cudaDeviceSynchronize(), "spreading random data");
}

std::vector<double> spot_values(const void *memory, size_t count, DType type) {
  const size_t stride = (count / 1021) | 1U;  // odd, so that it moves across the columns too
  return with_element(type, [&](auto zero) {
    std::vector<decltype(zero)> spots(count / stride);
    check(cudaMemcpy2D(spots.data(), sizeof(zero), memory, stride * sizeof(zero), sizeof(zero),
                       spots.size(), cudaMemcpyDeviceToHost),
          "reading a result");
    std::vector<double> values(spots.size());
    std::transform(spots.begin(), spots.end(), values.begin(),
                   [](auto spot) { return static_cast<float>(spot); });
    return values;
  });
}

}  // namespace bench
