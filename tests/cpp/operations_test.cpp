// Every operation in every type, layout and operand form, against the fp64 reference.
#include <gtest/gtest.h>

#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

constexpr std::array kTypes = {kBf16, kFp16, kFp32, kE4m3, kE5m2};
constexpr std::array kGemmOps = {Op::kRingAg, Op::kRingRs, Op::kPipelineRs, Op::kBulkAg,
                                 Op::kBulkRs};

std::vector<int> every_size() { return {1, 2, 3, 4, 6, 8}; }

std::vector<Layout> layouts_of(Op op) {
  if (op == Op::kExternalAg) return {Layout::kTN};
  return {Layout::kTN, Layout::kNN, Layout::kNT};
}

// Up to three ranks take every layout of every type. Larger groups take the layouts in turn, so
// that between them they take all.
TEST(Operations, EveryTypeAndLayout) {
  on_ranks(every_size(), [](Rank &rank) {
    unsigned seed = rank.size() / 2;
    for (const Op op : kEveryOp) {
      const std::vector<Layout> layouts = layouts_of(op);
      for (const DType type : kTypes) {
        ++seed;
        for (size_t i = 0; i < layouts.size(); ++i) {
          if (rank.size() > 3 && i != seed % layouts.size()) continue;
          check(rank, {.op = op, .type = type, .layout = layouts[i], .seed = seed});
        }
      }
    }
  });
}

TEST(Operations, ResultsThatRound) {
  on_ranks(every_size(), [](Rank &rank) {
    const DType type = rank.size() % 3 == 0 ? kFp16 : kBf16;
    for (const Op op : kGemmOps) check(rank, {.op = op, .type = type, .data = Data::kFractions});
  });
}

TEST(Operations, Fp8Outputs) {
  on_ranks(every_size(), [](Rank &rank) {
    for (const Op op : {Op::kRingAg, Op::kRingRs, Op::kPipelineRs}) {
      check(rank, {.op = op, .type = kE4m3, .output = kE4m3});
      check(rank, {.op = op, .type = kE5m2, .output = kE5m2, .typed_buffer = true});
    }
  });
}

TEST(Operations, Fp8OperandForms) {
  on_ranks({3}, [](Rank &rank) {
    for (const Op op : kGemmOps) {
      for (const Layout layout : layouts_of(op)) {
        check(rank, {.op = op, .type = kE4m3, .layout = layout, .both_usages = true});
      }
      check(rank, {.op = op, .type = kE5m2, .output = kFp16, .typed_buffer = true, .bias = true});
    }
  });
}

TEST(Operations, AtomicMethods) {
  on_ranks(every_size(), [](Rank &rank) {
    for (const Op op : {Op::kRingAg, Op::kRingRs, Op::kPipelineRs}) {
      check(rank, {.op = op, .b_copy = true, .options = {.atomic_gemm = true}});
    }
  });
}

// Each rank adds its own bias before a reduce-scatter, so the result holds all of them.
TEST(Operations, BiasAndThreeDimensionalTensors) {
  on_ranks(every_size(), [](Rank &rank) {
    for (const Op op : kGemmOps) check(rank, {.op = op, .bias = true, .three_dimensional = true});
  });
}

TEST(Operations, RingAllGatherEpiloguesAndCopy) {
  on_ranks(every_size(), [](Rank &rank) {
    const Options options = {.aggregate = rank.size() > 3};
    check(rank, {.accumulate = true, .b_copy = true, .options = options});
    check(rank, {.bias = true, .gelu = true, .options = options});
    check(rank, {.layout = Layout::kNN, .gelu = true, .grad = true, .options = options});
  });
}

// The weight gradient: accumulated in fp32, or with the gradient of the bias.
TEST(Operations, BulkPassesEveryGemmOptionThrough) {
  on_ranks(every_size(), [](Rank &rank) {
    for (const Op op : {Op::kBulkAg, Op::kBulkRs}) {
      check(rank,
            {.op = op, .output = kFp32, .layout = Layout::kNT, .grad = true, .accumulate = true});
      check(rank, {.op = op, .layout = Layout::kNT, .bias = true, .grad = true});
    }
  });
}

// An object is not told which collective it will serve.
TEST(Operations, OneCollectiveObjectServesThemAllInTurn) {
  on_ranks({3}, [](Rank &rank) {
    const Object object = make_object({rank}, {.op = Op::kBulkAg, .k = 64});
    const Schedule schedule = {.calls = 8, .slow_rank = true};
    std::deque<Trial> trials;
    for (const Op op : {Op::kBulkAg, Op::kBulkRs, Op::kExternalAg, Op::kPipelineRs}) {
      trials.emplace_back(Group{rank}, Case{.op = op, .k = 64}, schedule, object);
    }
    for (int call = 0; call < schedule.calls; ++call) {
      for (Trial &trial : trials) trial.step();
    }
    for (Trial &trial : trials) trial.expect_exact();
  });
}

// Big enough that the planner's own cuts matter.
TEST(Operations, SlotsOfMegabytes) {
  on_ranks({2}, [](Rank &rank) {
    const size_t repeat = on_gpu() ? 64 : 4;
    check(rank, {.op = Op::kBulkAg,
                 .output = kFp32,
                 .rows = 36,
                 .m = 16,
                 .k = 2048,
                 .options = {.finest_cuts = false},
                 .repeat = repeat});
    for (const Op op : {Op::kPipelineRs, Op::kBulkRs}) {
      check(rank, {.op = op,
                   .rows = 36,
                   .m = 2048,
                   .k = 16,
                   .options = {.finest_cuts = false},
                   .repeat = repeat});
    }
  });
}

// Hopper has no MXFP8 GEMM. Every block of every row has its own scale.
TEST(Operations, Mxfp8) {
  if (on_gpu()) GTEST_SKIP() << "has only been written for the host device's MXFP8 GEMM";
  on_ranks({1, 2, 3}, [](Rank &rank) {
    for (const Op op : kGemmOps) {
      for (const Layout layout : layouts_of(op)) {
        if (rank.size() != 2 && layout != Layout::kTN) continue;
        // Two tiles of scales in each direction, where that is cheap.
        const size_t side = rank.size() == 2 && layout != Layout::kNT ? 256 : 128;
        check(rank,
              {.op = op,
               .type = layout == Layout::kTN ? kE4m3 : kE5m2,
               .layout = layout,
               .rows = 128,
               .m = side,
               .k = side,
               .mxfp8 = true},
              {.calls = 1});
      }
    }
  });
}

}  // namespace
}  // namespace te_overlap::test
