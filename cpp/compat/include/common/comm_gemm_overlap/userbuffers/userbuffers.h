// Stands in for the private header that TE's comm_gemm_overlap.h includes and TE's wheels lack.
// It has only the names which that header needs. Inside a TE source tree, TE's own is used.
#ifndef TE_OVERLAP_COMPAT_USERBUFFERS_H_
#define TE_OVERLAP_COMPAT_USERBUFFERS_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <sstream>
#include <stdexcept>

// These types are part of the constructors' mangled names.
#ifdef NVTE_UB_WITH_MPI
#include <mpi.h>
using ExtComm = MPI_Comm;
#else
using ExtComm = const char *;
#endif
using ExtAllgatherOp = std::function<void(void *, size_t, void *, size_t, ExtComm)>;
using ExtBarrierOp = std::function<void(ExtComm)>;

struct communicator;

namespace te_overlap::compat {

template <typename... Parts>
[[noreturn]] void fail(const char *function, const Parts &...parts) {
  std::ostringstream text;
  text << function << ": ";
  (text << ... << parts);
  throw std::runtime_error(text.str());
}

}  // namespace te_overlap::compat

#define NVTE_ERROR(...) ::te_overlap::compat::fail(__func__, __VA_ARGS__)
#define NVTE_CHECK(condition, ...) ((condition) ? void() : NVTE_ERROR(__VA_ARGS__))

#endif  // TE_OVERLAP_COMPAT_USERBUFFERS_H_
