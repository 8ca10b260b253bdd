// Objects that are constructed on an NCCL communicator, which TE has from 2.17 on. They have no
// Rust half, and pass their calls to the functions of comm_gemm.h.
#ifndef TE_OVERLAP_SHIM_NCCL_OBJECTS_H_
#define TE_OVERLAP_SHIM_NCCL_OBJECTS_H_

#include "objects.h"

namespace te_overlap {

#ifdef TE_OVERLAP_LAYOUT_B
bool is_on_communicator(const CommOverlapCore *self);
// B is this rank's part, and the result goes to D.
void call_comm_gemm(const CommOverlapCore *self, Operation operation, const GemmCall &call,
                    cudaStream_t stream);
void destroy_context(const CommOverlapCore *self) noexcept;
#else
inline bool is_on_communicator(const CommOverlapCore * /*self*/) { return false; }
inline void call_comm_gemm(const CommOverlapCore * /*self*/, Operation /*operation*/,
                           const GemmCall & /*call*/, cudaStream_t /*stream*/) {}
inline void destroy_context(const CommOverlapCore * /*self*/) noexcept {}
#endif

}  // namespace te_overlap

#endif  // TE_OVERLAP_SHIM_NCCL_OBJECTS_H_
