// The test program's own nvte_cublas_gemm, which te-overlap finds ahead of TE's.
//
// On a GPU it passes every call on to TE's. On the host device it multiplies on the CPU, knowing
// only what TE would: the tensor handles. te-overlap calls it there only under `kHostAsGpu`.
#ifndef TE_OVERLAP_TESTS_HARNESS_TE_GEMM_H_
#define TE_OVERLAP_TESTS_HARNESS_TE_GEMM_H_

#include <transformer_engine/gemm.h>

#include <functional>

namespace te_overlap::test {

// The function's arguments. The handles may last only as long as the call.
struct TeGemmCall {
  NVTETensor a;
  NVTETensor b;
  NVTETensor d;
  NVTETensor bias;
  NVTETensor pre_gelu_out;
  bool transa;
  bool transb;
  bool grad;
  NVTETensor workspace;
  bool accumulate;
  bool use_split_accumulator;
  int math_sm_count;
  cudaStream_t stream;
};

// While it lives, `observe` sees each call before it is computed, and may throw.
class TeGemmObserver {
 public:
  explicit TeGemmObserver(std::function<void(const TeGemmCall &)> observe);
  TeGemmObserver(const TeGemmObserver &) = delete;
  TeGemmObserver &operator=(const TeGemmObserver &) = delete;
  ~TeGemmObserver();
};

// The function to which calls on a GPU go.
decltype(&nvte_cublas_gemm) real_te_gemm();

// The product of a tensor's dimensions but the last.
size_t rows_of(NVTETensor tensor);

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_TE_GEMM_H_
