// A little of everything, in two launches: for a quick run under compute-sanitizer.
#include <gtest/gtest.h>
#include <te_overlap/te_overlap.h>

#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

TEST(Smoke, TeOverlapIsTheCodeThatRuns) {
  launch({.ranks = 2, .environment = {{kConnections, "1"}}}, [](Rank &rank) {
    EXPECT_STREQ(nvte_overlap_mismatch(), nullptr);
    for (const Op op : {Op::kRingAg, Op::kRingRs}) {
      const uint64_t before = nvte_overlap_calls();
      check(rank, {.op = op}, {.calls = 3, .replay = Replay::kNone});
      EXPECT_EQ(nvte_overlap_calls() - before, 3U);
    }
  });
}

TEST(Smoke, EveryOperationAndKernel) {
  launch({.ranks = 3, .environment = {{kConnections, "8"}}}, [](Rank &rank) {
    for (const Op op : kEveryOp) check(rank, {.op = op}, {.calls = 3});
    // Sums of each type, and of a length that is no whole number of vectors.
    check(rank, {.op = Op::kRingRs, .type = kFp16, .rows = 3, .m = 13}, {.calls = 2});
    check(rank, {.op = Op::kBulkRs, .type = kFp32, .rows = 3, .m = 13}, {.calls = 2});
    check(rank, {.op = Op::kPipelineRs, .type = kE4m3, .output = kE4m3}, {.calls = 2});
    check(rank, {.op = Op::kBulkRs, .type = kE5m2}, {.calls = 2});
  });
}

}  // namespace
}  // namespace te_overlap::test
