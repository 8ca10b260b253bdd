// CommOverlapCore.
#include "objects.h"

namespace transformer_engine {

using te_overlap::call_rust;
using te_overlap::describe;
using te_overlap::view;

// It only fills in the members. The derived constructors, which know the buffer, check the options
// and set up, so that a bad option on one rank fails all.
//
// NOLINTBEGIN(performance-unnecessary-value-param): TE's signature
CommOverlapCore::CommOverlapCore(int myrank, int /*numranks*/, int /*mylocal*/, int /*numlocal*/,
                                 int /*mynode*/, int /*numnodes*/, int tp_size,
                                 ExtAllgatherOp /*allgather_handle*/,
                                 ExtBarrierOp /*barrier_handle*/, int num_splits,
                                 int /*num_max_streams*/, int comm_cga_size, int gemm_priority,
                                 int comm_priority, int num_comm_sm, bool /*set_sm_margin*/,
                                 bool use_ce, bool atomic_gemm)
    // NOLINTEND(performance-unnecessary-value-param)
    // Under the wrong layout no later member may be written.
    : _rank((te_overlap::require_fit(), myrank)),
      _tp_id(tp_size > 0 ? myrank % tp_size : 0),
      _tp_size(tp_size),
      _num_splits(num_splits),
      _math_sms(0),
      _num_comm_sm(num_comm_sm),
      _cga_size(comm_cga_size),
      _use_ce(static_cast<int>(use_ce)),
      _ub_reg(0),
      _gemm_priority(gemm_priority),
      _comm_priority(comm_priority),
      _atomic_gemm(atomic_gemm),
      _ubuf_scale_inv(nullptr),
      _start_compute(nullptr),
      _stop_compute(nullptr),
      _start_comm(nullptr),
      _stop_comm(nullptr),
      _comm_launch_event(nullptr) {}

CommOverlapCore::~CommOverlapCore() {
  te_overlap::detach(this);
  te_overlap::abandon_if_exiting(_ubuf);
  te_overlap::abandon_if_exiting(_counter);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): TE's signature
TensorWrapper CommOverlapCore::get_tensor_chunk(const TensorWrapper &source, size_t offset,
                                                const std::vector<size_t> &shape) {
  const auto size = te_overlap::flatten(shape.data(), shape.size());
  const auto cut = [&] { return tensor_chunk(describe(source), offset, size); };
  return view(call_rust("get_tensor_chunk", cut), shape);
}

TensorWrapper CommOverlapCore::get_buffer_chunk_like(const TensorWrapper &source, size_t offset,
                                                     const std::vector<size_t> &shape) {
  const auto size = te_overlap::flatten(shape.data(), shape.size());
  const auto &half = te_overlap::rust_half(this);
  const auto cut = [&] { return half.buffer_chunk(describe(source), offset, size); };
  return view(call_rust("get_buffer_chunk_like", cut), shape);
}

}  // namespace transformer_engine
