// A caller of TE's classes: one all-gather+GEMM by one rank on the host device. It succeeds only if
// the product is right and te-overlap made it.
#include <te_overlap/te_overlap.h>
#include <transformer_engine/comm_gemm_overlap.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace te = transformer_engine;

namespace {

using Matrix = std::array<float, 4>;

Matrix multiply(Matrix weight, Matrix input) {
  const std::vector<size_t> shape{2, 2};
  const auto gather = [](void *all, size_t, void *mine, size_t bytes, ExtComm) {
    std::memmove(all, mine, bytes);
  };
  // On the heap, where AddressSanitizer sees a constructor of the other layout write past the end.
  const auto overlap = std::make_unique<te::CommOverlapP2PBase>(
      shape, te::DType::kFloat32, 0, 1, 0, 1, 0, 1, 1, gather, [](ExtComm) {},
      te::CommOverlapType::AG);

  Matrix output{};
  alignas(256) std::array<char, 4096> scratch{};
  const te::TensorWrapper a(weight.data(), shape, te::DType::kFloat32);
  const te::TensorWrapper b(input.data(), shape, te::DType::kFloat32);
  te::TensorWrapper d(output.data(), shape, te::DType::kFloat32);
  te::TensorWrapper workspace(scratch.data(), std::vector{scratch.size()}, te::DType::kByte);
  te::TensorWrapper none(nullptr, std::vector<size_t>{0}, te::DType::kByte);
  overlap->copy_into_buffer(nullptr, b, true);
  overlap->split_overlap_ag(a, true, b, false, d, none, none, workspace, false, false, false, none,
                            nullptr);
  return output;
}

}  // namespace

int main() {
  if (const char *reason = nvte_overlap_mismatch()) std::printf("mismatch: %s\n", reason);
  try {
    const bool right = multiply({1, 2, 3, 4}, {5, 6, 7, 8}) == Matrix{17, 39, 23, 53};
    const bool ours = nvte_overlap_calls() > 0;
    std::printf("%s product from %s\n", right ? "right" : "wrong", ours ? "te-overlap" : "TE");
    return right && ours ? 0 : 1;
  } catch (const std::runtime_error &error) {
    std::printf("thrown: %s\n", error.what());
    return 2;
  }
}
