#include "harness/te_gemm.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "harness/block_scales.h"
#include "harness/device.h"
#include "harness/numbers.h"
#include "harness/object.h"

namespace te_overlap::test {
namespace {

std::function<void(const TeGemmCall &)> &observer() {
  static std::function<void(const TeGemmCall &)> observe;
  return observe;
}

// Not a runtime_error, which tests take for one of te-overlap's refusals.
void require(bool condition, const std::string &what) {
  if (!condition) throw std::logic_error("nvte_cublas_gemm needs " + what);
}

size_t count_of(const Shape &shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<>());
}

// One of a tensor's arrays, such as its row-wise data or its scale.
struct Array {
  char *data;
  DType type;
  Shape shape;

  static Array of(NVTETensor tensor, NVTETensorParam which) {
    const NVTEBasicTensor array = nvte_get_tensor_param(tensor, which);
    return {static_cast<char *>(array.data_ptr), static_cast<DType>(array.dtype),
            shape_of(array.shape)};
  }

  [[nodiscard]] bool present() const { return data != nullptr; }

  [[nodiscard]] Values read(size_t count) const {
    require_size(count);
    return decode(type, data, count);
  }

  void write(const Values &values) const {
    require_size(values.size());
    std::ranges::copy(encode(type, values), data);
  }

  void require_size(size_t count) const {
    require(present() && count_of(shape) == count, "an array of " + std::to_string(count));
  }
};

// A or B with its scales applied, and with k as its last dimension.
struct Factor {
  Values values;
  size_t rows;
  size_t k;
};

void apply_block_scales(Factor &factor, const Array &scales, NVTEScalingMode mode,
                        bool columnwise) {
  const BlockScales layout = {mode, factor.rows, factor.k};
  require(scales.type == layout.type() && scales.shape == layout.shape(columnwise),
          "a scale for each block");
  require(mode != NVTE_BLOCK_SCALING_1D || factor.rows % 8 == 0, "a multiple of 8 rows");
  Values order(factor.rows * layout.blocks());
  std::iota(order.begin(), order.end(), 0);
  order = layout.stored(order);
  const Values stored = scales.read(order.size());
  for (size_t place = 0; place < order.size(); ++place) {
    if (order[place] < 0) continue;
    const size_t first = static_cast<size_t>(order[place]) * layout.block_width();
    const size_t height = std::min(layout.block_height(), factor.rows - first / factor.k);
    for (size_t i = 0; i < height * layout.block_width(); ++i) {
      const size_t row = i / layout.block_width();
      factor.values[first + row * factor.k + i % layout.block_width()] *= stored[place];
    }
  }
}

// Before TE had the flag, scales were always swizzled.
bool has_swizzled_scales([[maybe_unused]] NVTETensor tensor) {
  uint8_t flag = 1;
#ifdef TE_OVERLAP_LAYOUT_B
  nvte_get_tensor_param_v2(tensor, kNVTEWithGEMMSwizzledScales, &flag, sizeof(flag), nullptr);
#endif
  return flag != 0;
}

// As on Hopper, FP8 is read column-wise unless k is the tensor's last dimension.
Factor read_factor(NVTETensor tensor, bool k_is_last) {
  const NVTEScalingMode scaling = nvte_tensor_scaling_mode(tensor);
  const bool mxfp8 = scaling == NVTE_MXFP8_1D_SCALING;
  const bool fp8 = is_fp8(static_cast<DType>(nvte_tensor_type(tensor)));
  const bool columnwise = fp8 && !k_is_last;
  const size_t rows = rows_of(tensor);
  const size_t columns = shape_of(nvte_tensor_shape(tensor)).back();

  const Array data = Array::of(tensor, columnwise ? kNVTEColumnwiseData : kNVTERowwiseData);
  Factor factor = {data.read(rows * columns), rows, columns};
  if (!k_is_last) {
    std::swap(factor.rows, factor.k);
    // Other column-wise data is stored as the transpose already.
    if (!fp8 || mxfp8) factor.values = transposed(factor.values, columns);
  }
  if (!fp8) return factor;

  const Array scales =
      Array::of(tensor, columnwise ? kNVTEColumnwiseScaleInv : kNVTERowwiseScaleInv);
  if (scaling != NVTE_DELAYED_TENSOR_SCALING) {
    require(!mxfp8 || has_swizzled_scales(tensor), "swizzled scales");
    apply_block_scales(factor, scales, scaling, columnwise);
  } else {
    const double scale = scales.read(1).front();
    for (double &value : factor.values) value *= scale;
  }
  return factor;
}

// The standard normal distribution function. GELU(x) is x times it.
double normal_cdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }

double normal_density(double x) { return std::exp(-x * x / 2) / std::sqrt(2 * M_PI); }

void apply_forward_epilogue(const TeGemmCall &call, Values &d, size_t m) {
  if (const Array bias = Array::of(call.bias, kNVTERowwiseData); bias.present()) {
    const Values addends = bias.read(m);
    for (size_t i = 0; i < d.size(); ++i) d[i] += addends[i % m];
  }
  if (const Array saved = Array::of(call.pre_gelu_out, kNVTERowwiseData); saved.present()) {
    saved.write(d);
    for (double &x : d) x *= normal_cdf(x);
  }
}

void apply_backward_epilogue(const TeGemmCall &call, Values &d, const Factor &b) {
  const Array saved = Array::of(call.pre_gelu_out, kNVTERowwiseData);
  if (saved.present()) {
    const Values x = saved.read(d.size());
    for (size_t i = 0; i < d.size(); ++i) d[i] *= normal_cdf(x[i]) + x[i] * normal_density(x[i]);
  }
  if (const Array bias = Array::of(call.bias, kNVTERowwiseData); bias.present()) {
    require(!saved.present(), "a GPU for the gradients of GELU and the bias together");
    Values sums(b.rows);
    for (size_t i = 0; i < b.values.size(); ++i) sums[i / b.k] += b.values[i];
    bias.write(sums);
  }
}

void scale_for_fp8(NVTETensor tensor, Values &d) {
  if (const Array amax = Array::of(tensor, kNVTEAmax); amax.present()) {
    const auto [least, most] = std::ranges::minmax(d);
    amax.write({std::max(-least, most)});
  }
  if (const Array scale = Array::of(tensor, kNVTEScale); scale.present()) {
    const double factor = scale.read(1).front();
    for (double &value : d) value *= factor;
  }
}

// Writes both ends, as a GEMM may.
void use_workspace(NVTETensor tensor) {
  const Array workspace = Array::of(tensor, kNVTERowwiseData);
  // TE takes the first dimension for the size.
  require(workspace.present() && workspace.shape.size() == 1, "a workspace of one dimension");
  workspace.data[0] = workspace.data[workspace.shape.front() - 1] = kUnwritten;
}

void multiply_on_the_cpu(const TeGemmCall &call) {
  use_workspace(call.workspace);
  const Factor a = read_factor(call.a, call.transa);
  const Factor b = read_factor(call.b, !call.transb);
  require(a.k == b.k && rows_of(call.d) == b.rows, "A, B and D to agree in their shapes");
  const Array output = Array::of(call.d, kNVTERowwiseData);
  const size_t m = a.rows;
  Values d = call.accumulate ? output.read(b.rows * m) : Values(b.rows * m);
  for (size_t i = 0; i < d.size(); ++i) {
    const double *row = &b.values[i / m * b.k];
    d[i] = std::inner_product(row, row + b.k, &a.values[i % m * a.k], d[i]);
  }
  if (call.grad) {
    apply_backward_epilogue(call, d, b);
  } else {
    apply_forward_epilogue(call, d, m);
  }
  if (is_fp8(output.type)) scale_for_fp8(call.d, d);
  output.write(d);
}

}  // namespace

TeGemmObserver::TeGemmObserver(std::function<void(const TeGemmCall &)> observe) {
  observer() = std::move(observe);
}

TeGemmObserver::~TeGemmObserver() { observer() = nullptr; }

decltype(&nvte_cublas_gemm) real_te_gemm() {
  static void *const next = dlsym(RTLD_NEXT, "nvte_cublas_gemm");
  require(next != nullptr, "TE's library behind the test program");
  return reinterpret_cast<decltype(&nvte_cublas_gemm)>(next);
}

size_t rows_of(NVTETensor tensor) {
  Shape shape = shape_of(nvte_tensor_shape(tensor));
  require(!shape.empty(), "a tensor with a shape");
  shape.pop_back();
  return count_of(shape);
}

}  // namespace te_overlap::test

void nvte_cublas_gemm(NVTETensor A, NVTETensor B, NVTETensor D, NVTETensor bias,
                      NVTETensor pre_gelu_out, bool transa, bool transb, bool grad,
                      NVTETensor workspace, bool accumulate, bool use_split_accumulator,
                      int math_sm_count, cudaStream_t stream) {
  namespace test = te_overlap::test;
  const test::TeGemmCall call = {
      A,      B,    D,         bias,       pre_gelu_out,          transa,
      transb, grad, workspace, accumulate, use_split_accumulator, math_sm_count,
      stream};
  if (test::observer()) test::observer()(call);
  if (test::on_gpu()) {
    return test::real_te_gemm()(A, B, D, bias, pre_gelu_out, transa, transb, grad, workspace,
                                accumulate, use_split_accumulator, math_sm_count, stream);
  }
  test::multiply_on_the_cpu(call);
}
