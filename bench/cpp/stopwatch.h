// Times GPU work with all its launches queued beforehand.
//
//   stream:  | gate: wait for a host word | start event | work | stop event |
//   CPU:       queue all of that ... idle time is up ... store the word
//
// A store by the CPU opens the gate with one connection too, where a second stream could not.
#ifndef TE_OVERLAP_BENCH_STOPWATCH_H_
#define TE_OVERLAP_BENCH_STOPWATCH_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <vector>

#include "channel.h"

namespace bench {

using Work = std::function<void(cudaStream_t)>;

struct Samples {
  std::vector<double> gpu_us;
  std::vector<double> cpu_us;  // the time that queueing the work took
};

// Its stream, events and word last as long as the process.
class Stopwatch {
 public:
  // The gates of a team of `workers` open at the same instant. One alone needs no channel.
  explicit Stopwatch(Channel *channel = nullptr, size_t workers = 1);

  // Runs `work` once untimed, which loads its kernels, then `count` times after `idle` each.
  Samples time(const Work &work, size_t count, std::chrono::microseconds idle);

  // The same for replays of `work` from a CUDA graph.
  Samples time_replay(const Work &work, size_t count, std::chrono::microseconds idle);

 private:
  using Clock = std::chrono::steady_clock;

  void open_gate(Clock::time_point earliest);

  Channel *channel_;
  size_t workers_;
  CUresult (*wait_value_)(CUstream, CUdeviceptr, cuuint32_t, unsigned int) = nullptr;
  std::atomic<cuuint32_t> *gate_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
};

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_STOPWATCH_H_
