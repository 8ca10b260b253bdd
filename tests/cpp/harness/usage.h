// What this process holds, for finding leaks.
#ifndef TE_OVERLAP_TESTS_HARNESS_USAGE_H_
#define TE_OVERLAP_TESTS_HARNESS_USAGE_H_

#include <cstdint>

namespace te_overlap::test {

struct Usage {
  int64_t descriptors = 0;
  int64_t threads = 0;
  int64_t heap_bytes = 0;
  // Shared mappings on the host device. On a GPU, what all processes have taken of its memory.
  int64_t device_bytes = 0;

  static Usage now();
};

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_USAGE_H_
