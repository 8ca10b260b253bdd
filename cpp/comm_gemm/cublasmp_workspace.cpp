// From 2.22 on, TE reads the gathered rows from cuBLASMp's workspace if that library is new enough.
// A context of ours has no such workspace, and TE's own function must not be handed it.
//
// They are weak, and take no part of TE's header, as only their names are known from its Python.
#include <cstdint>
#include <stdexcept>

// TE then gathers the rows again, as it does up to 2.21.
extern "C" __attribute__((weak)) int64_t nvte_cublasmp_version() { return 0; }

extern "C" __attribute__((weak)) void nvte_comm_gemm_workspace() {
  throw std::runtime_error(
      "te-overlap: nvte_comm_gemm_workspace: the context keeps no gathered rows. Gather them "
      "again");
}
