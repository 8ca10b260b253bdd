// The GEMMs of one call, through TE's nvte_cublas_gemm.
#ifndef TE_OVERLAP_SHIM_GEMM_H_
#define TE_OVERLAP_SHIM_GEMM_H_

#include "range.h"
#include "tensors.h"

namespace te_overlap {

// The arguments that all of TE's overlapped GEMMs take, in their order.
struct GemmCall {
  NVTETensor a;
  bool transa;
  NVTETensor b;
  bool transb;
  NVTETensor d;
  NVTETensor bias;
  NVTETensor gelu;
  NVTETensor workspace;
  bool grad;
  bool accumulate;
  bool split_accumulator;
};

class TeGemm final : public GemmCallback {
 public:
  explicit TeGemm(const GemmCall &call) : call_(call) {}

  [[nodiscard]] rust::String multiply(const GemmArguments &gemm, size_t sms,
                                      size_t stream) const override;

  // Runs `work(*this, arguments)`, a call into `half`, as the operation `name`.
  template <typename Half, typename Work>
  void run(const Half &half, const char *name, Work &&work) const {
    const Range range(name);
    const auto call = [&] { work(*this, arguments()); };
    call_together(half, name, call, caught());
  }

 private:
  [[nodiscard]] GemmArguments arguments() const;

  GemmCall call_;
};

}  // namespace te_overlap

#endif  // TE_OVERLAP_SHIM_GEMM_H_
