// What te-overlap adds to Transformer Engine's interface.
//
// The names start with nvte_ because TE's version script exports nothing else when te-overlap is
// linked into TE's own library. Look them up with dlsym to learn whether te-overlap is loaded.
#ifndef TE_OVERLAP_TE_OVERLAP_H_
#define TE_OVERLAP_TE_OVERLAP_H_

#include <stdint.h>  // NOLINT(modernize-deprecated-headers): this is a C header

#ifdef __cplusplus
extern "C" {
#endif

// te-overlap's version, such as "0.1.0".
const char *nvte_overlap_version(void);

// Null if this library fits the TE in the process. Otherwise the reason and the remedy, which every
// constructor then throws.
const char *nvte_overlap_mismatch(void);

// How many overlapped operations te-overlap has queued in this process.
uint64_t nvte_overlap_calls(void);

// What moves the data of a context of comm_gemm.h.
enum NVTEOverlapBackend {
  kNVTEOverlapBackendFromEnvironment = 0,  // As TE_OVERLAP_BACKEND says.
  kNVTEOverlapBackendAuto = 1,             // Userbuffers where it can work, and otherwise NCCL.
  kNVTEOverlapBackendUserbuffers = 2,
  kNVTEOverlapBackendNccl = 3,
  kNVTEOverlapBackendCublasMp = 4
};

struct ncclComm;
struct NVTECommGemmCtx;

// These two are absent where te-overlap is built into TE without the comm_gemm module. Like TE's
// own functions, they throw std::runtime_error.

// nvte_comm_gemm_ctx_create with a choice of back end, which must be the same on all ranks.
struct NVTECommGemmCtx *nvte_overlap_comm_gemm_ctx_create(struct ncclComm *comm, int nranks,
                                                          int rank,
                                                          enum NVTEOverlapBackend backend);

// The back end that the context uses: one of the last three.
enum NVTEOverlapBackend nvte_overlap_comm_gemm_backend(const struct NVTECommGemmCtx *ctx);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TE_OVERLAP_TE_OVERLAP_H_
