#include "peer_link.h"

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <vector>

#include "symbol.h"

namespace bench {
namespace {

// Large enough that a copy's start-up time does not show in its rate.
constexpr size_t kSinkBytes = size_t{64} << 20U;
constexpr size_t kLineBytes = 256;
constexpr size_t kMiB = size_t{1} << 20U;
// Starting a copy of this size takes 2% of its time. On a busy host larger ones are slower.
constexpr size_t kSpareBytes = 8 * kMiB;

using Copy = std::function<cudaError_t(size_t bytes, cudaStream_t)>;

// The time of one in a row of copies, when nothing else gets in their way.
double copy_us(Stopwatch &stopwatch, const Copy &copy, size_t bytes) {
  constexpr size_t kCopies = 8;
  const Work copies = [&](cudaStream_t stream) {
    for (size_t i = 0; i < kCopies; i++) check(copy(bytes, stream), "timing a copy");
  };
  const std::vector<double> us = stopwatch.time(copies, 40, {}).gpu_us;
  return *std::min_element(us.begin(), us.end()) / kCopies;
}

// What copies cost.
struct Cost {
  double gbps;
  double start_us;
};

// The line through the times of two sizes. On a busy host a large copy can be half as fast as the
// small ones that the model makes, so both are small.
Cost cost_of(Stopwatch &stopwatch, const Copy &copy) {
  const double short_us = copy_us(stopwatch, copy, kMiB);
  const double each_mib_us = (copy_us(stopwatch, copy, 3 * kMiB) - short_us) / 2;
  if (each_mib_us <= 0) throw std::runtime_error("the speed of copies to the host is unsteady");
  return {static_cast<double>(kMiB) / each_mib_us / 1e3, short_us - each_mib_us};
}

}  // namespace

LinkModel LinkModel::read(std::istream &request) {
  LinkModel model;
  request >> model.gbps >> model.copy_us >> model.batched_us >> model.skew_us >> model.traffic >>
      model.shared;
  if (!request) throw std::runtime_error("a link's model lacks a value");
  return model;
}

Link &Link::get() {
  // Never destroyed: at exit the CUDA runtime may have gone first.
  static Link &link = *new Link();
  return link;
}

double Link::model(Stopwatch &stopwatch, const LinkModel &model) {
  if (sink_ == nullptr) {
    check(cudaHostAlloc(&sink_, kSinkBytes, cudaHostAllocDefault), "pinning host memory");
  }
  source_.reserve(kSinkBytes);
  pace_ = {};
  pace_.spare_source = source_.data();
  pace_.spare_bytes = kSpareBytes;
  const Copy to_host = [this](size_t bytes, cudaStream_t stream) {
    return send(source_.data(), bytes, {}, stream);
  };
  const Cost alone = cost_of(stopwatch, to_host);
  if (model.traffic) start_traffic();
  const auto [pcie_gbps, start_us] = model.traffic ? cost_of(stopwatch, to_host) : alone;
  const double bytes_per_us = 1e3 * pcie_gbps;
  pace_.link_gbps = model.gbps;
  pace_.per_byte = pcie_gbps / model.gbps;
  // What starting the traffic takes is the model's own doing, and is taken off the copy.
  pace_.per_copy = (model.copy_us - (start_us - alone.start_us)) * bytes_per_us;
  pace_.per_batched_copy = model.batched_us * bytes_per_us;
  pace_.skew = model.skew_us * bytes_per_us;
  pace_.shared = model.shared;
  if (model.skew_us > 0) {
    pace_.queue_skew = [](cudaStream_t stream) -> int {
      return get().copy_to_sink(get().source_.data(), kSinkBytes, get().pace_.skew, stream);
    };
  }
  if (auto *follow = find<void(const Pace *)>(RTLD_DEFAULT, "nvte_overlap_mirror_link")) {
    follow(&pace_);
  }
  return pcie_gbps;
}

void Link::start_traffic() {
  if (origin_ == nullptr) {
    check(cudaHostAlloc(&origin_, kSinkBytes, cudaHostAllocDefault), "pinning host memory");
    check(cudaStreamCreateWithFlags(&incoming_, cudaStreamNonBlocking), "creating a stream");
    check(cudaEventCreateWithFlags(&departure_, cudaEventDisableTiming), "creating an event");
    landing_.reserve(kSinkBytes);
  }
  pace_.queue_traffic = [](size_t bytes, cudaStream_t stream) -> int {
    return get().queue_traffic(bytes, stream);
  };
}

double Link::connect(Stopwatch &stopwatch, Channel &channel, size_t rank, size_t workers) {
  cudaIpcMemHandle_t mine{};
  std::vector<cudaIpcMemHandle_t> all(workers);
  check(cudaIpcGetMemHandle(&mine, landing_.reserve(kSinkBytes)), "exporting memory");
  channel.allgather(all.data(), all.size() * sizeof(mine), &mine, sizeof(mine));
  check(cudaIpcOpenMemHandle(&sink_, all[(rank + 1) % workers], cudaIpcMemLazyEnablePeerAccess),
        "mapping the next rank's memory");
  source_.reserve(kSinkBytes);
  const Work copy = [this](cudaStream_t stream) { send_chunks(1, kSinkBytes, {}, stream); };
  const std::vector<double> us = stopwatch.time(copy, 40, {}).gpu_us;
  return static_cast<double>(kSinkBytes) / *std::min_element(us.begin(), us.end()) / 1e3;
}

cudaError_t Link::queue_traffic(size_t bytes, cudaStream_t stream) {
  const double wanted = static_cast<double>(bytes) * pace_.per_byte + pace_.per_copy;
  const auto scaled = static_cast<size_t>(std::max(wanted / kLineBytes, 1.0)) * kLineBytes;
  cudaError_t status = cudaEventRecord(departure_, stream);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(incoming_, departure_);
  if (status != cudaSuccess) return status;
  return cudaMemcpyAsync(landing_.data(), origin_, std::min(scaled, kSinkBytes), cudaMemcpyDefault,
                         incoming_);
}

cudaError_t Link::copy_to_sink(const void *source, size_t source_bytes, double bytes,
                               cudaStream_t stream) const {
  // Whole lines: the copy that this one stands for has no ragged end either.
  size_t left = static_cast<size_t>(std::max(bytes / kLineBytes, 1.0)) * kLineBytes;
  if (left > source_bytes) {
    source = source_.data();
    source_bytes = kSpareBytes;
  }
  cudaError_t status = cudaSuccess;
  while (left > 0 && status == cudaSuccess) {
    const size_t piece = std::min({left, source_bytes, kSinkBytes});
    status = cudaMemcpyAsync(sink_, source, piece, cudaMemcpyDefault, stream);
    left -= piece;
  }
  return status;
}

cudaError_t Link::send(const void *source, size_t bytes, Route route, cudaStream_t stream) {
  if (pace_.queue_traffic != nullptr) {
    const cudaError_t status = queue_traffic(bytes, stream);
    if (status != cudaSuccess) return status;
  }
  const size_t load = pace_.shared ? route.hops * bytes : bytes;
  const double fixed = pace_.per_copy + (route.late ? pace_.skew : 0);
  return copy_to_sink(source, bytes, static_cast<double>(load) * pace_.per_byte + fixed, stream);
}

void Link::send_chunks(size_t count, size_t bytes, Route route, cudaStream_t stream) {
  if (sink_ == nullptr) throw std::runtime_error("no link has been set up");
  for (size_t i = 0; i < count; i++) {
    check(send(source_.data(), bytes, route, stream), "copying a chunk");
  }
}

}  // namespace bench
