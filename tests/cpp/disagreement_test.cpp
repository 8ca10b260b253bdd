// Ranks that differ in a call: the result is right or there is a report, and no wait is for ever.
#include <gtest/gtest.h>

#include <array>
#include <csignal>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/spread_gemm.h"

namespace te_overlap::test {
namespace {

Launch surviving_failures(int ranks = 2) {
  return {ranks, {{"TE_OVERLAP_ON_FAILURE", "nan"}}, prepare_for_nccl};
}

// On a GPU the call that meets a failure has returned by then, and the next one throws.
std::string report_of(const std::function<void()> &call) {
  return error_of([&] {
    call();
    synchronize();
    call();
  });
}

void expect_report(Rank &rank, Trial &trial, const Words &words) {
  trial.fill();
  EXPECT_TRUE(mentions(report_of([&] { trial.invoke(); }), words));
  trial.collect();
  // Its own rows would be right, and a peer's finite and wrong.
  EXPECT_GT(trial.expect_right_or_nan(), 0U);
  rank.barrier();
  trial.destroy_object();
}

// Gives B a scale_inv that differs from the other ranks'. The result must outlive the call.
Memory use_another_scale_if(bool differs, Trial &trial) {
  Memory scale = allocate(sizeof(float));
  const float value = 3;
  copy(scale.get(), &value, sizeof(value));
  if (differs) trial.arguments().b.set_rowwise_scale_inv(scale.get(), kFp32, Shape{1});
  return scale;
}

TEST(Disagreement, OnHowToReadTheGatheredBytes) {
  launch(surviving_failures(), [](Rank &rank) {
    const bool odd = rank.id() == 1;
    Trial turned({rank}, {.layout = odd ? Layout::kNT : Layout::kNN, .rows = 32}, {.calls = 1});
    expect_report(rank, turned, {"different call"});

    Trial scaled({rank}, {.type = kE4m3}, {.calls = 1});
    const Memory scale = use_another_scale_if(odd, scaled);
    expect_report(rank, scaled, {"scale_inv", "amax"});
  });
}

// By default a failure aborts, and nothing turns the result into NaN.
TEST(Disagreement, OnTheScaleEndsTheJobBeforeItCanReadAResult) {
  if (!on_gpu()) GTEST_SKIP() << "the host device throws instead";
  const auto endings = Job({.ranks = 3}, [](Rank &rank) {
                         Trial scaled({rank}, {.type = kE4m3}, {.calls = 1});
                         const Memory scale = use_another_scale_if(rank.id() == 1, scaled);
                         scaled.fill();
                         scaled.invoke();
                         synchronize();
                         Rank::note("the result can be read");
                       }).wait();
  if (is_rank_program()) return;
  for (const auto &ending : endings) EXPECT_TRUE(ending.notes().empty()) << ending;
  EXPECT_TRUE(mentions(endings.front().log, {"scale_inv", "Aborting"}));
}

// On a GPU the link is the limit on one rank, and its own GEMM on the other.
TEST(Disagreement, OnTheContractedWidthOfASumIsNoError) {
  on_ranks({2}, [](Rank &rank) {
    const size_t k = rank.id() == 0 ? 16 : 2048;
    const Case spec = {.op = Op::kRingRs,
                       .type = kFp32,
                       .rows = 8,
                       .m = on_gpu() ? 1024U : 128U,
                       .k = k,
                       .options = {.finest_cuts = false},
                       .repeat = on_gpu() ? 1024U : 8U};
    Trial trial({rank}, spec, {.calls = 1});
    trial.fill();
    Arguments &call = trial.arguments();
    for (TensorWrapper *factor : {&call.a, &call.b}) {
      const std::vector<float> ones(factor->numel(), 1);
      copy(factor->dptr(), ones.data(), factor->bytes());
      synchronize();
    }
    trial.invoke();
    std::vector<float> sum(call.extra.numel());
    copy(sum.data(), call.extra.dptr(), call.extra.bytes());
    synchronize();
    EXPECT_TRUE(sum == std::vector<float>(sum.size(), 16 + 2048));
  });
}

TEST(Disagreement, ARankThatAloneWasRefusedIsReportedWhereverThatHappened) {
  const std::array<std::function<void(Arguments &)>, 3> mistakes = {
      // In the Rust API, in the bridge, and in TE as the shim reads the tensor.
      [](Arguments &call) { call.accumulate = true; },
      [](Arguments &call) { call.extra = no_tensor(); },
      [](Arguments &call) { call.extra = TensorWrapper(static_cast<NVTEScalingMode>(77)); }};
  launch(surviving_failures(), [&](Rank &rank) {
    for (const auto &mistake : mistakes) {
      Trial sum({rank}, {.op = Op::kRingRs}, {.calls = 1});
      if (rank.id() == 1) {
        Trial bad({rank}, {.op = Op::kRingRs}, {.calls = 1}, sum.object());
        mistake(bad.arguments());
        EXPECT_THROW(bad.invoke(), std::runtime_error);
      }
      expect_report(rank, sum,
                    {"different call", "reduce-scatter of [32, 64] bf16, after 1 refused"});
    }
  });
}

TEST(Disagreement, InCommGemm) {
  launch(surviving_failures(), [](Rank &rank) {
    const NcclGroup nccl({rank});
    const Spread sum = {.pattern = Pattern::kReduceScatter, .m = 32, .n = 32, .k = 32};
    const auto expect_reported = [&](const Spread &spec, bool refused_first) {
      const Context context = make_context(rank, nccl, kNVTEOverlapBackendUserbuffers);
      check(rank, context, sum, 1);
      if (refused_first) {
        SpreadGemm bad(rank, spec, 1);
        bad.arguments().d = no_tensor();
        EXPECT_TRUE(refused([&] { bad.invoke(context.get()); }, {"D is"}));
      }
      SpreadGemm gemm(rank, spec, 1);
      gemm.step([&] {
        EXPECT_TRUE(mentions(report_of([&] { gemm.invoke(context.get()); }), {"different call"}));
      });
      synchronize();
      rank.barrier();
    };
    Spread other_k = sum;
    other_k.k += 32 * static_cast<size_t>(rank.id());
    expect_reported(other_k, false);
    // Both need more memory.
    expect_reported({.pattern = sum.pattern, .m = 4096, .n = rank.id() == 0 ? 512U : 768U, .k = 32},
                    false);
    // Rank 0 goes on to its next call, which has the shape of the one that rank 1 is in.
    expect_reported(sum, rank.id() == 0);
  });
}

TEST(Disagreement, APeerDiesBeforeCommGemmGrows) {
  const auto endings = Job(surviving_failures(), [](Rank &rank) {
                         const NcclGroup nccl({rank});
                         Context context = make_context(rank, nccl, kNVTEOverlapBackendUserbuffers);
                         SpreadGemm first_sum(rank, {.pattern = Pattern::kReduceScatter}, 1);
                         rank.barrier();
                         if (rank.id() == 1) rank.raise(SIGKILL);
                         Rank::note(error_of([&] { first_sum.invoke(context.get()); }));
                         // NCCL would wait for the peer before it let go of the communicator.
                         rank.raise(SIGKILL);
                       }).wait();
  if (is_rank_program()) return;
  ASSERT_EQ(endings.front().notes().size(), 1U) << endings.front();
  EXPECT_TRUE(mentions(endings.front().notes().front(), {"rank 1", "has exited"}));
}

}  // namespace
}  // namespace te_overlap::test
