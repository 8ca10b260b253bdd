// te-overlap's own GEMM in place of TE's. The sizes give several tiles, and ragged ones.
#include <gtest/gtest.h>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

const char *const kChoice = "TE_OVERLAP_GEMM";
const char *const kHasRun = "the fused GEMM runs as ";

Launch fused(int ranks, const char *connections) {
  return {ranks, {{kChoice, "fused"}, {"TE_OVERLAP_LOG", "info"}, {kConnections, connections}}};
}

Case ragged(Op op) { return {.op = op, .rows = 144, .m = 272, .k = 400}; }

void expect_variants(const std::vector<Ending> &endings, const std::vector<std::string> &variants) {
  for (const Ending &ending : endings) {
    for (const std::string &variant : variants)
      EXPECT_TRUE(mentions(ending.log, {kHasRun + variant}));
  }
}

TEST(FusedGemm, ServesEachTypeAndLayout) {
  if (!has_fused_gemm()) GTEST_SKIP() << "needs compute capability 9.0";
  const auto endings = launch(fused(2, "1"), [](Rank &rank) {
    for (const Op op : {Op::kRingAg, Op::kRingRs}) {
      Case plain = ragged(op), across = plain, fp8 = plain;
      plain.data = Data::kFractions;
      across.type = kFp16, across.layout = Layout::kNN, across.bias = true;
      fp8.type = kE5m2, fp8.seed = op == Op::kRingAg ? 0 : 1;  // Even seeds split the accumulator.
      for (const Case &spec : {plain, across, fp8}) check(rank, spec, {.calls = 4});
    }
  });
  expect_variants(endings, {"bf16 x bf16 to bf16, TN", "fp16 x fp16 to fp16 with a bias, NN",
                            "e5m2 x e4m3 to bf16, TN with split accumulation"});
  // The host device always adds in fp32.
  if (on_gpu()) expect_variants(endings, {"e5m2 x e4m3 to bf16, TN,"});
}

TEST(FusedGemm, ReplaysAmongEagerCallsWithALatePeer) {
  if (!has_fused_gemm()) GTEST_SKIP() << "needs compute capability 9.0";
  for (const auto &[ranks, connections] : {std::pair{4, "1"}, {3, "8"}}) {
    const auto endings = launch(fused(ranks, connections), [](Rank &rank) {
      for (const Op op : {Op::kRingAg, Op::kPipelineRs}) {
        for (const bool finest : {true, false}) {
          Case spec = ragged(op);
          spec.b_copy = op == Op::kRingAg, spec.options.finest_cuts = finest;
          check(rank, spec, {.calls = 8, .slow_rank = true});
        }
      }
    });
    expect_variants(endings, {"bf16"});
  }
}

TEST(FusedGemm, RanksMayChooseDifferently) {
  if (!has_fused_gemm()) GTEST_SKIP() << "needs compute capability 9.0";
  Launch mixed = fused(3, "1");
  mixed.prepare = [](int rank) { setenv(kChoice, rank == 1 ? "library" : "fused", 1); };
  const auto endings = launch(mixed, [](Rank &rank) {
    for (const Op op : {Op::kRingAg, Op::kRingRs}) check(rank, ragged(op), {.calls = 6});
  });
  for (const Ending &ending : endings) {
    EXPECT_EQ(ending.log.find(kHasRun) == std::string::npos, ending.rank == 1) << ending;
  }
}

// Each launch then ends before the copies that it waits for are queued. So does every one on the
// host device's default stream.
TEST(FusedGemm, FinishesAndWarnsWhereLaunchesBlock) {
  if (!has_fused_gemm()) GTEST_SKIP() << "needs compute capability 9.0";
  Launch blocking = fused(2, "1");
  blocking.environment.emplace("CUDA_LAUNCH_BLOCKING", "1");
  const auto endings = launch(blocking, [](Rank &rank) {
    check(rank, {.op = Op::kRingAg}, {.calls = 56, .replay = Replay::kNone});
    check(rank, ragged(Op::kRingRs), {.replay = Replay::kNone});
  });
  for (const Ending &ending : endings) {
    EXPECT_EQ(occurrences(ending.log, "TE_OVERLAP_GEMM=library is faster"), 1U) << ending;
  }
}

}  // namespace
}  // namespace te_overlap::test
