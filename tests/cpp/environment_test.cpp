// Environment variables, and the fall-backs that they can force.
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

void check_every_op(Rank &rank) {
  for (const Op op : kEveryOp) check(rank, {.op = op}, {.calls = 6, .slow_rank = true});
}

// TE gives up at once on the first two, and after two seconds on the third.
TEST(Environment, UbTimeoutEmptyZeroOrInMinutesOutlastsASlowPeer) {
  if (on_gpu()) GTEST_SKIP() << "involves no CUDA; the host device runs it";
  std::list<Job> jobs;
  for (const char *timeout : {"", "0", "2m"}) {
    jobs.emplace_back(Launch{2, {{"UB_TIMEOUT", timeout}}}, [](Rank &rank) {
      Trial trial({rank}, {});
      if (rank.id() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(2500));
      trial.finish();
    });
  }
  for (Job &job : jobs) job.expect_success();
}

TEST(Environment, ABadValueOnOneRankIsNamedOnAll) {
  if (on_gpu()) GTEST_SKIP() << "involves no CUDA; the host device runs it";
  for (const auto &setting : {std::pair{"UB_TIMEOUT", "soon"},
                              {"UB_TIMEOUT", "-1"},
                              {"TE_OVERLAP_SHARING", "telepathy"},
                              {"TE_OVERLAP_ON_FAILURE", "shrug"},
                              {"NVTE_EXT_MARGIN_SM", "many"}}) {
    const auto prepare = [&](int rank) {
      if (rank == 1) setenv(setting.first, setting.second, 1);
    };
    launch({.ranks = 2, .prepare = prepare}, [&](Rank &rank) {
      EXPECT_TRUE(refused([&] { make_object({rank}, {}); }, {setting.first, setting.second}));
    });
  }
}

TEST(Environment, TesOwnVariablesChangeNoResult) {
  launch({2,
          {{"UB_SKIPMC", "1"},
           {"NVTE_EXT_MARGIN_SM", "8"},
           {"NVTE_RS_STRIDED_ATOMIC", "2"},
           {"NVTE_AG_P2P_MULTI_ATOMIC", "1"},
           {"NVTE_UBDEBUG", "1"}}},
         [](Rank &rank) {
           for (const Op op : kEveryOp) check(rank, {.op = op, .options = {.atomic_gemm = true}});
         });
}

TEST(Environment, SharingByCudaIpc) {
  launch({3, {{"TE_OVERLAP_SHARING", "ipc"}}}, check_every_op);
}

// Where fabric handles are missing or not permitted, the ranks agree on the next best way.
TEST(Environment, SharingByFabricHandlesOrTheNextBestWay) {
  launch({2, {{"TE_OVERLAP_SHARING", "fabric"}}}, check_every_op);
}

// The host device has multicast. A GPU without it falls back to copies.
TEST(Environment, MulticastOrTheNextBestWay) {
  launch({3, {{"TE_OVERLAP_MULTICAST", "1"}}}, check_every_op);
}

TEST(Environment, MulticastForbiddenOnOneRank) {
  const auto prepare = [](int rank) { setenv("UB_SKIPMC", rank == 1 ? "1" : "0", 1); };
  launch({2, {{"TE_OVERLAP_MULTICAST", "1"}}, prepare}, check_every_op);
}

}  // namespace
}  // namespace te_overlap::test
