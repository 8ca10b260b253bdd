#include "link.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "symbol.h"

namespace bench {
namespace {

constexpr size_t kMiB = size_t{1} << 20U;
constexpr size_t kSinkBytes = 64 * kMiB;
constexpr size_t kLineBytes = 256;
// On a link slower than PCIe a copy outgrows its source, and goes in parts of this size. Starting
// one takes 2% of its time, so all contenders pay alike for each byte, however they cut their
// copies.
constexpr size_t kPartBytes = 8 * kMiB;

// What copies to the host cost.
struct Cost {
  double gbps;
  double start_us;
};

// The line through the best times of two sizes. On a busy host a large copy can be half as fast as
// the small ones that the model makes, so both are small.
Cost cost_of_copies(Stopwatch &stopwatch) {
  const auto copy_us = [&](size_t bytes) {
    constexpr size_t kCopies = 8;
    const Work copies = [&](cudaStream_t stream) {
      for (size_t i = 0; i < kCopies; i++) Link::get().transfer(bytes, {}, stream);
    };
    const std::vector<double> us = stopwatch.rested(copies, 40, {}).gpu_us;
    return *std::min_element(us.begin(), us.end()) / kCopies;
  };
  const double short_us = copy_us(kMiB);
  const double each_mib_us = (copy_us(3 * kMiB) - short_us) / 2;
  if (each_mib_us <= 0) throw std::runtime_error("the speed of copies to the host is unsteady");
  return {static_cast<double>(kMiB) / each_mib_us / 1e3, short_us - each_mib_us};
}

// `Link` in bench/src/mirror/link.rs, which describes the fields.
struct ForMirror {
  double gbps;
  bool has_routes;
  void *sink;
  size_t sink_bytes;
  size_t (*host_bytes)(size_t bytes, Route route);
  cudaError_t (*copy)(const void *source, size_t source_bytes, size_t bytes, cudaStream_t stream);
  cudaError_t (*traffic)(size_t bytes, cudaStream_t stream);
  cudaError_t (*skew)(cudaStream_t stream);
};

}  // namespace

Link &Link::get() {
  // Never destroyed: at exit the CUDA runtime may have gone first.
  static Link &link = *new Link();
  return link;
}

double Link::model(Stopwatch &stopwatch, std::istream &request) {
  Model model;
  request >> model.gbps >> model.copy_us >> model.batched_us >> model.skew_us >> model.traffic >>
      model.shared;
  if (!request) throw std::runtime_error("a link's model lacks a value");
  if (sink_ == nullptr) {
    check(cudaHostAlloc(&sink_, kSinkBytes, cudaHostAllocDefault), "pinning host memory");
    source_.reserve(kSinkBytes);
  }
  if (model.traffic && origin_ == nullptr) {
    check(cudaHostAlloc(&origin_, kSinkBytes, cudaHostAllocDefault), "pinning host memory");
    check(cudaStreamCreateWithFlags(&incoming_, cudaStreamNonBlocking), "creating a stream");
    check(cudaEventCreateWithFlags(&departure_, cudaEventDisableTiming), "creating an event");
    landing_.reserve(kSinkBytes);
  }

  model_ = {};
  pcie_gbps_ = 0;
  const Cost alone = cost_of_copies(stopwatch);
  model_.traffic = model.traffic;
  const Cost cost = model.traffic ? cost_of_copies(stopwatch) : alone;
  // What starting the traffic takes is the model's own doing, and is taken off the copy.
  model.copy_us -= cost.start_us - alone.start_us;
  model_ = model;
  pcie_gbps_ = cost.gbps;
  tell_mirror();
  return pcie_gbps_;
}

void Link::tell_mirror() {
  auto *follow = find<void(const ForMirror *)>(RTLD_DEFAULT, "nvte_overlap_mirror_link");
  if (follow == nullptr) return;
  const ForMirror link{
      model_.gbps,
      model_.shared || model_.skew_us > 0,
      sink_,
      kSinkBytes,
      [](size_t bytes, Route route) { return get().host_bytes(bytes, route); },
      [](const void *source, size_t source_bytes, size_t bytes, cudaStream_t stream) {
        return get().copy_to_sink(source, source_bytes, bytes, stream);
      },
      [](size_t bytes, cudaStream_t stream) { return get().queue_traffic(bytes, stream); },
      [](cudaStream_t stream) {
        const Link &link = get();
        const auto bytes = static_cast<size_t>(1e3 * link.model_.skew_us * link.pcie_gbps_);
        if (bytes == 0) return cudaSuccess;
        return link.copy_to_sink(link.source_.data(), kSinkBytes, bytes, stream);
      }};
  follow(&link);
}

double Link::connect(Stopwatch &stopwatch, Channel &channel, size_t rank, size_t workers) {
  cudaIpcMemHandle_t mine{};
  std::vector<cudaIpcMemHandle_t> all(workers);
  check(cudaIpcGetMemHandle(&mine, landing_.reserve(kSinkBytes)), "exporting memory");
  channel.allgather(all.data(), all.size() * sizeof(mine), &mine, sizeof(mine));
  check(cudaIpcOpenMemHandle(&sink_, all[(rank + 1) % workers], cudaIpcMemLazyEnablePeerAccess),
        "mapping the next rank's memory");
  source_.reserve(kSinkBytes);
  const Work copy = [this](cudaStream_t stream) { transfer(kSinkBytes, {}, stream); };
  const std::vector<double> us = stopwatch.rested(copy, 40, {}).gpu_us;
  return static_cast<double>(kSinkBytes) / *std::min_element(us.begin(), us.end()) / 1e3;
}

size_t Link::host_bytes(size_t bytes, Route route) const {
  if (pcie_gbps_ == 0) return bytes;
  const size_t load = model_.shared ? route.hops * bytes : bytes;
  const double us = static_cast<double>(load) / (1e3 * model_.gbps) +
                    (route.batched ? model_.batched_us : model_.copy_us) +
                    (route.late ? model_.skew_us : 0);
  return static_cast<size_t>(std::max(1e3 * us * pcie_gbps_, 1.0));
}

cudaError_t Link::copy_to_sink(const void *source, size_t source_bytes, size_t bytes,
                               cudaStream_t stream) const {
  // Whole lines: the copy that this one stands for has no ragged end either.
  size_t left = std::max<size_t>(bytes / kLineBytes, 1) * kLineBytes;
  if (left > source_bytes) {
    source = source_.data();
    source_bytes = kPartBytes;
  }
  cudaError_t status = cudaSuccess;
  while (left > 0 && status == cudaSuccess) {
    const size_t part = std::min({left, source_bytes, kSinkBytes});
    status = cudaMemcpyAsync(sink_, source, part, cudaMemcpyDefault, stream);
    left -= part;
  }
  return status;
}

cudaError_t Link::queue_traffic(size_t bytes, cudaStream_t stream) {
  if (!model_.traffic) return cudaSuccess;
  const size_t lines = std::max<size_t>(host_bytes(bytes, {}) / kLineBytes, 1);
  cudaError_t status = cudaEventRecord(departure_, stream);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(incoming_, departure_);
  if (status != cudaSuccess) return status;
  return cudaMemcpyAsync(landing_.data(), origin_, std::min(lines * kLineBytes, kSinkBytes),
                         cudaMemcpyDefault, incoming_);
}

cudaError_t Link::send(const void *source, size_t bytes, Route route, cudaStream_t stream) {
  const cudaError_t status = queue_traffic(bytes, stream);
  if (status != cudaSuccess) return status;
  return copy_to_sink(source, bytes, host_bytes(bytes, route), stream);
}

void Link::transfer(size_t bytes, Route route, cudaStream_t stream) {
  if (sink_ == nullptr) throw std::runtime_error("no link has been set up");
  check(send(source_.data(), bytes, route, stream), "copying over the link");
}

void fill_mirror_buffer(DType type) {
  size_t bytes = 0;
  void *buffer = find<void *(size_t *)>(RTLD_DEFAULT, "nvte_overlap_mirror_buffer")(&bytes);
  fill_with_noise(buffer, bytes, type);
}

}  // namespace bench
