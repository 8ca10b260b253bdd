#include "stopwatch.h"

#include <algorithm>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "gpu_memory.h"
#include "symbol.h"

namespace bench {
namespace {

// Long enough for every worker of a team to learn the instant agreed on before it comes.
constexpr std::chrono::microseconds kNotice{1000};

thread_local Clock::duration model_time{};

// Waits for `stop`.
double microseconds_between(cudaEvent_t start, cudaEvent_t stop) {
  float milliseconds = 0;
  check(cudaEventSynchronize(stop), "running a sample");
  check(cudaEventElapsedTime(&milliseconds, start, stop), "reading a sample");
  return 1e3 * milliseconds;
}

}  // namespace

ModelTime::~ModelTime() { model_time += Clock::now() - start_; }

Stopwatch::Stopwatch(Channel *channel, size_t workers) : channel_(channel), workers_(workers) {
  if (void *driver = dlopen("libcuda.so.1", RTLD_LAZY)) {
    wait_value_ =
        find<std::remove_pointer_t<decltype(wait_value_)>>(driver, "cuStreamWaitValue32_v2");
  }
  if (wait_value_ == nullptr) throw std::runtime_error("the driver lacks cuStreamWaitValue32_v2");
  void *word = nullptr;
  check(cudaHostAlloc(&word, sizeof(*gate_), cudaHostAllocMapped), "pinning the gate");
  gate_ = new (word) std::atomic<cuuint32_t>(0);
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  for (cudaEvent_t &event : events_) check(cudaEventCreate(&event), "creating an event");
}

void Stopwatch::run(const Work &work) {
  work(stream_);
  check(cudaStreamSynchronize(stream_), "running untimed");
}

Work Stopwatch::capture(const Work &work) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "starting a capture");
  work(stream_);
  check(cudaStreamEndCapture(stream_, &graph), "ending a capture");
  check(cudaGraphInstantiateWithFlags(&replay, graph, cudaGraphInstantiateFlagUseNodePriority),
        "instantiating a graph");
  check(cudaGraphDestroy(graph), "destroying a graph");
  return [owned = std::shared_ptr<CUgraphExec_st>(replay, cudaGraphExecDestroy)](auto stream) {
    check(cudaGraphLaunch(owned.get(), stream), "replaying");
  };
}

double Stopwatch::queue(const Work &work) {
  model_time = {};
  const Clock::time_point before = Clock::now();
  work(stream_);
  return std::chrono::duration<double, std::micro>(Clock::now() - before - model_time).count();
}

void Stopwatch::open_gate(Clock::time_point earliest) {
  if (workers_ > 1) {
    // The processes of a host share the steady clock.
    const Clock::time_point mine = std::max(earliest, Clock::now() + kNotice);
    std::vector<Clock::time_point> all(workers_);
    channel_->allgather(all.data(), all.size() * sizeof(mine), &mine, sizeof(mine));
    earliest = *std::max_element(all.begin(), all.end());
  }
  while (Clock::now() < earliest) {
    // Sleeping is too coarse, and would slow the core down for the next call.
  }
  ++*gate_;
}

Samples Stopwatch::rested(const Work &work, size_t count, std::chrono::microseconds idle) {
  run(work);
  Samples samples;
  for (size_t i = 0; i < count; i++) {
    const Clock::time_point rested = Clock::now() + idle;
    const CUresult status = wait_value_(stream_, reinterpret_cast<CUdeviceptr>(gate_), *gate_ + 1,
                                        CU_STREAM_WAIT_VALUE_GEQ);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("holding the stream: CUDA driver error " + std::to_string(status));
    }
    check(cudaEventRecord(events_[0], stream_), "recording the start");
    samples.cpu_us.push_back(queue(work));
    check(cudaEventRecord(events_[1], stream_), "recording the end");
    open_gate(rested);
    samples.gpu_us.push_back(microseconds_between(events_[0], events_[1]));
  }
  return samples;
}

// The CPU stays one run ahead of the GPU and no more. That keeps the GPU fed, and the launch queue
// from filling up, which would show as CPU time.
Samples Stopwatch::sustained(const Work &work, std::chrono::microseconds warm_up,
                             std::chrono::microseconds duration) {
  const auto end_of = [this](size_t run) { return events_.at(run % events_.size()); };
  const Clock::time_point warm = Clock::now() + warm_up;
  Samples samples;
  for (size_t run = 0; samples.gpu_us.empty() || Clock::now() < warm + duration; run++) {
    const double cpu_us = queue(work);
    check(cudaEventRecord(end_of(run), stream_), "recording the end");
    if (run < 2) continue;
    const double gpu_us = microseconds_between(end_of(run - 2), end_of(run - 1));
    if (Clock::now() < warm) continue;
    samples.gpu_us.push_back(gpu_us);
    samples.cpu_us.push_back(cpu_us);
  }
  check(cudaStreamSynchronize(stream_), "finishing");
  return samples;
}

}  // namespace bench
