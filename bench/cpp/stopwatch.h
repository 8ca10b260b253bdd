// The benchmark's one timing loop, for single calls and whole layers, in C++ and in Python.
//
// A rested sample has all its launches queued beforehand, so the CPU cannot hold it up:
//
//   stream:  | gate: wait for a host word | start event | work | stop event |
//   CPU:       queue all of that ... idle time is up ... store the word
//
// A store by the CPU opens the gate with one connection too, where a second stream could not.
#ifndef TE_OVERLAP_BENCH_STOPWATCH_H_
#define TE_OVERLAP_BENCH_STOPWATCH_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <vector>

#include "channel.h"

namespace bench {

using Clock = std::chrono::steady_clock;
using Work = std::function<void(cudaStream_t)>;

struct Samples {
  std::vector<double> gpu_us;
  std::vector<double> cpu_us;  // the time that queueing the work took
};

// While one lives, the thread works for the link's model, and its time is left out of `cpu_us`.
class ModelTime {
 public:
  ModelTime() = default;
  ModelTime(const ModelTime &) = delete;
  ModelTime &operator=(const ModelTime &) = delete;
  ~ModelTime();

 private:
  Clock::time_point start_ = Clock::now();
};

// Its stream, events and word last as long as the process.
class Stopwatch {
 public:
  // The gates of a team of `workers` open at the same instant. One alone needs no channel.
  explicit Stopwatch(Channel *channel = nullptr, size_t workers = 1);

  [[nodiscard]] cudaStream_t stream() const { return stream_; }

  // Runs `work` untimed, and waits for it.
  void run(const Work &work);

  // Captures `work` in a CUDA graph, and returns its replay.
  Work capture(const Work &work);

  // Runs `work` once untimed, and then `count` times behind the gate, after `idle` each.
  Samples rested(const Work &work, size_t count, std::chrono::microseconds idle);

  // Repeats `work` with no pause and no gate, so time that the GPU waits for the CPU counts. Runs
  // that end within `warm_up` are left out, and the rest cover `duration`.
  Samples sustained(const Work &work, std::chrono::microseconds warm_up,
                    std::chrono::microseconds duration);

 private:
  // Queues `work`, and returns the CPU's time for that in microseconds.
  double queue(const Work &work);
  void open_gate(Clock::time_point earliest);

  Channel *channel_;
  size_t workers_;
  CUresult (*wait_value_)(CUstream, CUdeviceptr, cuuint32_t, unsigned int) = nullptr;
  std::atomic<cuuint32_t> *gate_ = nullptr;
  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, 3> events_{};
};

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_STOPWATCH_H_
