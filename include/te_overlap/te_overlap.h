// What te-overlap adds to Transformer Engine's interface.
//
// The names start with nvte_ because TE's version script exports nothing else when te-overlap is
// linked into TE's own library. Look them up with dlsym to learn whether te-overlap is loaded.
#ifndef TE_OVERLAP_TE_OVERLAP_H_
#define TE_OVERLAP_TE_OVERLAP_H_

#include <stddef.h>  // NOLINT(modernize-deprecated-headers): this is a C header
#include <stdint.h>  // NOLINT(modernize-deprecated-headers): this is a C header

#ifdef __cplusplus
extern "C" {
#endif

// te-overlap's version, such as "0.2.0".
const char *nvte_overlap_version(void);

// Null if this library fits the TE in the process. Otherwise the reason and the remedy, which every
// constructor then throws.
const char *nvte_overlap_mismatch(void);

// How many overlapped operations te-overlap has queued in this process. One in a CUDA graph counts
// in each replay that has run.
uint64_t nvte_overlap_calls(void);

// The next three name an overlap object by the address of its buffer, and never throw.

// Gives the buffer another shape and type, which must fit the bytes that it was constructed with.
// `rows` is a multiple of the group's size, and the ranks' slots lie packed. `dtype` is an
// NVTEDType. If `scale_bytes` is not 0, each all-gather also gathers so many bytes from each rank
// in nvte_overlap_scales. All ranks must have set the same by their next call.
//
// It queues nothing, and work that is queued or captured keeps its shape. Returns null, or else why
// nothing has changed, in a text that lasts until the thread's next call of this function.
const char *nvte_overlap_set_shape(const void *buffer, size_t rows, size_t cols, int dtype,
                                   size_t scale_bytes);

// Device memory for the scales of a block format, with a byte for each 32 that the buffer was
// constructed with. Rank r's lie at r * scale_bytes. Null if no object has this buffer.
void *nvte_overlap_scales(const void *buffer);

// As nvte_overlap_calls, for one object. 0 if none has this buffer.
uint64_t nvte_overlap_calls_on(const void *buffer);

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
