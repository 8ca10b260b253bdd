// The functions of comm_gemm.h. On the host device NCCL is the stand-in of host_nccl.cpp.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <link.h>
#include <unistd.h>

#include <filesystem>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/spread_gemm.h"

namespace te_overlap::test {
namespace {

using ContextBody = std::function<void(Rank &, const Context &)>;

Launch over_nccl(int ranks, Environment environment = {}) {
  // Left to itself the planner would not cut GEMMs as small as these.
  environment.emplace("TE_OVERLAP_CUTS", "finest");
  return {ranks, std::move(environment), prepare_for_nccl};
}

// Runs `body` on the two back ends that work on any device.
void on_own_backends(const Launch &launch_as, const ContextBody &body) {
  launch(launch_as, [&](Rank &rank) {
    const NcclGroup nccl({rank});
    for (const auto backend : {kNVTEOverlapBackendUserbuffers, kNVTEOverlapBackendNccl}) {
      const Context context = make_context(rank, nccl, backend);
      // One rank has nothing to send.
      EXPECT_EQ(nvte_overlap_comm_gemm_backend(context.get()),
                rank.size() > 1 ? backend : kNVTEOverlapBackendUserbuffers);
      body(rank, context);
    }
  });
}

void check_layouts_and_types(Rank &rank, const Context &context, Pattern pattern, bool only_tn) {
  for (const DType type : {kFp16, kFp32, kE4m3}) {
    check(rank, context, {pattern, 64, 64, 128, type, Layout::kTN, true});
  }
  for (const Layout layout : {Layout::kTN, Layout::kNN, Layout::kNT}) {
    if (only_tn && layout != Layout::kTN) continue;
    for (const DType type : {kBf16, kE5m2}) {
      check(rank, context, {pattern, 64, 64, 128, type, layout});
    }
  }
}

TEST(CommGemm, EveryPatternLayoutAndType) {
  on_own_backends(over_nccl(4, {{kConnections, "1"}}), [](Rank &rank, const Context &context) {
    for (const Pattern it : kEveryPattern) check_layouts_and_types(rank, context, it, false);
  });
}

TEST(CommGemm, BiasAccumulateAndGeluApplyOnceToTheWholeProduct) {
  for (const int ranks : {1, 3}) {
    on_own_backends(over_nccl(ranks), [](Rank &rank, const Context &context) {
      for (const Pattern it : kEveryPattern) {
        check(rank, context, {.pattern = it, .m = 48, .n = 48, .bias = true, .accumulate = true});
        check(rank, context, {.pattern = it, .m = 48, .n = 48, .bias = true, .gelu = true});
        check(rank, context, {.pattern = it, .m = 48, .n = 48, .gelu = true, .grad = true});
      }
    });
  }
}

// Of 5, four ranks get 2, 2, 1 and 0.
TEST(CommGemm, SizesThatTheRanksDoNotDivide) {
  on_own_backends(over_nccl(4), [](Rank &rank, const Context &context) {
    const auto share = [&](int64_t size) { return nvte_comm_gemm_numroc(context.get(), size); };
    EXPECT_EQ(share(5), (std::array{2, 2, 1, 0}.at(rank.id())));
    EXPECT_EQ(share(127), rank.id() < 3 ? 32 : 31);
    EXPECT_EQ(share(1), rank.id() == 0 ? 1 : 0);
    EXPECT_EQ(share(0), 0);
    for (const Pattern pattern : kEveryPattern) {
      for (const Layout layout : {Layout::kTN, Layout::kNT}) {
        for (const auto [m, n, k] :
             {std::array<size_t, 3>{30, 127, 61}, {24, 64, 31}, {8, 64, 5}, {5, 5, 5}}) {
          check(rank, context, {pattern, m, n, k, kBf16, layout, true}, 2);
        }
      }
      check(rank, context, {.pattern = pattern, .m = 1, .n = 1, .k = 1, .accumulate = true}, 2);
    }
  });
}

TEST(CommGemm, AnFp8AllGatherInWhichSomeRanksHaveNoRows) {
  on_own_backends(over_nccl(4), [](Rank &rank, const Context &context) {
    for (const size_t n : {1, 5}) check(rank, context, {Pattern::kAllGather, 64, n, 32, kE4m3}, 2);
    // cuBLAS has no FP8 kernel for parts so narrow.
    if (on_gpu()) return;
    SpreadGemm gemm(rank, {Pattern::kAllGather, 5, 5, 32, kE4m3}, 1);
    // With neither rows nor columns it needs no scale.
    if (rank.id() == 3) gemm.arguments().b = TensorWrapper(nullptr, Shape{0, 32}, kE4m3);
    gemm.step([&] { gemm.invoke(context.get()); });
    gemm.expect_exact();
  });
}

// The buffers start at 1 MiB.
TEST(CommGemm, GrowsOnDemandAndKeepsWhatGraphsUse) {
  on_own_backends(over_nccl(2), [](Rank &rank, const Context &context) {
    for (const Spread &large : {Spread{Pattern::kAllGather, 8, 9000, 64, kFp32},
                                Spread{Pattern::kReduceScatter, 64, 9000, 8, kFp32}}) {
      SpreadGemm small(rank, {.pattern = large.pattern, .m = 16, .n = 16}, 3);
      const auto invoke = [&] { small.invoke(context.get()); };
      small.step(invoke);
      std::optional<Graph> graph;
      if (has_graphs()) {
        graph.emplace(invoke);
        SpreadGemm early(rank, large, 1);
        EXPECT_TRUE(refused([&] { Graph([&] { early.invoke(context.get()); }); },
                            {"being captured", "once before"}));
      }
      check(rank, context, large, 2);
      small.step([&] { graph ? graph->replay() : invoke(); });
      small.step(invoke);
      small.expect_exact();
    }
  });
}

TEST(CommGemm, BadCallsAreRefusedAndLeaveTheContextUsable) {
  on_own_backends(over_nccl(2), [](Rank &rank, const Context &context) {
    const auto expect_refusal = [&](const Spread &spec, const Words &words,
                                    const std::function<void(Arguments &)> &spoil) {
      SpreadGemm gemm(rank, spec, 1);
      spoil(gemm.arguments());
      EXPECT_TRUE(refused([&] { gemm.invoke(context.get()); }, words)) << spec.describe();
      EXPECT_TRUE(gemm.outputs_untouched());
    };
    const auto as = [](const TensorWrapper &tensor, const Shape &shape, DType type) {
      return TensorWrapper(tensor.dptr(), shape, type);
    };
    const Spread sum{.pattern = Pattern::kReduceScatter, .m = 32, .bias = true};
    expect_refusal(sum, {"D is [192, 32]", "must be [96, 32]"}, [&](Arguments &it) {
      it.d = as(it.d, {192, 32}, kBf16);
    });
    check(rank, context, sum, 1);

    expect_refusal({}, {"B is [192, 192]", "must be [96, 192]"}, [&](Arguments &it) {
      it.b = as(it.b, {192, 192}, kBf16);
    });
    expect_refusal({}, {"A is bf16 and B is fp16"}, [&](Arguments &it) {
      it.b = as(it.b, {96, 192}, kFp16);
    });
    expect_refusal({.type = kE4m3}, {"B is FP8", "scale_inv"}, [&](Arguments &it) {
      it.b = as(it.b, {96, 192}, kE4m3);
    });
    expect_refusal({.type = kE4m3}, {"B is FP8", "scale_inv"}, [&](Arguments &it) {
      TensorWrapper blocks(NVTE_MXFP8_1D_SCALING);
      it.b = std::move(blocks.set_rowwise_data(it.b.dptr(), kE4m3, Shape{96, 192}));
    });
    expect_refusal({.n = 1, .type = kE4m3, .layout = Layout::kNT}, {"needs a part on each"},
                   [](Arguments &) {});
    expect_refusal({.k = 0}, {"k=0", "rows to gather are empty"}, [](Arguments &) {});
    expect_refusal(sum, {"bias is", "32 elements"},
                   [&](Arguments &it) { it.bias = as(it.bias, {16}, kBf16); });
    expect_refusal(sum, {"bias gradient"}, [](Arguments &it) { it.grad = true; });
    expect_refusal(sum, {"in FP8"}, [&](Arguments &it) { it.d = as(it.d, {96, 32}, kE4m3); });
    EXPECT_TRUE(refused([&] { nvte_comm_gemm_numroc(context.get(), -1); }, {"global_size is -1"}));
    EXPECT_TRUE(refused([] { nvte_comm_gemm_numroc(nullptr, 1); }, {"ctx is null"}));
    check(rank, context, {.m = 16}, 1);
    check(rank, context, sum, 1);
  });
}

TEST(CommGemm, ABatchOfNoRowsDoesNothing) {
  on_own_backends(over_nccl(2), [](Rank &rank, const Context &context) {
    for (const Pattern pattern : kEveryPattern) {
      const uint64_t calls = nvte_overlap_calls();
      SpreadGemm(rank, {.pattern = pattern, .n = 0}, 1).invoke(context.get());
      EXPECT_EQ(nvte_overlap_calls(), calls);
      check(rank, context, {.pattern = pattern, .m = 16, .n = 16, .k = 16}, 1);
    }
  });
}

TEST(CommGemm, TeIsToldThatThereIsNoCublasMpWorkspaceToRead) {
  const auto find = [](const char *name) {
    return reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, name));
  };
  EXPECT_EQ(find("nvte_cublasmp_version")(), 0);
  EXPECT_TRUE(refused(find("nvte_comm_gemm_workspace"), {"keeps no gathered rows"}));
}

TEST(CommGemm, TheEnvironmentChoosesTheBackEndAndSetUpFailsOnAllRanks) {
  const auto endings = launch(over_nccl(2), [](Rank &rank) {
    const NcclGroup nccl({rank});
    const auto create = [&] {
      return make_context(rank, nccl, kNVTEOverlapBackendFromEnvironment);
    };
    const auto chosen = [&] { return nvte_overlap_comm_gemm_backend(create().get()); };
    EXPECT_EQ(chosen(), kNVTEOverlapBackendUserbuffers);
    setenv("TE_OVERLAP_BACKEND", "nccl", 1);
    EXPECT_EQ(chosen(), kNVTEOverlapBackendNccl);
    setenv("TE_OVERLAP_BACKEND", rank.id() == 0 ? "nccl" : "userbuffers", 1);
    EXPECT_TRUE(refused(create, {"differ in the back end", "nccl", "userbuffers"}));
    setenv("TE_OVERLAP_BACKEND", rank.id() == 0 ? "auto" : "pigeons", 1);
    EXPECT_TRUE(refused(create, {"rank 1", "TE_OVERLAP_BACKEND", "pigeons"}));

    unsetenv("TE_OVERLAP_BACKEND");
    auto *comm = static_cast<ncclComm_t>(nccl.get());
    EXPECT_TRUE(refused([&] { nvte_comm_gemm_ctx_create(comm, 2, 0); }, {"not rank 0 of 2"}));
    EXPECT_TRUE(refused([] { nvte_comm_gemm_ctx_create(nullptr, 2, 0); }, {"is null"}));

    setenv("TE_OVERLAP_SHARING", "off", 1);
    EXPECT_TRUE(refused([&] { make_context(rank, nccl, kNVTEOverlapBackendUserbuffers); },
                        {"sharing is switched off"}));
    const Context context = create();
    EXPECT_EQ(nvte_overlap_comm_gemm_backend(context.get()), kNVTEOverlapBackendNccl);
    check(rank, context, {.pattern = Pattern::kAllReduce, .m = 16}, 1);
  });
  if (is_rank_program()) return;
  EXPECT_EQ(occurrences(endings.front().log, "using NCCL"), 1U);
}

// Why the ranks did nothing, if so.
std::string reason_to_skip(const std::vector<Ending> &endings) {
  const std::vector<std::string> notes = endings.front().notes();
  return notes.empty() ? "" : notes.front();
}

TEST(CommGemm, AnAbsentCublasMpIsNamedWithItsPackage) {
  const std::string reason = reason_to_skip(launch(over_nccl(2), [](Rank &rank) {
    const NcclGroup nccl({rank});
    const auto error = error_of([&] { make_context(rank, nccl, kNVTEOverlapBackendCublasMp); });
    if (error.empty() || mentions(error, {"needs a GPU"})) return Rank::note("it is installed");
    EXPECT_TRUE(mentions(error, {"cuBLASMp", "install nvidia-cublasmp-cu13"}));
  }));
  if (!reason.empty()) GTEST_SKIP() << reason;
}

void check_cublasmp(int ranks) {
  if (!on_gpu()) GTEST_SKIP() << "cuBLASMp needs a GPU";
  const std::string reason = reason_to_skip(launch(over_nccl(ranks), [](Rank &rank) {
    const NcclGroup nccl({rank});
    Context context(nullptr, nullptr);
    const auto error =
        error_of([&] { context = make_context(rank, nccl, kNVTEOverlapBackendCublasMp); });
    if (mentions(error, {"install nvidia-cublasmp"})) return Rank::note(error);
    ASSERT_EQ(error, "");
    EXPECT_EQ(nvte_overlap_comm_gemm_backend(context.get()), kNVTEOverlapBackendCublasMp);
    for (const Pattern it : kEveryPattern) {
      check_layouts_and_types(rank, context, it, it == Pattern::kAllReduce);
      check(rank, context, {.pattern = it, .m = 64, .n = 64, .bias = true, .gelu = true});
      check(rank, context, {.pattern = it, .m = 64, .algorithm = kNVTECommGemmAlgoSplitMulticast});
    }
    if (rank.size() == 1) return;
    SpreadGemm uneven(rank, {.n = 191}, 1);
    EXPECT_TRUE(refused([&] { uneven.invoke(context.get()); }, {"equal parts"}));
  }));
  if (!reason.empty()) GTEST_SKIP() << reason;
}

TEST(CublasMp, OneRank) { check_cublasmp(1); }
TEST(CublasMp, TwoRanks) { check_cublasmp(2); }
TEST(CublasMp, FourRanks) { check_cublasmp(4); }

#ifdef TE_OVERLAP_LAYOUT_B
TEST(CommGemm, ObjectsOnACommunicatorTakeALocalBAndWriteD) {
  launch(over_nccl(2), [](Rank &rank) {
    const NcclGroup nccl({rank});
    auto *comm = static_cast<ncclComm_t>(nccl.get());
    transformer_engine::CommOverlapP2PBase ring(comm, rank.id(), rank.size());
    transformer_engine::CommOverlapBase pipeline(comm, rank.id(), rank.size());
    EXPECT_TRUE(ring.with_cublasmp() && ring.is_p2p_overlap() && !pipeline.is_p2p_overlap());
    EXPECT_EQ(pipeline.get_tp_size(), 2);

    const auto check_method = [&](CommOverlapCore &object, auto method, Pattern pattern) {
      for (const Layout layout : {Layout::kTN, Layout::kNT}) {
        SpreadGemm gemm(rank,
                        {.pattern = pattern, .m = 32, .n = 48, .layout = layout, .bias = true}, 1);
        Arguments &it = gemm.arguments();
        gemm.step([&] {
          ring.copy_into_buffer(main_stream(), it.b, true);
          (object.*method)(it.a, it.transa, it.b, it.transb, it.d, it.bias, it.pre_gelu_out,
                           it.workspace, false, false, false, it.extra, main_stream());
        });
        gemm.expect_exact();
      }
    };
    check_method(ring, &CommOverlapCore::split_overlap_ag, Pattern::kAllGather);
    check_method(ring, &CommOverlapCore::atomic_gemm_overlap_ag, Pattern::kAllGather);
    for (CommOverlapCore *object : std::array<CommOverlapCore *, 2>{&ring, &pipeline}) {
      check_method(*object, &CommOverlapCore::split_overlap_rs, Pattern::kReduceScatter);
      check_method(*object, &CommOverlapCore::atomic_gemm_overlap_rs, Pattern::kReduceScatter);
    }
    EXPECT_TRUE(refused([&] { pipeline.bulk_overlap_external_ag(nullptr, nullptr, main_stream()); },
                        {"with_cublasmp", "no bulk"}));
  });
}

// The PyPI build of TE's PyTorch extension cannot make a communicator for such objects. Any small
// library under the extension's name stands in for it.
TEST(CommGemm, BuiltWithCublasMpIsFalseBesideAPyTorchExtensionWithoutIt) {
  launch({.ranks = 1}, [](Rank &) {
    EXPECT_TRUE(nvte_built_with_cublasmp());
    link_map *small = nullptr;
    ASSERT_EQ(dlinfo(dlopen("libutil.so.1", RTLD_LAZY), RTLD_DI_LINKMAP, &small), 0);
    const auto extension = std::filesystem::temp_directory_path() /
                           ("transformer_engine_torch." + std::to_string(getpid()) + ".so");
    std::filesystem::copy_file(small->l_name, extension);
    EXPECT_NE(dlopen(extension.c_str(), RTLD_LAZY), nullptr);
    std::filesystem::remove(extension);
    EXPECT_FALSE(nvte_built_with_cublasmp());
  });
}
#endif

}  // namespace
}  // namespace te_overlap::test
