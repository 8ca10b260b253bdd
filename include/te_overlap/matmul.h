// Matrix products that overlap with a collective, for programs that have no Transformer Engine.
//
// This is plain C, and needs no other header of te-overlap's, TE's or CUDA's. No function throws.
// docs/api.md has an example.
#ifndef TE_OVERLAP_MATMUL_H_
#define TE_OVERLAP_MATMUL_H_

#include <stddef.h>  // NOLINT(modernize-deprecated-headers): this is a C header
#include <stdint.h>  // NOLINT(modernize-deprecated-headers): this is a C header

#ifdef __cplusplus
extern "C" {
#endif

// Later releases may add values. All but the first are failures.
typedef enum NVTEOverlapStatus {
  kNVTEOverlapSuccess = 0,
  kNVTEOverlapInvalid = 1,      // A bad argument. Nothing was queued.
  kNVTEOverlapUnavailable = 2,  // The machine lacks something.
  kNVTEOverlapOutOfMemory = 3,
  kNVTEOverlapSystemError = 4,  // The driver, a library, the OS or the callback failed.
  kNVTEOverlapSetUpFailed = 5,  // Some rank could not set up. All ranks get this, with one text.
  kNVTEOverlapGroupFailed = 6   // A peer is dead, late or in another call. Destroy the group.
} NVTEOverlapStatus;

// Why the thread's latest failed call failed. The text lasts until its next failure.
const char *nvte_overlap_last_error(void);

// Where a group's matrices are.
typedef enum NVTEOverlapDevice {
  kNVTEOverlapCuda = 0,  // On the GPU of the thread's current CUDA context.
  kNVTEOverlapHost = 1   // In host memory. It is for tests: calls are slow, and block.
} NVTEOverlapDevice;

// Gathers `bytes` at `mine` from each rank into `all`, in rank order, and returns 0 if that worked.
// Both are in host memory. It is MPI_Allgather on bytes. It must not throw, or call anything on
// the group but nvte_overlap_group_check.
typedef int (*NVTEOverlapAllGather)(void *user, const void *mine, void *all, size_t bytes);

// One rank's part in a group. All ranks must make the same calls on it, in the same order. What
// travels must have one shape and type: all ranks' `a` in an all-gather, and the product in a sum.
typedef struct NVTEOverlapGroup NVTEOverlapGroup;

// All ranks call this together. `*group` is null after a failure.
//
// `all_gather` gets `user`, and both must last as long as the group. It is called here, and in any
// call that needs more memory than those before it. Such a call waits for all ranks, and cannot be
// captured in a CUDA graph.
NVTEOverlapStatus nvte_overlap_group_create(NVTEOverlapGroup **group, int rank, int ranks,
                                            NVTEOverlapDevice device,
                                            NVTEOverlapAllGather all_gather, void *user);

// kNVTEOverlapGroupFailed once a peer has failed. It waits for nothing, so any thread may call it
// during another call, and so may `all_gather`.
NVTEOverlapStatus nvte_overlap_group_check(const NVTEOverlapGroup *group);

// Waits for the device, and involves no other rank. `group` may be null.
void nvte_overlap_group_destroy(NVTEOverlapGroup *group);

// 0 is no type, so that a field which was left out is refused.
typedef enum NVTEOverlapType {
  kNVTEOverlapFloat32 = 1,
  kNVTEOverlapFloat16 = 2,
  kNVTEOverlapBFloat16 = 3,
  kNVTEOverlapFloat8E4M3 = 4,
  kNVTEOverlapFloat8E5M2 = 5
} NVTEOverlapType;

typedef enum NVTEOverlapLayout {
  kNVTEOverlapRowMajor = 0,
  kNVTEOverlapColumnMajor = 1  // For `b` alone. A linear layer's [out, in] weight is such a `b`.
} NVTEOverlapLayout;

// A dense matrix. Its memory must last until the call's work has run.
typedef struct NVTEOverlapMatrix {
  void *data;
  int64_t rows;
  int64_t cols;
  NVTEOverlapType type;
  NVTEOverlapLayout layout;
  // For an FP8 `a` or `b`, the number by which its elements are multiplied, in the same kind of
  // memory as `data`. Otherwise null. See kNVTEOverlapRowScales for more than one.
  const float *scale;
} NVTEOverlapMatrix;

// The three operations are queued on `stream`, which is a cudaStream_t, and null on the host.
//
// `b` is [k, m], and each rank has its own. Of n rows, the ranks take ceil(n / ranks) each in
// order, so the last may get fewer or none. n' stands for this rank's. If n is 0, nothing
// happens.
//
// `a` and `b` have one type, which `d` has too unless it is fp32. Or both are FP8, and `d` is not.
// FP8 needs a column-major `b`, at most one E5M2, k and m that are multiples of 16, and addresses
// that are too.

// d [n, m] = (all ranks' a [n', k]) x b. Unless it is null, `gathered` [n, k] gets all ranks' `a`.
// An FP8 `a` must have the same scale on all ranks, also on those with no rows.
NVTEOverlapStatus nvte_overlap_all_gather_matmul(NVTEOverlapGroup *group,
                                                 const NVTEOverlapMatrix *a,
                                                 const NVTEOverlapMatrix *b,
                                                 const NVTEOverlapMatrix *d,
                                                 const NVTEOverlapMatrix *gathered, void *stream);

// d [n', m] = this rank's rows of the sum over ranks of a [n, k] x b.
NVTEOverlapStatus nvte_overlap_matmul_reduce_scatter(NVTEOverlapGroup *group,
                                                     const NVTEOverlapMatrix *a,
                                                     const NVTEOverlapMatrix *b,
                                                     const NVTEOverlapMatrix *d, void *stream);

// d [n, m] = the sum over ranks of a [n, k] x b. All ranks get the same bits.
NVTEOverlapStatus nvte_overlap_matmul_all_reduce(NVTEOverlapGroup *group,
                                                 const NVTEOverlapMatrix *a,
                                                 const NVTEOverlapMatrix *b,
                                                 const NVTEOverlapMatrix *d, void *stream);

typedef enum NVTEOverlapCollective {
  kNVTEOverlapAllGather = 1,
  kNVTEOverlapReduceScatter = 2,
  kNVTEOverlapAllReduce = 3
} NVTEOverlapCollective;

// Both need FP8 inputs.
typedef enum NVTEOverlapFlags {
  // `a` has a scale for each of its rows, and `b` for each of its columns, at addresses that are
  // multiples of 16. It needs Hopper and cuBLAS 12.9 or later.
  //
  // In an all-gather the scales travel with the rows, of which all ranks must have equally many.
  // If `gathered` has a `scale`, all n of them are written there.
  kNVTEOverlapRowScales = 1,
  // Products are added up in the tensor cores alone, which is faster and less exact.
  kNVTEOverlapFastAccumulation = 2
} NVTEOverlapFlags;

// Any of the three, with any NVTEOverlapFlags or-ed together. Only an all-gather may have
// `gathered`.
//
// Unless it is null, `bias` [1, m] is added once to each row of `d`: a sum takes rank 0's. It has
// the type of `d`, which must have 16 bits if the inputs are FP8.
NVTEOverlapStatus nvte_overlap_matmul(NVTEOverlapGroup *group, NVTEOverlapCollective collective,
                                      const NVTEOverlapMatrix *a, const NVTEOverlapMatrix *b,
                                      const NVTEOverlapMatrix *d, const NVTEOverlapMatrix *gathered,
                                      const NVTEOverlapMatrix *bias, unsigned flags, void *stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TE_OVERLAP_MATMUL_H_
