// The two ring operations, called as a training job calls them: many times, without waiting.
#include <gtest/gtest.h>

#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

void check_rings(Rank &rank, Replay replay) {
  for (const Op op : {Op::kRingAg, Op::kRingRs}) {
    // Eight ranks that take turns on one GPU would spend long on sixteen GEMMs each.
    const Options options = {.finest_cuts = rank.size() < 8};
    check(rank, {.op = op, .options = options},
          {.calls = 100, .replay = replay, .slow_rank = true});
  }
}

TEST(Ring, HundredCallsBackToBackWithOneRankSlowed) {
  on_ranks({2, 3, 4, 8}, [](Rank &rank) { check_rings(rank, Replay::kNone); });
}

TEST(Ring, HundredReplaysOfAGraphThatCapturedTheFirstCall) {
  if (!has_graphs()) GTEST_SKIP() << "needs CUDA graphs";
  on_ranks({2, 3, 4, 8}, [](Rank &rank) { check_rings(rank, Replay::kAll); });
}

// Nothing has been loaded or allocated by an earlier call.
TEST(Ring, AGraphCapturesTheFirstCallOfTheProcess) {
  if (!has_graphs()) GTEST_SKIP() << "needs CUDA graphs";
  launch({.ranks = 2}, [](Rank &rank) {
    for (const Op op : {Op::kRingRs, Op::kRingAg})
      check(rank, {.op = op}, {.replay = Replay::kAll});
  });
}

// Big enough that a copy takes a while, and that the planner's own cuts matter.
TEST(Ring, SlotsOfMegabytes) {
  on_ranks({3}, [](Rank &rank) {
    const size_t repeat = on_gpu() ? 64 : 4;
    const Schedule schedule = {.calls = 4, .slow_rank = true};
    check(rank,
          {.op = Op::kRingAg,
           .output = kFp32,
           .rows = 36,
           .m = 16,
           .k = 2048,
           .options = {.finest_cuts = false},
           .repeat = repeat},
          schedule);
    check(rank,
          {.op = Op::kRingRs,
           .rows = 36,
           .m = 2048,
           .k = 16,
           .options = {.finest_cuts = false},
           .repeat = repeat},
          schedule);
  });
}

}  // namespace
}  // namespace te_overlap::test
