#include "gemm.h"

#include <transformer_engine/gemm.h>

namespace te_overlap {

GemmArguments TeGemm::arguments() const {
  return {describe(call_.a),    describe(call_.b),    describe(call_.d),
          describe(call_.bias), describe(call_.gelu), call_.transa,
          call_.transb,         call_.grad,           call_.accumulate};
}

// A call's GEMMs run one after another, so each may have the whole workspace.
rust::String TeGemm::multiply(const Piece &piece) const {
  const auto run = [&](NVTETensor b, NVTETensor d, NVTETensor gelu) {
    nvte_cublas_gemm(call_.a, b, d, call_.bias, gelu, call_.transa, call_.transb, call_.grad,
                     call_.workspace, call_.accumulate, call_.split_accumulator,
                     static_cast<int>(piece.sms), to_pointer<cudaStream_t>(piece.stream));
  };
  return catching([&] {
    if (piece.unchanged) return run(call_.b, call_.d, call_.gelu);
    const TensorWrapper b = view(piece.b);
    const TensorWrapper d = view(piece.d);
    if (piece.gelu.rowwise.data == 0) return run(b.data(), d.data(), call_.gelu);
    run(b.data(), d.data(), view(piece.gelu).data());
  });
}

}  // namespace te_overlap
