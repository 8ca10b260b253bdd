#include "stopwatch.h"

#include <algorithm>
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

}  // namespace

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
  check(cudaEventCreate(&start_), "creating an event");
  check(cudaEventCreate(&stop_), "creating an event");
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

Samples Stopwatch::time(const Work &work, size_t count, std::chrono::microseconds idle) {
  work(stream_);
  check(cudaStreamSynchronize(stream_), "warming up");

  Samples samples;
  for (size_t i = 0; i < count; i++) {
    const Clock::time_point rested = Clock::now() + idle;
    const CUresult status = wait_value_(stream_, reinterpret_cast<CUdeviceptr>(gate_), *gate_ + 1,
                                        CU_STREAM_WAIT_VALUE_GEQ);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("holding the stream: CUDA driver error " + std::to_string(status));
    }
    check(cudaEventRecord(start_, stream_), "recording the start");
    const Clock::time_point before = Clock::now();
    work(stream_);
    const std::chrono::duration<double, std::micro> queueing = Clock::now() - before;
    check(cudaEventRecord(stop_, stream_), "recording the end");
    open_gate(rested);

    float milliseconds = 0;
    check(cudaEventSynchronize(stop_), "running a sample");
    check(cudaEventElapsedTime(&milliseconds, start_, stop_), "reading a sample");
    samples.gpu_us.push_back(1e3 * milliseconds);
    samples.cpu_us.push_back(queueing.count());
  }
  return samples;
}

Samples Stopwatch::time_replay(const Work &work, size_t count, std::chrono::microseconds idle) {
  time(work, 0, idle);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "starting a capture");
  work(stream_);
  check(cudaStreamEndCapture(stream_, &graph), "ending a capture");
  check(cudaGraphInstantiateWithFlags(&replay, graph, cudaGraphInstantiateFlagUseNodePriority),
        "instantiating a graph");
  Samples samples =
      time([replay](cudaStream_t stream) { check(cudaGraphLaunch(replay, stream), "replaying"); },
           count, idle);
  check(cudaGraphExecDestroy(replay), "destroying a graph");
  check(cudaGraphDestroy(graph), "destroying a graph");
  return samples;
}

}  // namespace bench
