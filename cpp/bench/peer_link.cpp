#include "peer_link.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

namespace bench {
namespace {

// Large enough that a copy's start-up time does not show in its rate.
constexpr size_t kSinkBytes = size_t{64} << 20U;
constexpr size_t kLineBytes = 256;

}  // namespace

double Link::model(Stopwatch &stopwatch, double link_gbps) {
  if (sink_ == nullptr) {
    check(cudaHostAlloc(&sink_, kSinkBytes, cudaHostAllocDefault), "pinning host memory");
  }
  // On a busy host a large copy can be half as fast as the small ones that the model makes. So the
  // rate is that of small copies, from two sizes, whose start-up times cancel.
  constexpr size_t kCopies = 8;
  constexpr size_t kBytes = size_t{1} << 20U;
  const double long_us = measure_us(stopwatch, kCopies, 3 * kBytes);
  const double short_us = measure_us(stopwatch, kCopies, kBytes);
  if (long_us <= short_us) throw std::runtime_error("the speed of copies to the host is unsteady");
  const double pcie_gbps = static_cast<double>(2 * kCopies * kBytes) / (long_us - short_us) / 1e3;
  length_ratio_ = pcie_gbps / link_gbps;
  return pcie_gbps;
}

double Link::connect(Stopwatch &stopwatch, Channel &channel, size_t rank, size_t workers) {
  cudaIpcMemHandle_t mine{};
  std::vector<cudaIpcMemHandle_t> all(workers);
  check(cudaIpcGetMemHandle(&mine, landing_.reserve(kSinkBytes)), "exporting memory");
  channel.allgather(all.data(), all.size() * sizeof(mine), &mine, sizeof(mine));
  check(cudaIpcOpenMemHandle(&sink_, all[(rank + 1) % workers], cudaIpcMemLazyEnablePeerAccess),
        "mapping the next rank's memory");
  return static_cast<double>(kSinkBytes) / measure_us(stopwatch, 1, kSinkBytes) / 1e3;
}

double Link::measure_us(Stopwatch &stopwatch, size_t count, size_t bytes) {
  source_.reserve(kSinkBytes);
  length_ratio_ = 1;
  const Work copies = [this, count, bytes](cudaStream_t stream) {
    send_chunks(count, bytes, stream);
  };
  const std::vector<double> us = stopwatch.time(copies, 40, {}).gpu_us;
  return *std::min_element(us.begin(), us.end());
}

cudaError_t Link::send(const void *source, size_t bytes, cudaStream_t stream) const {
  // Whole lines: the copy that this one stands for has no ragged end either.
  const auto scaled = static_cast<size_t>(static_cast<double>(bytes) * length_ratio_);
  size_t left = std::max(scaled / kLineBytes, size_t{1}) * kLineBytes;
  cudaError_t status = cudaSuccess;
  while (left > 0 && status == cudaSuccess) {
    const size_t piece = std::min({left, bytes, kSinkBytes});
    status = cudaMemcpyAsync(sink_, source, piece, cudaMemcpyDefault, stream);
    left -= piece;
  }
  return status;
}

void Link::send_chunks(size_t count, size_t bytes, cudaStream_t stream) const {
  if (sink_ == nullptr) throw std::runtime_error("no link has been set up");
  for (size_t i = 0; i < count; i++) check(send(source_.data(), bytes, stream), "copying a chunk");
}

}  // namespace bench
