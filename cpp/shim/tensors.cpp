#include "tensors.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>

namespace te_overlap {
namespace {

using transformer_engine::DType;

static_assert(kNVTEByte == 0 && kNVTEFloat32 == 4 && kNVTEFloat16 == 5 && kNVTEBFloat16 == 6 &&
                  kNVTEFloat8E4M3 == 7 && kNVTEFloat8E5M2 == 8 &&
                  NVTE_DELAYED_TENSOR_SCALING == 0 && NVTE_MXFP8_1D_SCALING == 1 &&
                  NVTE_BLOCK_SCALING_1D == 2 && NVTE_BLOCK_SCALING_2D == 3,
              "rust/bridge/src/matrix.rs has these numbers");

// From 2.12 on a tensor says whether its MXFP8 scales are swizzled, and before that they always
// are. One build serves releases on both sides of that change, so it asks at run time.
constexpr int kSwizzledScales = 7;

template <typename Function>
Function *find(const char *name) {
  return reinterpret_cast<Function *>(dlsym(RTLD_DEFAULT, name));
}

bool is_swizzled(NVTETensor tensor) {
  static auto *const get =
      find<void(NVTETensor, int, void *, size_t, size_t *)>("nvte_get_tensor_param_v2");
  uint8_t swizzled = 1;
  if (get != nullptr) get(tensor, kSwizzledScales, &swizzled, sizeof(swizzled), nullptr);
  return swizzled != 0;
}

void mark_swizzled(NVTETensor tensor) {
  static auto *const set =
      find<void(NVTETensor, int, const void *, size_t)>("nvte_set_tensor_param_v2");
  const uint8_t swizzled = 1;
  if (set != nullptr) set(tensor, kSwizzledScales, &swizzled, sizeof(swizzled));
}

size_t address_of(NVTETensor tensor, NVTETensorParam parameter) {
  return to_integer(nvte_get_tensor_param(tensor, parameter).data_ptr);
}

Usage usage_of(NVTETensor tensor, NVTETensorParam data, NVTETensorParam scale_inv) {
  const NVTEBasicTensor scales = nvte_get_tensor_param(tensor, scale_inv);
  const auto [rows, cols] = flatten(&scales.shape.data[0], scales.shape.ndim);
  return {address_of(tensor, data), to_integer(scales.data_ptr), rows, cols};
}

}  // namespace

std::array<size_t, 2> flatten(const size_t *shape, size_t dimensions) {
  if (dimensions == 0) return {1, 1};
  const size_t *last = shape + dimensions - 1;
  return {std::accumulate(shape, last, size_t{1}, std::multiplies<>()), *last};
}

Matrix describe(NVTETensor tensor) {
  Matrix matrix{};
  matrix.is_callers = true;
  if (tensor == nullptr) return matrix;
  const NVTEShape shape = nvte_tensor_shape(tensor);
  const auto [rows, cols] = flatten(&shape.data[0], shape.ndim);
  matrix.rows = rows;
  matrix.cols = cols;
  matrix.dtype = nvte_tensor_type(tensor);
  matrix.scaling = nvte_tensor_scaling_mode(tensor);
  matrix.swizzled = matrix.scaling == NVTE_MXFP8_1D_SCALING && is_swizzled(tensor);
  matrix.rowwise = usage_of(tensor, kNVTERowwiseData, kNVTERowwiseScaleInv);
  matrix.columnwise = usage_of(tensor, kNVTEColumnwiseData, kNVTEColumnwiseScaleInv);
  matrix.scale = address_of(tensor, kNVTEScale);
  matrix.amax = address_of(tensor, kNVTEAmax);
  return matrix;
}

TensorWrapper view(const Matrix &matrix, const std::vector<size_t> &shape) {
  const bool mxfp8 = matrix.scaling == NVTE_MXFP8_1D_SCALING;
  const bool per_tensor = matrix.scaling == NVTE_DELAYED_TENSOR_SCALING;
  TensorWrapper tensor(static_cast<NVTEScalingMode>(matrix.scaling));
  const auto set = [&](NVTETensorParam parameter, size_t address, DType dtype,
                       const std::vector<size_t> &dimensions) {
    if (address != 0) tensor.set_parameter(parameter, to_pointer(address), dtype, dimensions);
  };
  const auto set_scales = [&](NVTETensorParam parameter, const Usage &usage) {
    if (usage.scale_inv == 0) return;
    if (per_tensor) return set(parameter, usage.scale_inv, DType::kFloat32, {1});
    set(parameter, usage.scale_inv, mxfp8 ? DType::kFloat8E8M0 : DType::kFloat32,
        {usage.scale_rows, usage.scale_cols});
  };

  const auto dtype = static_cast<DType>(matrix.dtype);
  set(kNVTERowwiseData, matrix.rowwise.data, dtype, shape);
  if (matrix.columnwise.data != 0) {
    // Except in MXFP8, column-wise data is the transpose, with the last dimension first.
    std::vector<size_t> stored = shape;
    if (!mxfp8 && !stored.empty()) std::rotate(stored.begin(), stored.end() - 1, stored.end());
    set(kNVTEColumnwiseData, matrix.columnwise.data, dtype, stored);
  }
  set_scales(kNVTERowwiseScaleInv, matrix.rowwise);
  set_scales(kNVTEColumnwiseScaleInv, matrix.columnwise);
  if (matrix.scale != 0) set(kNVTEScale, matrix.scale, DType::kFloat32, {1});
  if (matrix.amax != 0) set(kNVTEAmax, matrix.amax, DType::kFloat32, {1});
  if (matrix.swizzled) mark_swizzled(tensor.data());
  return tensor;
}

}  // namespace te_overlap
