// The modelled link and stock TE's peers as C functions, for the worker in pytorch/.
//
// Those that can fail return null, or the cause.
#include <algorithm>
#include <chrono>
#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>

#include "peer_link.h"
#include "stock_peers.h"
#include "stopwatch.h"

namespace {

template <typename Work>
const char *failure_of(const Work &work) {
  thread_local std::string cause;
  try {
    work();
    return nullptr;
  } catch (const std::exception &error) {
    cause = error.what();
    return cause.c_str();
  }
}

bench::Stopwatch &stopwatch() {
  static bench::Stopwatch stopwatch;
  return stopwatch;
}

}  // namespace

extern "C" {

// `words` are those of a `model-link` request.
const char *bench_model_link(const char *words, double *pcie_gbps) {
  return failure_of([&] {
    std::istringstream request(words);
    *pcie_gbps = bench::Link::get().model(stopwatch(), bench::LinkModel::read(request));
  });
}

// Queues a collective that brings `bytes` from the peers.
const char *bench_collective(size_t bytes, cudaStream_t stream) {
  return failure_of([&] { bench::Link::get().send_chunks(1, bytes, {1, /*late=*/true}, stream); });
}

// Times `queue`, which says whether it has succeeded, as Stopwatch::time does. Each array has room
// for `count` samples.
const char *bench_time(bool (*queue)(cudaStream_t), size_t count, size_t idle_us, double *gpu_us,
                       double *cpu_us) {
  return failure_of([&] {
    const bench::Work work = [queue](cudaStream_t stream) {
      if (!queue(stream)) throw std::runtime_error("the work could not be queued");
    };
    const bench::Samples samples =
        stopwatch().time(work, count, std::chrono::microseconds(idle_us));
    std::copy(samples.gpu_us.begin(), samples.gpu_us.end(), gpu_us);
    std::copy(samples.cpu_us.begin(), samples.cpu_us.end(), cpu_us);
  });
}

void bench_make_up(size_t ranks) { bench::stock_peers::make_up(ranks); }

const char *bench_adopt(const void *buffer, size_t buffer_bytes, bench::stock_peers::Ring ring,
                        char *scratch) {
  return failure_of([&] { bench::stock_peers::adopt({buffer, buffer_bytes, ring, scratch}); });
}

size_t bench_paced_copies() { return bench::stock_peers::paced_copies(); }

}  // extern "C"
