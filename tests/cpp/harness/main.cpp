#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "harness/device.h"
#include "harness/job.h"

namespace te_overlap::test {
namespace {

class Suite : public testing::Environment {
 public:
  void SetUp() override {
    if (variable("TE_OVERLAP_DEVICE", "auto") == "auto") {
      setenv("TE_OVERLAP_DEVICE", count_gpus() > 0 ? "cuda" : "host", 1);
    }
    // Shorter than a launch's deadline, so that a hang ends in te-overlap's own report.
    setenv("UB_TIMEOUT", "30", 0);
    if (is_rank_program()) return;
    std::cout << (on_gpu() ? "Device: CUDA" : "Device: host, which is not a GPU")
              << (has_graphs() ? "\n" : ". No call is replayed from a graph.\n");
  }

  void TearDown() override { dismiss_shared_ranks(); }
};

}  // namespace
}  // namespace te_overlap::test

// By default AddressSanitizer reuses no memory until it has 256 MB, which each rank must fault in.
extern "C" const char *__asan_default_options() { return "quarantine_size_mb=8"; }

int main(int argc, char **argv) {
  testing::InitGoogleTest(&argc, argv);
  using te_overlap::test::Part;
  if (const Part part = te_overlap::test::own_part(); part.launch == Part::kShared) {
    te_overlap::test::leave_nothing_behind();
    te_overlap::test::serve_as_shared_rank(te_overlap::test::Board(part.board), part.rank);
    return 0;
  }
  testing::AddGlobalTestEnvironment(new te_overlap::test::Suite);
  const int status = RUN_ALL_TESTS();
  // The status by which ctest knows that nothing could run.
  constexpr int kAllSkipped = 77;
  const testing::UnitTest &tests = *testing::UnitTest::GetInstance();
  if (tests.test_to_run_count() == 0 && tests.start_timestamp() != 0) {
    std::cerr << "No test matches the filter.\n";
    return 1;
  }
  const bool all_skipped = tests.skipped_test_count() > 0 && tests.successful_test_count() == 0;
  return status == 0 && all_skipped ? kAllSkipped : status;
}
