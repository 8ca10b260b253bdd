// CommOverlapBase: pipelined reduce-scatter, and collectives beside an unrelated GEMM.
#include "objects.h"

namespace transformer_engine {

using te_overlap::Operation;
using te_overlap::to_integer;
using te_overlap::to_pointer;

// NOLINTBEGIN(performance-unnecessary-value-param): TE's signature
CommOverlapBase::CommOverlapBase(const std::vector<size_t> &buffer_shape, DType buffer_dtype,
                                 int myrank, int numranks, int mylocal, int numlocal, int mynode,
                                 int numnodes, int tp_size, ExtAllgatherOp allgather_handle,
                                 ExtBarrierOp barrier_handle, int num_splits, int num_max_streams,
                                 int comm_cga_size, int gemm_priority, int comm_priority,
                                 int num_comm_sm, bool set_sm_margin, bool atomic_gemm,
                                 bool rs_overlap_first_gemm)
    : CommOverlapCore(myrank, numranks, mylocal, numlocal, mynode, numnodes, tp_size,
                      allgather_handle, barrier_handle, num_splits, num_max_streams, comm_cga_size,
                      gemm_priority, comm_priority, num_comm_sm, set_sm_margin, false, atomic_gemm),
      _rs_kernel_type(0),
      _rs_overlap_first_gemm(rs_overlap_first_gemm) {
  // NOLINTEND(performance-unnecessary-value-param)
  const auto kind = te_overlap::Class::Collective;
  const auto dtype = static_cast<int>(buffer_dtype);
  const bool aggregate = false;
  te_overlap::Construction arguments{
      kind,          dtype,         myrank,      numranks,        mylocal,
      numlocal,      tp_size,       num_splits,  num_max_streams, comm_cga_size,
      gemm_priority, comm_priority, num_comm_sm, atomic_gemm,     aggregate};
  const auto members = te_overlap::attach(this, arguments, buffer_shape, allgather_handle);
  _rank = arguments.myrank;
  _tp_id = _rank % tp_size;
  _math_sms = static_cast<int>(members.gemm_sms);
  _ubuf = te_overlap::view(members.buffer);
  // PyTorch fills the buffer on this stream, so it must be the one that opens the buffer to peers.
  _stream_comm = to_pointer<cudaStream_t>(members.signal_stream);
  _start_d2dcopy = to_pointer<cudaEvent_t>(members.spare_event);
}

CommOverlapBase::~CommOverlapBase() = default;

void CommOverlapBase::bulk_overlap(const TensorWrapper &A, bool transa, const TensorWrapper &B,
                                   bool transb, TensorWrapper &D, TensorWrapper &bias,
                                   TensorWrapper &pre_gelu_out, TensorWrapper &workspace, bool grad,
                                   bool accumulate, bool use_split_accumulator,
                                   CommOverlapType comm_type, TensorWrapper &rs_output,
                                   cudaStream_t stream_main) {
  const bool sums = comm_type != CommOverlapType::AG;
  const float *scale_inv = nullptr;
  if (sums) scale_inv = _ubuf_scale_inv_initialized ? _ubuf_scale_inv : _ubuf.scale_inv();
  te_overlap::overlap(
      this, sums ? Operation::BulkScatter : Operation::BulkGather,
      {A.data(), transa, B.data(), transb, D.data(), bias.data(), pre_gelu_out.data(),
       workspace.data(), grad, accumulate, use_split_accumulator},
      sums ? rs_output.data() : nullptr, stream_main, scale_inv);
}

void CommOverlapBase::split_overlap_rs(const TensorWrapper &A, bool transa, const TensorWrapper &B,
                                       bool transb, TensorWrapper &D, TensorWrapper &bias,
                                       TensorWrapper &pre_gelu_out, TensorWrapper &workspace,
                                       bool grad, bool accumulate, bool use_split_accumulator,
                                       TensorWrapper &rs_output, cudaStream_t stream_main) {
  te_overlap::overlap(
      this, Operation::GemmScatter,
      {A.data(), transa, B.data(), transb, D.data(), bias.data(), pre_gelu_out.data(),
       workspace.data(), grad, accumulate, use_split_accumulator},
      rs_output.data(), stream_main);
}

void CommOverlapBase::atomic_gemm_overlap_rs(const TensorWrapper &A, bool transa,
                                             const TensorWrapper &B, bool transb, TensorWrapper &D,
                                             TensorWrapper &bias, TensorWrapper &pre_gelu_out,
                                             TensorWrapper &workspace, bool grad, bool accumulate,
                                             bool use_split_accumulator, TensorWrapper &rs_output,
                                             cudaStream_t stream_main) {
  CommOverlapBase::split_overlap_rs(A, transa, B, transb, D, bias, pre_gelu_out, workspace, grad,
                                    accumulate, use_split_accumulator, rs_output, stream_main);
}

void CommOverlapBase::bulk_overlap_external_ag(cudaStream_t send_stream, cudaStream_t recv_stream,
                                               cudaStream_t stream_main) {
  const te_overlap::Range range("bulk_overlap_external_ag");
  te_overlap::call_rust("bulk_overlap_external_ag", [&] {
    te_overlap::rust_half(this).external_gather(to_integer(send_stream), to_integer(recv_stream),
                                                to_integer(stream_main));
  });
}

}  // namespace transformer_engine
