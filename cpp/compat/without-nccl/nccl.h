// Used only where NCCL's own header is not installed. TE's public headers need just this name.
#ifndef TE_OVERLAP_COMPAT_NCCL_H_
#define TE_OVERLAP_COMPAT_NCCL_H_

using ncclComm_t = struct ncclComm *;

#endif  // TE_OVERLAP_COMPAT_NCCL_H_
