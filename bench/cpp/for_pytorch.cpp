// The stopwatch, the modelled link and stock TE's peers as C functions, for bench/python/native.py.
//
// Those that can fail return null, or the cause.
#include <chrono>
#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>

#include "link.h"
#include "stock_peers.h"
#include "stopwatch.h"
#include "symbol.h"

namespace {

using std::chrono::microseconds;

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

bench::DType type_of(bool is_fp8) {
  return is_fp8 ? bench::DType::kFloat8E4M3 : bench::DType::kBFloat16;
}

}  // namespace

extern "C" {

// Gives the stream on which work is timed.
const char *bench_start(cudaStream_t *stream) {
  bench::hold_nvml();
  return failure_of([&] { *stream = stopwatch().stream(); });
}

// `words` are those of a `model-link` request.
const char *bench_model_link(const char *words, double *pcie_gbps) {
  return failure_of([&] {
    std::istringstream request(words);
    *pcie_gbps = bench::Link::get().model(stopwatch(), request);
  });
}

const char *bench_transfer(size_t bytes, bool late, cudaStream_t stream) {
  return failure_of([&] { bench::Link::get().transfer(bytes, {1, late}, stream); });
}

// Times `queue`, which says whether it has succeeded, and gives each sample to `take`. The two
// numbers are the last arguments of Stopwatch::sustained or Stopwatch::rested.
const char *bench_time(bool (*queue)(), bool sustained, size_t first, size_t second,
                       void (*take)(double gpu_us, double cpu_us)) {
  return failure_of([&] {
    const bench::Work work = [queue](cudaStream_t /*stream*/) {
      if (!queue()) throw std::runtime_error("the work could not be queued");
    };
    const auto [gpu_us, cpu_us] =
        sustained ? stopwatch().sustained(work, microseconds(first), microseconds(second))
                  : stopwatch().rested(work, first, microseconds(second));
    for (size_t i = 0; i < gpu_us.size(); i++) take(gpu_us[i], cpu_us[i]);
  });
}

const char *bench_fill(void *memory, size_t bytes, bool is_fp8) {
  return failure_of([&] { bench::fill_with_noise(memory, bytes, type_of(is_fp8)); });
}

const char *bench_fill_mirror_buffer(bool is_fp8) {
  return failure_of([&] { bench::fill_mirror_buffer(type_of(is_fp8)); });
}

const char *bench_make_up(size_t ranks, size_t max_bytes) {
  return failure_of([&] { bench::stock_peers::make_up(ranks, max_bytes); });
}

const char *bench_adopt(const void *buffer, size_t buffer_bytes, bench::stock_peers::Ring ring) {
  return failure_of([&] { bench::stock_peers::adopt(buffer, buffer_bytes, ring); });
}

size_t bench_paced_copies() { return bench::stock_peers::paced_copies(); }

}  // extern "C"
