// A bad call throws std::runtime_error with the cause, before anything is queued.
#include <gtest/gtest.h>
#include <te_overlap/te_overlap.h>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

using Spoil = std::function<void(Arguments &)>;

// All ranks make the bad call, and then go on.
void expect_refusal(Rank &rank, const Case &spec, const Spoil &spoil, const Words &words) {
  SCOPED_TRACE(spec.describe());
  Trial good({rank}, spec, {.calls = 2});
  {
    Trial bad({rank}, spec, {.calls = 1}, good.object());
    spoil(bad.arguments());
    const uint64_t calls = nvte_overlap_calls();
    const auto call = [&] { EXPECT_TRUE(refused([&] { bad.invoke(); }, words)); };
    if (has_graphs()) {
      EXPECT_EQ(Graph(call).nodes(), 0U);
    } else {
      call();
    }
    EXPECT_EQ(nvte_overlap_calls(), calls);
    EXPECT_TRUE(bad.outputs_untouched());
  }
  good.finish();
}

void reshape(TensorWrapper &tensor, const Shape &shape) {
  tensor.set_rowwise_data(tensor.dptr(), tensor.dtype(), shape);
}

void retype(TensorWrapper &tensor, DType type) {
  tensor.set_rowwise_data(tensor.dptr(), type, tensor.shape());
}

// The same data under another scaling mode.
void reformat(TensorWrapper &tensor, NVTEScalingMode mode) {
  TensorWrapper other(mode);
  other.set_rowwise_data(tensor.dptr(), tensor.dtype(), tensor.shape());
  other.set_rowwise_scale_inv(tensor.dptr(), mode == NVTE_MXFP8_1D_SCALING ? kE8m0 : kFp32,
                              Shape{tensor.size(0), tensor.size(1) / 32});
  mark_swizzled(other);
  tensor = std::move(other);
}

constexpr std::array kChunked = {Op::kRingAg, Op::kRingRs, Op::kPipelineRs};

// A is [64, 32], B [32, 32], D [32, 64] and rs_output [16, 64].
TEST(BadInput, Shapes) {
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : {Op::kRingAg, Op::kRingRs, Op::kPipelineRs, Op::kBulkAg, Op::kBulkRs}) {
      expect_refusal(rank, {.op = op},
                     [](Arguments &call) {
                       reshape(call.a, {64, 24});
                     },
                     {"24", "32"});
      expect_refusal(rank, {.op = op, .bias = true},
                     [](Arguments &call) { reshape(call.bias, {56}); }, {"bias", "56", "64"});
    }
    for (const Op op : {Op::kRingAg, Op::kBulkAg}) {
      expect_refusal(rank, {.op = op},
                     [](Arguments &call) {
                       reshape(call.d, {31, 64});
                     },
                     {"31", "32"});
    }
    for (const Op op : {Op::kRingRs, Op::kPipelineRs}) {
      expect_refusal(rank, {.op = op},
                     [](Arguments &call) {
                       reshape(call.extra, {15, 64});
                     },
                     {"rs_output", "15", "16"});
    }
    expect_refusal(rank, {.b_copy = true},
                   [](Arguments &call) {
                     reshape(call.extra, {16, 32});
                   },
                   {"B_copy"});
    expect_refusal(rank, {.gelu = true},
                   [](Arguments &call) {
                     reshape(call.pre_gelu_out, {32, 32});
                   },
                   {"64"});
    expect_refusal(rank, {.rows = 24}, [](Arguments &call) { call.transb = true; }, {"48", "32"});
  });
}

TEST(BadInput, Types) {
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : kChunked) {
      expect_refusal(rank, {.op = op}, [](Arguments &call) { retype(call.a, kFp16); },
                     {"fp16", "bf16"});
      expect_refusal(rank, {.op = op}, [](Arguments &call) { retype(call.a, DType::kInt16); },
                     {"A"});
    }
    // Wider than the buffer's elements.
    expect_refusal(rank, {},
                   [](Arguments &call) {
                     for (TensorWrapper *tensor : {&call.a, &call.b, &call.d})
                       retype(*tensor, kFp32);
                   },
                   {"fp32", "bf16"});
    expect_refusal(rank, {.op = Op::kRingRs}, [](Arguments &call) { retype(call.d, kFp32); },
                   {"fp32", "bf16"});
  });
}

TEST(BadInput, MissingTensors) {
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : kChunked) {
      expect_refusal(rank, {.op = op}, [](Arguments &call) { call.a = no_tensor(); }, {"A"});
      expect_refusal(
          rank, {.op = op, .type = kE4m3},
          [](Arguments &call) { call.a.set_rowwise_scale_inv(nullptr, kFp32, Shape{0}); },
          {"scale"});
    }
    expect_refusal(rank, {}, [](Arguments &call) { call.d = no_tensor(); }, {"D"});
    expect_refusal(rank, {.op = Op::kRingRs}, [](Arguments &call) { call.extra = no_tensor(); },
                   {"rs_output"});
    expect_refusal(rank, {.op = Op::kBulkRs, .type = kE5m2},
                   [](Arguments &call) { call.extra = no_tensor(); }, {"rs_output"});
  });
}

TEST(BadInput, EpiloguesThatASumCannotHave) {
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : {Op::kRingRs, Op::kPipelineRs}) {
      expect_refusal(rank, {.op = op}, [](Arguments &call) { call.accumulate = true; },
                     {"accumulate"});
      expect_refusal(rank, {.op = op},
                     [](Arguments &call) {
                       call.pre_gelu_out = TensorWrapper(call.d.dptr(), call.d.shape(), kBf16);
                     },
                     {"GELU"});
    }
  });
}

TEST(BadInput, FormatsThatNoGemmTakesAreNamed) {
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : kChunked) {
      for (const auto &format : {std::pair{NVTE_BLOCK_SCALING_2D, "2D block"},
                                 {NVTE_NVFP4_1D_SCALING, "NVFP4"},
                                 // Its scales lack the padding to tiles of 128 by 4.
                                 {NVTE_MXFP8_1D_SCALING, "MXFP8"}}) {
        expect_refusal(rank, {.op = op, .type = kE4m3},
                       [&](Arguments &call) {
                         reformat(call.a, format.first);
                         reformat(call.b, format.first);
                       },
                       {format.second});
      }
    }
  });
}

TEST(BadInput, ABiasOrAScaleWhereTheCollectiveWrites) {
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : {Op::kRingAg, Op::kPipelineRs, Op::kBulkAg, Op::kBulkRs}) {
      const Case spec = {.op = op, .type = op == Op::kBulkRs ? kBf16 : kE4m3, .bias = true};
      const Object object = make_object({rank}, spec);
      // A bulk all-gather writes the other slot, and a bulk sum the rank's own.
      const size_t slot = op == Op::kBulkAg ? 1 - rank.id() : rank.id();
      char *written = static_cast<char *>(object->get_ubuf_dptr()) +
                      slot * spec.rows * spec.buffer_width() * size_of(spec.buffer_type());
      const auto expect_named = [&](const char *name, const Spoil &spoil) {
        Trial bad({rank}, spec, {.calls = 1}, object);
        spoil(bad.arguments());
        EXPECT_TRUE(refused([&] { bad.invoke(); }, {name, "lies"})) << spec.describe();
      };
      expect_named("bias", [&](Arguments &call) {
        call.bias.set_rowwise_data(written, kBf16, call.bias.shape());
      });
      expect_named("A's scale_inv", [&](Arguments &call) {
        call.a.set_rowwise_scale_inv(written, kFp32, Shape{1});
      });
      expect_named("B's scale_inv", [&](Arguments &call) {
        call.b.set_rowwise_scale_inv(written, kFp32, Shape{1});
      });
      expect_named("D's scale",
                   [&](Arguments &call) { call.d.set_scale(written, kFp32, Shape{1}); });
      expect_named("D's amax", [&](Arguments &call) { call.d.set_amax(written, kFp32, Shape{1}); });
    }
  });
}

TEST(BadInput, Mxfp8ScalesThatAreNotSwizzled) {
  if (!kHasSwizzleFlag<TensorWrapper>) GTEST_SKIP() << "this TE's tensors do not say";
  on_ranks({1}, [](Rank &rank) {
    Trial trial({rank}, {.type = kE4m3, .rows = 128, .m = 128, .k = 128, .mxfp8 = true},
                {.calls = 1});
    mark_swizzled(trial.arguments().b, false);
    EXPECT_TRUE(refused([&] { trial.invoke(); }, {"swizzled"}));
  });
}

TEST(BadInput, AnOperationThatTheObjectWasNotMadeFor) {
  on_ranks({2}, [](Rank &rank) {
    for (const auto &[made_for, asked] : {std::pair{Op::kRingAg, Op::kRingRs},
                                          {Op::kRingAg, Op::kBulkAg},
                                          {Op::kBulkAg, Op::kRingAg}}) {
      Trial good({rank}, {.op = made_for, .k = 64});
      Trial bad({rank}, {.op = asked, .k = 64}, {}, good.object());
      EXPECT_TRUE(refused([&] { bad.invoke(); }, {}));
      good.finish();
    }
  });
}

TEST(BadInput, AnFp8BulkSumWhoseScaleWasNeverSet) {
  on_ranks({2}, [](Rank &rank) {
    const Case spec = {.op = Op::kBulkRs, .type = kE5m2};
    Trial trial({rank}, spec);
    const Object unscaled = make_object({rank}, spec);
    Arguments &with = trial.arguments();
    EXPECT_TRUE(refused(
        [&] {
          unscaled->bulk_overlap(with.a, true, with.b, false, with.d, with.bias, with.pre_gelu_out,
                                 with.workspace, false, false, false, CommOverlapType::RS,
                                 with.extra, main_stream());
        },
        {"set_ubuf_scale_inv"}));
  });
}

}  // namespace
}  // namespace te_overlap::test
