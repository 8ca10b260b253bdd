// The Python layer's entries to rust/linear, and the way back to TE's kernels.
#include <transformer_engine/cast.h>
#include <transformer_engine/normalization.h>

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "objects.h"

namespace te_overlap {
namespace {

// They are looked up, because the library also loads into processes that have no TE.
template <typename Function>
Function *function_in_te(rust::Str name) {
  thread_local std::map<std::string, void *> known;
  auto [entry, is_new] = known.try_emplace(std::string(name));
  if (is_new) entry->second = symbol_in_te(entry->first.c_str());
  if (entry->second == nullptr) throw std::runtime_error("TE has no " + entry->first);
  return reinterpret_cast<Function *>(entry->second);
}

// Given an empty workspace, such a function only says there which it needs.
template <typename Call>
void with_workspace(const KernelArguments &kernel, Call &&call) {
  TensorWrapper needed;
  call(needed.data());
  const NVTEShape shape = needed.shape();
  const auto [rows, cols] = flatten(&shape.data[0], shape.ndim);
  const bool has_bytes = needed.dtype() == transformer_engine::DType::kByte;
  if (rows * cols * (has_bytes ? 1 : sizeof(float)) > kernel.workspace_bytes) {
    throw std::runtime_error(std::string(kernel.function) + " needs a larger workspace");
  }
  call(TensorWrapper(to_pointer(kernel.workspace), shape, needed.dtype()).data());
}

void launch_in_te(const KernelArguments &kernel, cudaStream_t stream) {
  std::vector<TensorWrapper> views;
  std::vector<NVTETensor> t;
  for (const Matrix &tensor : kernel.tensors) {
    const bool is_vector = (kernel.vectors >> t.size() & 1U) != 0;
    t.push_back(views.emplace_back(is_vector ? view(tensor, {tensor.cols}) : view(tensor)).data());
  }
  const rust::Str name = kernel.function;
  const float epsilon = kernel.epsilon;
  const int sms = static_cast<int>(kernel.sms);
  const bool centred = kernel.zero_centered_gamma;
  if (kernel.signature == Signature::Plain) {
    using Binary = void(NVTETensor, NVTETensor, NVTETensor, cudaStream_t);
    if (t.size() == 2) return function_in_te<decltype(nvte_quantize)>(name)(t[0], t[1], stream);
    return function_in_te<Binary>(name)(t[0], t[1], t[2], stream);
  }
  with_workspace(kernel, [&](NVTETensor workspace) {
    switch (kernel.signature) {
      case Signature::RmsNorm:
        return function_in_te<decltype(nvte_rmsnorm_fwd)>(name)(t[0], t[1], epsilon, t[2], t[3],
                                                                workspace, sms, centred, stream);
      case Signature::LayerNorm:
        return function_in_te<decltype(nvte_layernorm_fwd)>(name)(
            t[0], t[1], t[2], epsilon, t[3], t[4], t[5], workspace, sms, centred, stream);
      case Signature::RmsNormBackward:
        return function_in_te<decltype(nvte_rmsnorm_bwd)>(name)(t[0], t[1], t[2], t[3], t[4], t[5],
                                                                workspace, sms, centred, stream);
      case Signature::LayerNormBackward:
        return function_in_te<decltype(nvte_layernorm_bwd)>(name)(
            t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], workspace, sms, centred, stream);
      default:
        return function_in_te<decltype(nvte_quantize_dbias)>(name)(t[0], t[1], t[2], workspace,
                                                                   stream);
    }
  });
}

class TeKernels final : public KernelCallback {
 public:
  [[nodiscard]] rust::String launch(const KernelArguments &kernel, size_t stream) const override {
    return catching([&] { launch_in_te(kernel, to_pointer<cudaStream_t>(stream)); });
  }
};

}  // namespace
}  // namespace te_overlap

extern "C" const char *nvte_overlap_private_linear_fields() {
  static const std::string fields(te_overlap::linear_fields());
  return fields.c_str();
}

// The Rust half of the object that has this buffer, for as long as the object lives.
extern "C" const void *nvte_overlap_private_object(const void *buffer) {
  return te_overlap::owner_of(buffer).rust;
}

extern "C" const char *nvte_overlap_private_describe_linear(const char *json, void *to,
                                                            size_t room) {
  return te_overlap::reason_for_failure("a linear layer", [&] {
    te_overlap::describe_linear(te_overlap::bytes_of(json), te_overlap::to_integer(to), room);
  });
}

extern "C" const char *nvte_overlap_private_run_linear(void *pass) {
  return te_overlap::reason_for_failure("a linear layer", [&] {
    te_overlap::run_linear(te_overlap::to_integer(pass), te_overlap::TeKernels());
  });
}
