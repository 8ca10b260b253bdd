// CommOverlapP2PBase: a GEMM behind an all-gather or ahead of a reduce-scatter.
#include "nccl_objects.h"
#include "objects.h"

namespace transformer_engine {

using te_overlap::call_rust;
using te_overlap::describe;
using te_overlap::Operation;
using te_overlap::rust_half;
using te_overlap::to_integer;
using te_overlap::to_pointer;

// NOLINTBEGIN(performance-unnecessary-value-param): TE's signature
CommOverlapP2PBase::CommOverlapP2PBase(const std::vector<size_t> &buffer_shape, DType buffer_dtype,
                                       int myrank, int numranks, int mylocal, int numlocal,
                                       int mynode, int numnodes, int tp_size,
                                       ExtAllgatherOp allgather_handle, ExtBarrierOp barrier_handle,
                                       CommOverlapType comm_type, int num_max_streams,
                                       int comm_cga_size, int gemm_priority, int comm_priority,
                                       int num_comm_sm, bool set_sm_margin, bool use_ce,
                                       bool atomic_gemm, bool aggregate)
    : CommOverlapCore(myrank, numranks, mylocal, numlocal, mynode, numnodes, tp_size,
                      allgather_handle, barrier_handle, tp_size, num_max_streams, comm_cga_size,
                      gemm_priority, comm_priority, num_comm_sm, set_sm_margin, use_ce,
                      atomic_gemm),
      _is_reduce_scatter(comm_type == CommOverlapType::RS),
      _aggregate(aggregate),
      _num_ubuf_chunks(tp_size),
      _stop_send(nullptr),
      _stop_recv(nullptr) {
  // NOLINTEND(performance-unnecessary-value-param)
  using te_overlap::Class;
  const auto kind = _is_reduce_scatter ? Class::RingReduceScatter : Class::RingAllGather;
  const auto dtype = static_cast<int>(buffer_dtype);
  const int num_splits = 1;
  te_overlap::Construction arguments{
      kind,          dtype,         myrank,      numranks,        mylocal,
      numlocal,      tp_size,       num_splits,  num_max_streams, comm_cga_size,
      gemm_priority, comm_priority, num_comm_sm, atomic_gemm,     aggregate};
  const auto members = te_overlap::attach(this, arguments, buffer_shape, allgather_handle);
  _is_p2p = true;
  _rank = arguments.myrank;
  _self_chunk_id = _tp_id = _rank % tp_size;
  _rank_round_tp = _rank - _tp_id;
  _next_rank = _rank_round_tp + (_tp_id + 1) % tp_size;
  _prev_rank = _rank_round_tp + (_tp_id + tp_size - 1) % tp_size;
  _math_sms = static_cast<int>(members.gemm_sms);
  _stream_send = {to_pointer<cudaStream_t>(members.copy_stream)};
  _stream_recv = to_pointer<cudaStream_t>(members.signal_stream);
  _ubufs.resize(static_cast<size_t>(tp_size));
  te_overlap::show_shape({this, &rust_half(this)});
}

CommOverlapP2PBase::~CommOverlapP2PBase() {
  for (TensorWrapper &slot : _ubufs) te_overlap::abandon_if_exiting(slot);
}

void CommOverlapP2PBase::copy_into_buffer(cudaStream_t stream, const TensorWrapper &source,
                                          bool local_chunk, bool rowwise) {
  // Such an object takes its part of B from the call.
  if (te_overlap::is_on_communicator(this)) return;
  const auto &half = rust_half(this);
  te_overlap::call_together(half, "copy_into_buffer", [&] {
    half.copy_in(describe(source), local_chunk, rowwise, to_integer(stream));
  });
  te_overlap::show_shape({this, &half});
}

TensorWrapper CommOverlapP2PBase::get_buffer_chunk_by_id(const TensorWrapper &source,
                                                         size_t buffer_id) {
  const auto cut = [&] { return rust_half(this).slot_chunk(describe(source), buffer_id); };
  return te_overlap::view(call_rust("get_buffer_chunk_by_id", cut));
}

void CommOverlapP2PBase::split_overlap_ag(const TensorWrapper &A, bool transa,
                                          const TensorWrapper &B, bool transb, TensorWrapper &D,
                                          TensorWrapper &bias, TensorWrapper &pre_gelu_out,
                                          TensorWrapper &workspace, bool grad, bool accumulate,
                                          bool use_split_accumulator, TensorWrapper &B_copy,
                                          cudaStream_t stream_main) {
  te_overlap::overlap(
      this, Operation::GatherGemm,
      {A.data(), transa, B.data(), transb, D.data(), bias.data(), pre_gelu_out.data(),
       workspace.data(), grad, accumulate, use_split_accumulator},
      B_copy.data(), stream_main);
}

void CommOverlapP2PBase::split_overlap_rs(const TensorWrapper &A, bool transa,
                                          const TensorWrapper &B, bool transb, TensorWrapper &D,
                                          TensorWrapper &bias, TensorWrapper &pre_gelu_out,
                                          TensorWrapper &workspace, bool grad, bool accumulate,
                                          bool use_split_accumulator, TensorWrapper &rs_output,
                                          cudaStream_t stream_main) {
  te_overlap::overlap(
      this, Operation::GemmScatter,
      {A.data(), transa, B.data(), transb, D.data(), bias.data(), pre_gelu_out.data(),
       workspace.data(), grad, accumulate, use_split_accumulator},
      rs_output.data(), stream_main);
}

// The atomic methods keep the rows in natural order, and take the local shard from the rank's slot.
void CommOverlapP2PBase::atomic_gemm_overlap_ag(
    const TensorWrapper &A, bool transa, const TensorWrapper &B, bool transb, TensorWrapper &D,
    TensorWrapper &bias, TensorWrapper &pre_gelu_out, TensorWrapper &workspace, bool grad,
    bool accumulate, bool use_split_accumulator, TensorWrapper &B_copy, cudaStream_t stream_main) {
  CommOverlapP2PBase::split_overlap_ag(A, transa, B, transb, D, bias, pre_gelu_out, workspace, grad,
                                       accumulate, use_split_accumulator, B_copy, stream_main);
}

void CommOverlapP2PBase::atomic_gemm_overlap_rs(
    const TensorWrapper &A, bool transa, const TensorWrapper &B, bool transb, TensorWrapper &D,
    TensorWrapper &bias, TensorWrapper &pre_gelu_out, TensorWrapper &workspace, bool grad,
    bool accumulate, bool use_split_accumulator, TensorWrapper &rs_output,
    cudaStream_t stream_main) {
  CommOverlapP2PBase::split_overlap_rs(A, transa, B, transb, D, bias, pre_gelu_out, workspace, grad,
                                       accumulate, use_split_accumulator, rs_output, stream_main);
}

}  // namespace transformer_engine
