// The ordinary classes where ranks cannot map each other's memory. On the host device NCCL is the
// stand-in of host_nccl.cpp.
#include <gtest/gtest.h>

#include <csignal>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/nccl_group.h"
#include "harness/trial.h"
#include "host_nccl.h"

namespace te_overlap::test {
namespace {

TEST(NcclBackend, IsChosenWithoutSharingAndSaysSoOnce) {
  const Environment environment = {{"TE_OVERLAP_SHARING", "off"}, {kConnections, "1"}};
  const auto endings = launch({3, environment, prepare_for_nccl}, [](Rank &rank) {
    // As in a framework, some object lives throughout.
    const Object first = make_object({rank}, {});
    for (const Op op : kEveryOp) check(rank, {.op = op}, {.slow_rank = true});
    check(rank, {.op = Op::kRingAg, .type = kE4m3, .b_copy = true}, {.calls = 2});
    check(rank, {.op = Op::kRingAg, .layout = Layout::kNT}, {.calls = 2});
    check(rank, {.op = Op::kPipelineRs, .type = kE4m3, .output = kE4m3}, {.calls = 2});
    check(rank, {.op = Op::kBulkRs, .type = kE5m2}, {.calls = 2});
    check(rank, {.op = Op::kRingRs, .data = Data::kFractions}, {.calls = 2});
  });
  if (is_rank_program()) return;
  for (const Ending &ending : endings) {
    EXPECT_EQ(occurrences(ending.log, "using NCCL"), ending.rank == 0 ? 1U : 0U) << ending;
  }
  EXPECT_TRUE(mentions(endings.front().log, {"sharing is switched off"}));
}

TEST(NcclBackend, IsUsedWithoutAWarningWhenAskedFor) {
  const Environment environment = {{"TE_OVERLAP_BACKEND", "nccl"}, {"TE_OVERLAP_LOG", "info"}};
  const auto endings = launch({2, environment, prepare_for_nccl},
                              [](Rank &rank) { check(rank, {.op = Op::kRingRs}); });
  if (is_rank_program()) return;
  EXPECT_TRUE(mentions(endings.front().log, {"; NCCL"}));
  EXPECT_EQ(occurrences(endings.front().log, "using NCCL"), 0U);
}

TEST(NcclBackend, IsNoFallBackWhenUserbuffersIsAskedFor) {
  const Environment environment = {{"TE_OVERLAP_BACKEND", "userbuffers"},
                                   {"TE_OVERLAP_SHARING", "off"}};
  launch({2, environment}, [](Rank &rank) {
    EXPECT_TRUE(refused([&] { make_object({rank}, {}); }, {"cannot reach each other"}));
  });
}

// The objects share a communicator and their messages have one size, so NCCL pairs them up.
TEST(NcclBackend, ARankThatSkipsToAnotherObjectGetsAnErrorAndNoWrongResult) {
  const Environment environment = {{"TE_OVERLAP_BACKEND", "nccl"},
                                   {"TE_OVERLAP_ON_FAILURE", "nan"}};
  launch({2, environment, prepare_for_nccl}, [](Rank &rank) {
    Trial first({rank}, {.seed = 1});
    Trial second({rank}, {.seed = 2});
    Trial &mine = rank.id() == 0 ? first : second;
    mine.fill();
    const std::string error = error_of([&] { mine.invoke(); });
    mine.collect();
    EXPECT_GT(mine.expect_right_or_nan(), 0U);
    EXPECT_TRUE(mentions(error + error_of([&] { mine.invoke(); }), {"is in a different call"}));
    rank.barrier();
  });
}

// Both calls have the same signature, so the one that the first received must not be left in place.
TEST(NcclBackend, ACallThatReceivesNothingGetsAnErrorAndNoStaleResult) {
  if (on_gpu()) GTEST_SKIP() << "only the stand-in for NCCL can be made to lose messages";
  launch({2, {{"TE_OVERLAP_BACKEND", "nccl"}, {"UB_TIMEOUT", short_timeout()}}}, [](Rank &rank) {
    Trial trial({rank}, {.op = Op::kRingAg});
    trial.step();
    rank.barrier();
    lose_nccl_messages();
    trial.fill();
    EXPECT_TRUE(refused([&] { trial.invoke(); }, {"has not answered"}));
    trial.collect();
    EXPECT_GT(trial.expect_right_or_nan(), 0U);
    rank.barrier();
  });
}

TEST(NcclBackend, AKilledPeerGivesAnErrorAndNoWrongResult) {
  if (on_gpu()) GTEST_SKIP() << "PeerFault.OnNccl has the real library";
  Job job({2, {{"TE_OVERLAP_BACKEND", "nccl"}}}, [](Rank &rank) {
    Trial trial({rank}, {.op = Op::kRingRs});
    trial.step();
    rank.barrier();
    if (rank.id() == 1) rank.raise(SIGKILL);
    trial.fill();
    EXPECT_TRUE(refused([&] { trial.invoke(); }, {"rank 0 of 2"}));
    trial.collect();
    EXPECT_GT(trial.expect_right_or_nan(), 0U);
  });
  const Ending survivor = job.wait().front();
  EXPECT_TRUE(is_rank_program() || survivor.passed()) << survivor;
}

}  // namespace
}  // namespace te_overlap::test
