// Objects that are constructed on an NCCL communicator, which TE has from 2.17 on.
#include "objects.h"

#ifdef TE_OVERLAP_LAYOUT_B

#ifdef TE_OVERLAP_INSIDE_TE
bool nvte_built_with_cublasmp() { return false; }
#endif

transformer_engine::CommOverlapCore::CommOverlapCore(ncclComm_t /*nccl_comm_ptr*/, int /*tp_rank*/,
                                                     int /*tp_size*/, int /*num_comm_sm*/,
                                                     bool /*is_p2p*/, bool /*atomic_gemm*/) {
  throw std::runtime_error("te-overlap: objects on an NCCL communicator are not supported");
}

#endif
