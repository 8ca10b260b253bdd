#include "harness/usage.h"

#include <malloc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <limits>
#include <string>

#include "harness/device.h"

namespace te_overlap::test {
namespace {

int64_t count_entries(const char *directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

int64_t shared_mapping_bytes() {
  int64_t total = 0;
  std::ifstream maps("/proc/self/maps");
  uint64_t start = 0;
  uint64_t end = 0;
  char dash = 0;
  for (std::string permissions; maps >> std::hex >> start >> dash >> end >> permissions;) {
    if (permissions.ends_with('s')) total += static_cast<int64_t>(end - start);
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return total;
}

int64_t gpu_bytes() {
  size_t free = 0;
  size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<int64_t>(total - free);
}

}  // namespace

Usage Usage::now() {
  // A thread that has been joined stays in /proc for a moment.
  usleep(50'000);
  const struct mallinfo2 heap = mallinfo2();
  return {.descriptors = count_entries("/proc/self/fd"),
          .threads = count_entries("/proc/self/task"),
          .heap_bytes = static_cast<int64_t>(heap.uordblks + heap.hblkhd),
          .device_bytes = on_gpu() ? gpu_bytes() : shared_mapping_bytes()};
}

}  // namespace te_overlap::test
