#include "nccl_objects.h"

#ifdef TE_OVERLAP_LAYOUT_B

#include <link.h>

#include <cstdio>
#include <string_view>

namespace te_overlap {
namespace {

// Names the protected members.
struct Protected : CommOverlapCore {
  static constexpr auto kOnCommunicator = &Protected::_with_cublasmp;
  static constexpr auto kContext = &Protected::_cublasmp_ctx;
  static constexpr auto kAlgorithm = &Protected::_algo_type;
  static constexpr auto kRanks = &Protected::_tp_size;
  static constexpr auto kCommSms = &Protected::_num_comm_sm;
};

bool te_has_cublasmp() {
#if !defined(TE_OVERLAP_INSIDE_TE)
  auto *own_answer = reinterpret_cast<bool (*)()>(symbol_in_te("_Z24nvte_built_with_cublasmpv"));
  return own_answer != nullptr && own_answer();
#elif defined(NVTE_WITH_CUBLASMP)
  return true;
#else
  return false;
#endif
}

[[maybe_unused]] bool pytorch_extension_is_loaded() {
  const auto is_it = [](dl_phdr_info *library, size_t /*size*/, void * /*unused*/) {
    const std::string_view path = library->dlpi_name;
    const std::string_view file = path.substr(path.rfind('/') + 1);
    return static_cast<int>(file.rfind("transformer_engine_torch", 0) == 0);
  };
  return dl_iterate_phdr(is_it, nullptr) != 0;
}

}  // namespace

bool is_on_communicator(const CommOverlapCore *self) { return self->*Protected::kOnCommunicator; }

void call_comm_gemm(const CommOverlapCore *self, Operation operation, const GemmCall &call,
                    cudaStream_t stream) {
  const Matrix a = describe(call.a);
  const Matrix b = describe(call.b);
  const auto m = static_cast<int64_t>(call.transa ? a.rows : a.cols);
  const auto k = static_cast<int64_t>(call.transa ? a.cols : a.rows);
  const auto n = static_cast<int64_t>(call.transb ? b.cols : b.rows);
  const int64_t ranks = self->*Protected::kRanks;
  // Called by name: taking a function's address would bind it when the library is loaded.
  const auto with = [&](const auto &...rest) {
    if (operation == Operation::GatherGemm) {
      nvte_all_gather_gemm(self->*Protected::kContext, m * ranks, n * ranks, k, rest...);
    } else {
      nvte_gemm_reduce_scatter(self->*Protected::kContext, m, n, k * ranks, rest...);
    }
  };
  with(call.a, call.b, call.d, call.bias, call.gelu, call.transa, call.transb, call.grad,
       call.accumulate, self->*Protected::kCommSms, stream, self->*Protected::kAlgorithm);
}

void destroy_context(const CommOverlapCore *self) noexcept {
  try {
    nvte_comm_gemm_ctx_destroy(self->*Protected::kContext);
  } catch (const std::exception &error) {
    // TE's own function may throw, where that is the one in use.
    static_cast<void>(std::fputs(error.what(), stderr));
  }
}

}  // namespace te_overlap

// Callers ask this before they construct an object on a communicator. JAX's extension and C++
// programs bring their own. PyTorch's makes one only if TE was built with cuBLASMp.
bool nvte_built_with_cublasmp() {
#ifdef TE_OVERLAP_COMM_GEMM
  if (!te_overlap::pytorch_extension_is_loaded()) return true;
#endif
  return te_overlap::te_has_cublasmp();
}

// The algorithm stays the default one, so cuBLASMp takes what suits the machine.
transformer_engine::CommOverlapCore::CommOverlapCore(ncclComm_t nccl_comm_ptr, int tp_rank,
                                                     int tp_size, int num_comm_sm, bool is_p2p,
                                                     bool atomic_gemm)
    : CommOverlapCore(tp_rank, tp_size, tp_rank, tp_size, /*mynode=*/0, /*numnodes=*/1, tp_size,
                      /*allgather_handle=*/{}, /*barrier_handle=*/{}, /*num_splits=*/1,
                      /*num_max_streams=*/1, /*comm_cga_size=*/1,
                      /*gemm_priority=*/0, /*comm_priority=*/0, num_comm_sm,
                      /*set_sm_margin=*/false, /*use_ce=*/false, atomic_gemm) {
  _is_p2p = is_p2p;
  _cublasmp_ctx = nvte_comm_gemm_ctx_create(nccl_comm_ptr, tp_size, tp_rank);
  _with_cublasmp = true;
  te_overlap::watch_for_exit();
}

#endif
