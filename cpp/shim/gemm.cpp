#include "gemm.h"

#include <transformer_engine/gemm.h>

#include <array>
#include <optional>
#include <utility>

namespace te_overlap {

GemmArguments TeGemm::arguments() const {
  return {describe(call_.a),    describe(call_.b),      describe(call_.d),
          describe(call_.bias), describe(call_.gelu),   describe(call_.workspace),
          call_.transa,         call_.transb,           call_.grad,
          call_.accumulate,     call_.split_accumulator};
}

// A call's GEMMs run one after another, so each may have the whole workspace.
rust::String TeGemm::multiply(const GemmArguments &gemm, size_t sms, size_t stream) const {
  return catching([&] {
    // For each operand TE gets the caller's own tensor, or a view that lives in `views`.
    std::array<std::optional<TensorWrapper>, 6> views;
    size_t used = 0;
    const auto handle = [&](const Matrix &matrix, NVTETensor callers, bool is_vector = false) {
      if (matrix.is_callers) return callers;
      TensorWrapper made = is_vector ? view(matrix, {matrix.rows * matrix.cols}) : view(matrix);
      return views[used++].emplace(std::move(made)).data();
    };
    nvte_cublas_gemm(handle(gemm.a, call_.a), handle(gemm.b, call_.b), handle(gemm.d, call_.d),
                     handle(gemm.bias, call_.bias, /*is_vector=*/true),
                     handle(gemm.gelu, call_.gelu), gemm.transa, gemm.transb, gemm.grad,
                     handle(gemm.workspace, call_.workspace, /*is_vector=*/true), gemm.accumulate,
                     gemm.split_accumulator, static_cast<int>(sms),
                     to_pointer<cudaStream_t>(stream));
  });
}

}  // namespace te_overlap
