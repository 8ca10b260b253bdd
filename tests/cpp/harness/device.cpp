#include "harness/device.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <thread>

#include "harness/board.h"

namespace te_overlap::test {
namespace {

bool variable_is(const char *name, std::string_view value) {
  const char *actual = std::getenv(name);
  return actual != nullptr && actual == value;
}

}  // namespace

bool on_gpu() {
  static const bool gpu = variable_is("TE_OVERLAP_DEVICE", "cuda");
  return gpu;
}

bool has_graphs() { return on_gpu() && !variable_is("TE_OVERLAP_TEST_GRAPHS", "0"); }

namespace {

// The answer is the child's exit status.
int ask_in_a_child(int (*question)()) {
  const pid_t child = fork();
  check_os(child >= 0, "fork");
  if (child == 0) _exit(question());
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

}  // namespace

int count_gpus() {
  return ask_in_a_child([] {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
  });
}

bool has_fused_gemm() {
  const auto capability = [] {
    cudaDeviceProp gpu = {};
    return cudaGetDeviceProperties(&gpu, 0) == cudaSuccess ? 10 * gpu.major + gpu.minor : 0;
  };
  static const bool has = !on_gpu() || ask_in_a_child(capability) == 90;
  return has;
}

void check_cuda(cudaError_t status, const char *call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  // Not a runtime_error, which tests take for one of te-overlap's refusals.
  throw std::logic_error(std::string(call) + ": " + cudaGetErrorString(status));
}

cudaStream_t &main_stream() {
  static cudaStream_t stream = nullptr;
  return stream;
}

void open_device(int rank) {
  if (!on_gpu() || main_stream() != nullptr) return;
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  check_cuda(cudaSetDevice(rank % count), "cudaSetDevice");
  // There may be more ranks than cores, so they sleep rather than spin.
  check_cuda(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "cudaSetDeviceFlags");
  check_cuda(cudaStreamCreateWithFlags(&main_stream(), cudaStreamNonBlocking), "cudaStreamCreate");
}

void copy(void *to, const void *from, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return;
  if (on_gpu()) {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
  } else {
    std::memcpy(to, from, bytes);
  }
}

void synchronize() {
  if (on_gpu()) check_cuda(cudaStreamSynchronize(main_stream()), "cudaStreamSynchronize");
}

void delay(cudaStream_t stream, std::chrono::microseconds time) {
  if (!on_gpu()) {
    std::this_thread::sleep_for(time);
    return;
  }
  // A graph runs the function many times, so the argument is the time itself and owns nothing.
  const auto sleep = [](void *microseconds) { usleep(reinterpret_cast<uintptr_t>(microseconds)); };
  auto *argument = reinterpret_cast<void *>(time.count());  // NOLINT(performance-no-int-to-ptr)
  check_cuda(cudaLaunchHostFunc(stream, sleep, argument), "cudaLaunchHostFunc");
}

Memory allocate(size_t bytes) {
  void *address = nullptr;
  if (on_gpu()) {
    check_cuda(cudaMalloc(&address, bytes), "cudaMalloc");
    Memory memory(static_cast<char *>(address), [](void *owned) { cudaFree(owned); });
    check_cuda(cudaMemsetAsync(address, kUnwritten, bytes, main_stream()), "cudaMemsetAsync");
    return memory;
  }
  // Whole pages, so that a test can make a rank trap on touching one operand.
  const auto page = static_cast<size_t>(getpagesize());
  address = std::aligned_alloc(page, (bytes / page + 1) * page);
  check_os(address != nullptr, "aligned_alloc");
  return {static_cast<char *>(std::memset(address, kUnwritten, bytes)), std::free};
}

Graph::Graph(const std::function<void()> &queue) {
  check_cuda(cudaStreamBeginCapture(main_stream(), cudaStreamCaptureModeGlobal),
             "cudaStreamBeginCapture");
  try {
    queue();
  } catch (...) {
    if (cudaStreamEndCapture(main_stream(), &graph_) == cudaSuccess) cudaGraphDestroy(graph_);
    cudaGetLastError();
    throw;
  }
  check_cuda(cudaStreamEndCapture(main_stream(), &graph_), "cudaStreamEndCapture");
}

Graph::~Graph() {
  if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
  cudaGraphDestroy(graph_);
}

size_t Graph::nodes() const {
  size_t count = 0;
  check_cuda(cudaGraphGetNodes(graph_, nullptr, &count), "cudaGraphGetNodes");
  return count;
}

void Graph::replay() {
  if (executable_ == nullptr) {
    check_cuda(cudaGraphInstantiateWithFlags(&executable_, graph_, 0), "cudaGraphInstantiate");
  }
  check_cuda(cudaGraphLaunch(executable_, main_stream()), "cudaGraphLaunch");
}

}  // namespace te_overlap::test
