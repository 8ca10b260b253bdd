// Environment variables, and the fall-backs that they can force.
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

// Checks every operation, and returns what rank 0 says about how the ranks reach each other.
std::string log_of_every_op(Environment environment) {
  environment["NVTE_UBDEBUG"] = "1";
  const auto body = [](Rank &rank) {
    for (const Op op : kEveryOp) check(rank, {.op = op}, {.calls = 6, .slow_rank = true});
  };
  return launch({3, environment}, body).front().log;
}

// TE gives up at once on the first two, and after two seconds on the third.
TEST(Environment, UbTimeoutEmptyZeroOrInMinutesOutlastsASlowPeer) {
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

TEST(Environment, SharingByCudaIpc) {
  const std::string log = log_of_every_op({{"TE_OVERLAP_SHARING", "ipc"}});
  EXPECT_TRUE(
      mentions(log, on_gpu() ? Words{"shared by ipc"} : Words{"no ipc", "shared by descriptor"}));
}

// The flags are then in GPU memory, as in a group that spans hosts.
TEST(Environment, SharingWithoutSockets) {
  if (!on_gpu()) GTEST_SKIP() << "the host device shares by socket alone";
  if (!can_leave_the_network()) GTEST_SKIP() << "needs a network namespace";
  for (const char *connections : {"1", "8"}) {
    const Environment environment = {{"NVTE_UBDEBUG", "1"}, {kConnections, connections}};
    const auto endings = launch({3, environment}, [](Rank &rank) {
      if (rank.id() == 1) leave_the_network();
      for (const Op op : kEveryOp) check(rank, {.op = op}, {.calls = 8, .slow_rank = true});
    });
    EXPECT_TRUE(mentions(endings.front().log, {"no descriptor", "shared by"}));
  }
}

// Where fabric handles are missing or not permitted, the ranks agree on the next best way.
TEST(Environment, SharingByFabricHandlesOrTheNextBestWay) {
  const std::string log = log_of_every_op({{"TE_OVERLAP_SHARING", "fabric"}});
  EXPECT_TRUE(mentions(log, {"shared by fabric"}) ||
              mentions(log, {"no fabric", "shared by descriptor"}))
      << log;
}

// The host device has multicast. A GPU without it falls back to copies.
TEST(Environment, MulticastOrTheNextBestWay) {
  const std::string log = log_of_every_op({{"TE_OVERLAP_MULTICAST", "1"}});
  EXPECT_TRUE(mentions(log, {"with multicast"}) || (on_gpu() && mentions(log, {"no multicast"})))
      << log;
}

TEST(Environment, TesOwnVariablesChangeNoResultAndSkipMcForbidsMulticast) {
  const std::string log = log_of_every_op({{"TE_OVERLAP_MULTICAST", "1"},
                                           {"UB_SKIPMC", "1"},
                                           {"NVTE_EXT_MARGIN_SM", "8"},
                                           {"NVTE_RS_STRIDED_ATOMIC", "2"},
                                           {"NVTE_AG_P2P_MULTI_ATOMIC", "1"}});
  EXPECT_TRUE(mentions(log, {"shared by"}));
  EXPECT_FALSE(mentions(log, {"multicast"})) << log;
}

}  // namespace
}  // namespace te_overlap::test
