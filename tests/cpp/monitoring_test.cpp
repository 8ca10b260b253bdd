// The report that TE_OVERLAP_REPORT asks for, and the warning of a rank that is late.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/nccl_group.h"
#include "harness/trial.h"
#include "host_nccl.h"

namespace te_overlap::test {
namespace {

const char *const kReportVariable = "TE_OVERLAP_REPORT";

// Makes eight calls as TE's buffer `name`, half of them replays where there are graphs. The rank
// `late` sleeps before the last.
void call_with_late_rank(const Group &group, Op op, const char *name, int late = -1,
                         unsigned seconds = 2) {
  Trial trial(group, {.op = op}, {.calls = 8});
  nvte_overlap_private_name_buffer(trial.object()->get_ubuf_dptr(), name);
  for (int call = 0; call < 7; ++call) trial.step();
  synchronize();
  if (group.rank.id() == late) sleep(seconds);
  trial.finish();
}

// On the neighbour ring most ranks wait for a peer that is itself waiting.
TEST(Monitoring, NamesEachLayersPathAndOnlyTheSlowRank) {
  const Environment environment = {{kReportVariable, "text"},
                                   {"TE_OVERLAP_ALL_GATHER", "ring"},
                                   {"TE_OVERLAP_GEMM", "library"},
                                   {"TE_OVERLAP_FIRST_CONTACT", "always"}};
  const auto endings = launch({4, environment}, [](Rank &rank) {
    call_with_late_rank({rank}, Op::kRingAg, "fc1_fprop", 2, on_gpu() ? 5 : 2);
    call_with_late_rank({rank}, Op::kBulkRs, "fc1_wgrad");
    call_with_late_rank({rank}, Op::kRingRs, "fc2_fprop");
  });
  if (is_rank_program()) return;
  const std::string &log = endings.front().log;
  EXPECT_TRUE(
      mentions(log, {"24 calls overlapped on rank 0 (0 with the fused GEMM)",
                     "fc1\n         8  all-gather + GEMM, library GEMM, shared buffers\n",
                     "\n         8  bulk reduce-scatter, shared buffers\n", " s  waiting: rank 2 ",
                     "fc2\n         8  GEMM + reduce-scatter, library GEMM, shared buffers",
                     "longest\n     2 "}));
  EXPECT_EQ(occurrences(log, "SLOW"), 1U) << log;
  EXPECT_LT(log.find("waiting: rank 2 "), log.find("fc2\n"));
  for (const int later : {1, 2, 3}) EXPECT_EQ(occurrences(endings[later].log, "overlapped"), 0U);
}

TEST(Monitoring, TheFirstRankOfALaterGroupWarnsOfAStallAndSumsItUp) {
  const Environment environment = {{kReportVariable, "summary"}, {"UB_TIMEOUT", "20"}};
  const auto endings = launch({4, environment}, [](Rank &rank) {
    warm_up(rank);
    call_with_late_rank({rank, 2}, Op::kRingAg, "qkv_fprop", 3, 7);
  });
  if (is_rank_program()) return;
  EXPECT_TRUE(mentions(endings[2].log,
                       {"rank 3 has kept its group waiting for 5s (host ", "a timeout of 20s",
                        "(qkv_fprop), call ", "te-overlap: rank 3 was slow (host "}));
  EXPECT_EQ(occurrences(endings[2].log, "te-overlap:"), 2U) << endings[2];
  EXPECT_EQ(occurrences(endings[0].log, "calls overlapped on rank 0"), 1U) << endings[0];
  for (const int quiet : {1, 3}) EXPECT_EQ(occurrences(endings[quiet].log, "te-overlap"), 0U);
}

TEST(Monitoring, TheCheckInFlightIsCountedAndHidesNoSlowRank) {
  const Environment environment = {{kReportVariable, "summary"}, {"TE_OVERLAP_CHECK", "1"}};
  const auto endings = launch({2, environment, prepare_for_nccl}, [](Rank &rank) {
    call_with_late_rank({rank}, Op::kRingAg, "qkv_fprop", 1, on_gpu() ? 5 : 1);
  });
  if (is_rank_program()) return;
  EXPECT_TRUE(mentions(endings.front().log, {": 8 calls overlapped", "over shared buffers, and",
                                             "; 8 checked", "rank 1 was slow"}));
}

TEST(Monitoring, OverNcclItCallsNoRankSlowAndSaysWhy) {
  const Environment environment = {{kReportVariable, "1"}, {"TE_OVERLAP_BACKEND", "nccl"}};
  const auto endings = launch({3, environment, prepare_for_nccl}, [](Rank &rank) {
    call_with_late_rank({rank}, Op::kRingAg, "qkv_fprop", 1, 1);
  });
  if (is_rank_program()) return;
  const std::string &log = endings.front().log;
  EXPECT_TRUE(mentions(log, {"8  all-gather + GEMM, library GEMM, NCCL", "only its own waits"}));
  EXPECT_EQ(occurrences(log, "SLOW"), 0U) << log;
}

TEST(Monitoring, EachRankWritesAFileAndAForkedChildNone) {
  if (ranks_are_programs()) GTEST_SKIP() << "the ranks must inherit the folder's name";
  const auto folder =
      std::filesystem::temp_directory_path() / ("te-overlap-report-" + std::to_string(getpid()));
  const Environment environment = {{kReportVariable, folder / "run.json"},
                                   {"TE_OVERLAP_GEMM", "fused"}};
  launch({2, environment}, [](Rank &rank) {
    check(rank, {.rows = 128, .m = 128, .k = 128}, {.calls = 4});
    // The sanitizers would miss the threads that a fork leaves behind.
#ifndef __SANITIZE_ADDRESS__
    if (on_gpu()) return;
    if (fork() == 0) std::exit(0);
    wait(nullptr);
#endif
  });
  std::string names;
  for (const auto &file : std::filesystem::directory_iterator(folder)) {
    names += file.path().filename().string() + " ";
    std::ostringstream text;
    text << std::ifstream(file.path()).rdbuf();
    EXPECT_TRUE(
        mentions(text.str(), {R"("name":"object 0")", R"("gemm":"fused")", R"("calls":4)"}));
  }
  std::filesystem::remove_all(folder);
  EXPECT_TRUE(mentions(names, {"run.rank0.", "run.rank1."}));
  EXPECT_EQ(occurrences(names, ".json "), 2U) << names;
}

TEST(Monitoring, AJobWithNoCallSaysSoIfAskedAndABadValueIsRefused) {
  const auto construct = [](Rank &rank) { make_object({rank}, {}); };
  const auto asked = launch({2, {{kReportVariable, "summary"}}}, construct);
  const auto unasked = launch({2}, construct);
  launch({2, {{kReportVariable, "yaml"}}}, [&](Rank &rank) {
    EXPECT_TRUE(refused([&] { construct(rank); }, {"TE_OVERLAP_REPORT is \"yaml\"", "file.json"}));
  });
  if (is_rank_program()) return;
  EXPECT_TRUE(mentions(asked.front().log, {"te-overlap: no call was overlapped on rank 0\n"}));
  EXPECT_EQ(occurrences(unasked.front().log, "te-overlap"), 0U);
}

}  // namespace
}  // namespace te_overlap::test
