// The functions of TE's comm_gemm.h. Like TE's own, they throw std::runtime_error.
#include <te_overlap/te_overlap.h>
#include <transformer_engine/comm_gemm.h>

#include <stdexcept>
#include <string>

#include "shim/gemm.h"

struct NVTECommGemmCtx {
  rust::Box<te_overlap::CommGemm> half;
};

namespace te_overlap {
namespace {

static_assert(kNVTEOverlapBackendFromEnvironment == 0 && kNVTEOverlapBackendCublasMp == 4,
              "rust/bridge/src/comm_gemm.rs has these numbers");

const CommGemm &half_of(const char *function, const NVTECommGemmCtx *ctx) {
  if (ctx != nullptr) return *ctx->half;
  throw std::runtime_error(std::string("te-overlap: ") + function + ": ctx is null");
}

void run(const char *function, const NVTECommGemmCtx *ctx, const Distribution &distribution,
         const GemmCall &call, cudaStream_t stream) {
  const CommGemm &half = half_of(function, ctx);
  const auto work = [&](const auto &...gemm) {
    half.run(gemm..., distribution, to_integer(stream));
  };
  TeGemm(call).run(half, function, work);
}

}  // namespace
}  // namespace te_overlap

using te_overlap::call_rust;
using te_overlap::half_of;
using te_overlap::Pattern;

NVTECommGemmCtx *nvte_overlap_comm_gemm_ctx_create(ncclComm *comm, int nranks, int rank,
                                                   NVTEOverlapBackend backend) {
  const char *function = "nvte_comm_gemm_ctx_create";
  const te_overlap::Range range(function);
  return new NVTECommGemmCtx{call_rust(function, [&] {
    return te_overlap::create_comm_gemm(te_overlap::to_integer(comm), nranks, rank, backend);
  })};
}

NVTEOverlapBackend nvte_overlap_comm_gemm_backend(const NVTECommGemmCtx *ctx) {
  return static_cast<NVTEOverlapBackend>(half_of("nvte_overlap_comm_gemm_backend", ctx).backend());
}

NVTECommGemmCtx *nvte_comm_gemm_ctx_create(ncclComm_t comm, int nranks, int rank) {
  return nvte_overlap_comm_gemm_ctx_create(comm, nranks, rank, kNVTEOverlapBackendFromEnvironment);
}

void nvte_comm_gemm_ctx_destroy(NVTECommGemmCtx *ctx) { delete ctx; }

int64_t nvte_comm_gemm_numroc(NVTECommGemmCtx *ctx, int64_t global_size) {
  const char *function = "nvte_comm_gemm_numroc";
  return call_rust(function, [&] { return half_of(function, ctx).share(global_size); });
}

// TE gives the three operations one signature. It has no workspace, which the context owns, and no
// say in FP8's accumulation, which is the exact kind, as from cuBLASMp.
// NOLINTNEXTLINE(cppcoreguidelines-macro-usage)
#define TE_OVERLAP_DEFINE(function, pattern)                                                       \
  void function(NVTECommGemmCtx *ctx, int64_t m, int64_t n, int64_t k, NVTETensor a, NVTETensor b, \
                NVTETensor d, NVTETensor bias, NVTETensor pre_act_out, bool transa, bool transb,   \
                bool grad, bool accumulate, int comm_sm_count, cudaStream_t main_stream,           \
                NVTECommGemmAlgoType algo) {                                                       \
    te_overlap::run(#function, ctx, {pattern, m, n, k, algo, comm_sm_count},                       \
                    {a, transa, b, transb, d, bias, pre_act_out, /*workspace=*/nullptr, grad,      \
                     accumulate, /*split_accumulator=*/true},                                      \
                    main_stream);                                                                  \
  }

TE_OVERLAP_DEFINE(nvte_all_gather_gemm, Pattern::AllGather)
TE_OVERLAP_DEFINE(nvte_gemm_reduce_scatter, Pattern::ReduceScatter)
TE_OVERLAP_DEFINE(nvte_gemm_all_reduce, Pattern::AllReduce)
