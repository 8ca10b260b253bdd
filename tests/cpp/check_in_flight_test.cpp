// TE_OVERLAP_CHECK passes right calls of every kind, and stops the job on a wrong one. On the host
// device NCCL is the stand-in of host_nccl.cpp.
#include <gtest/gtest.h>

#include <csignal>
#include <cstdint>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/nccl_group.h"
#include "harness/te_gemm.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

void check_every_kind(Rank &rank) {
  // As in a framework, some object lives throughout.
  const Object first = make_object({rank}, {});
  const auto passes = [&rank](const Case &spec) { check(rank, spec, {.calls = 3}); };
  for (const Op op : kEveryOp) {
    passes({.op = op});
    passes({.op = op, .type = kE4m3});
  }
  for (const Op op : {Op::kRingAg, Op::kRingRs}) {
    passes({.op = op, .type = kFp32, .layout = Layout::kNN, .bias = true});
    passes({.op = op, .type = kFp16, .layout = Layout::kNT});
    passes({.op = op, .type = kE4m3, .output = kE4m3});
    passes({.op = op, .rows = 128, .m = 256, .k = 512, .data = Data::kInexact});
  }
  passes({.bias = true, .gelu = true, .b_copy = true});
  passes({.rows = 128, .m = 256, .k = 512, .accumulate = true, .data = Data::kInexact});
  passes({.op = Op::kBulkRs, .late_copy = true});
  for (const Op op : {Op::kRingAg, Op::kRingRs}) {
    passes({.op = op,
            .type = kE4m3,
            .rows = 128,
            .m = 128,
            .k = 256,
            .blocks = Blocks::k2dWeight,
            .gathered_scales = op == Op::kRingAg});
  }
}

TEST(CheckInFlight, PassesRightCallsOfEveryKind) {
  const Environment environment = {
      {"TE_OVERLAP_CHECK", "1"}, {"TE_OVERLAP_GEMM", "fused"}, {kConnections, "1"}};
  launch({2, environment, prepare_for_nccl}, check_every_kind);
}

// Rank 1's bias changes under its overlapped GEMMs, between the second and the third GEMM that it
// queues. So the call and its check differ, whichever comes first.
void expect_stopped(Op op, const std::string &tensor) {
  const Environment environment = {
      {"TE_OVERLAP_CHECK", "1"}, {"TE_OVERLAP_GEMM", "library"}, {kHostAsGpu, "1"}};
  Job job({2, environment, prepare_for_nccl}, [op](Rank &rank) {
    warm_up(rank);
    Trial trial({rank}, {.op = op, .bias = true}, {.calls = 2, .replay = Replay::kNone});
    int gemms = 0;
    const TeGemmObserver observer([&](const TeGemmCall &call) {
      static constexpr uint16_t kLargeBf16 = 0x4480;
      if (rank.id() != 1 || ++gemms != (op == Op::kRingAg ? 2 : 3)) return;
      copy(nvte_tensor_data(call.bias), &kLargeBf16, sizeof kLargeBf16, call.stream);
    });
    trial.finish();
  });
  const std::vector<Ending> endings = job.wait();
  if (is_rank_program()) return;
  for (const Ending &ending : endings) {
    EXPECT_EQ(ending.signal, SIGABRT) << ending;
    EXPECT_TRUE(mentions(ending.log, {"TE_OVERLAP_CHECK has found a wrong result in layer object",
                                      ", 0] of " + tensor, "That was call 1, "}));
  }
}

TEST(CheckInFlight, StopsAllRanksOnAWrongGather) { expect_stopped(Op::kRingAg, "the product"); }

TEST(CheckInFlight, StopsAllRanksOnAWrongSum) { expect_stopped(Op::kRingRs, "the sum"); }

}  // namespace
}  // namespace te_overlap::test
