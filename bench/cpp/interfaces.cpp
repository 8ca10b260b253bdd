#include "interfaces.h"

#include <te_overlap/matmul.h>
#include <transformer_engine/comm_gemm.h>
#include <transformer_engine/comm_gemm_overlap.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "nccl_stand_in.h"
#include "symbol.h"

// A function of the preloaded te-overlap. The worker is not linked against that.
#define OURS(function) find<decltype(function)>(RTLD_DEFAULT, #function)

namespace bench {
namespace {

using transformer_engine::CommOverlapBase;
using transformer_engine::CommOverlapCore;
using transformer_engine::CommOverlapP2PBase;
using transformer_engine::CommOverlapType;

// Reads a protected member, as TE's PyTorch subclasses do.
struct Subclass : CommOverlapCore {
  static const TensorWrapper &buffer(const CommOverlapCore &core) { return core.*&Subclass::_ubuf; }
};

NVTEOverlapMatrix matrix_of(const TensorWrapper &tensor) {
  NVTEOverlapType type = kNVTEOverlapFloat8E4M3;
  if (tensor.dtype() == DType::kBFloat16) type = kNVTEOverlapBFloat16;
  if (tensor.dtype() == DType::kFloat16) type = kNVTEOverlapFloat16;
  const auto size = [&](size_t axis) { return static_cast<int64_t>(tensor.size(axis)); };
  return {tensor.dptr(), size(0), size(1), type, kNVTEOverlapRowMajor, tensor.scale_inv()};
}

void check_c(NVTEOverlapStatus status) {
  if (status != kNVTEOverlapSuccess) throw std::runtime_error(OURS(nvte_overlap_last_error)());
}

}  // namespace

Overlap open_class(Operands &it, int rank, const Options &options, Channel &channel) {
  const ExtAllgatherOp allgather = [&channel](void *all, size_t all_bytes, void *mine, size_t bytes,
                                              ExtComm /*group*/) {
    channel.allgather(all, all_bytes, mine, bytes);
  };
  const ExtBarrierOp barrier = [&channel](ExtComm /*group*/) { channel.barrier(); };
  const Shape &shape = it.shape;
  const std::vector<size_t> dims{shape.tokens, shape.buffer_width()};
  const DType type = element_bytes(shape.moved()) == 1 ? DType::kByte : shape.moved();
  const int ranks = static_cast<int>(shape.ranks);
  const CommOverlapType collective = shape.gathers() ? CommOverlapType::AG : CommOverlapType::RS;

  std::shared_ptr<CommOverlapCore> object;
  if (options.method == Suite::kRing) {
    object = std::make_shared<CommOverlapP2PBase>(
        dims, type, rank, ranks, rank, ranks, /*mynode=*/0, /*numnodes=*/1, ranks, allgather,
        barrier, collective, kStreams, options.cga_size, /*gemm_priority=*/0, /*comm_priority=*/0,
        options.num_sm, options.set_sm_margin, /*use_ce=*/true, /*atomic_gemm=*/false,
        options.aggregate);
  } else {
    object = std::make_shared<CommOverlapBase>(
        dims, type, rank, ranks, rank, ranks, /*mynode=*/0, /*numnodes=*/1, ranks, allgather,
        barrier, options.num_splits, kStreams, options.cga_size, /*gemm_priority=*/0,
        /*comm_priority=*/0, options.num_sm, options.set_sm_margin);
  }
  const Work call = [&it, object, collective](cudaStream_t stream) {
    if (it.shape.suite == Suite::kBulk) {
      object->bulk_overlap(it.a, it.transa, it.b, it.transb, it.d, it.none, it.none, it.workspace,
                           it.grad, false, it.split_accumulator, collective, it.none, stream);
    } else if (it.shape.gathers()) {
      object->split_overlap_ag(it.a, it.transa, it.b, it.transb, it.d, it.none, it.none,
                               it.workspace, it.grad, false, it.split_accumulator, it.none, stream);
    } else {
      object->split_overlap_rs(it.a, it.transa, it.b, it.transb, it.d, it.none, it.none,
                               it.workspace, it.grad, false, it.split_accumulator, it.scattered,
                               stream);
    }
  };
  return {call, &Subclass::buffer(*object)};
}

Overlap open_comm_gemm(Operands &it, int rank) {
  const Shape &shape = it.shape;
  const int ranks = static_cast<int>(shape.ranks);
  const std::shared_ptr<NVTECommGemmCtx> context(
      OURS(nvte_comm_gemm_ctx_create)(static_cast<ncclComm_t>(made_up_communicator(rank, ranks)),
                                      ranks, rank),
      OURS(nvte_comm_gemm_ctx_destroy));
  auto *function = OURS(nvte_all_gather_gemm);
  if (shape.op == Op::kScatter) function = OURS(nvte_gemm_reduce_scatter);
  if (shape.op == Op::kReduce) function = OURS(nvte_gemm_all_reduce);
  // Its sizes are those of the whole product.
  const auto m = static_cast<int64_t>(shape.m) * (shape.gathers() ? ranks : 1);
  const auto k = static_cast<int64_t>(shape.k) * (shape.gathers() ? 1 : ranks);
  NVTETensor b = (shape.gathers() ? it.own_b : it.b).data();
  NVTETensor d = (shape.op == Op::kScatter ? it.scattered : it.d).data();
  return {[=, &it](cudaStream_t stream) {
    function(context.get(), m, static_cast<int64_t>(it.shape.tokens), k, it.a.data(), b, d,
             it.none.data(), it.none.data(), it.transa, it.transb, it.grad, /*accumulate=*/false,
             /*comm_sm_count=*/0, stream, kNVTECommGemmAlgoDefault);
  }};
}

Overlap open_c(Operands &it, int rank) {
  const Shape &shape = it.shape;
  // Modelled peers are set up without an all-gather.
  const NVTEOverlapAllGather unused = [](void *, const void *, void *, size_t) { return 1; };
  NVTEOverlapGroup *created = nullptr;
  check_c(OURS(nvte_overlap_group_create)(&created, rank, static_cast<int>(shape.ranks),
                                          kNVTEOverlapCuda, unused, nullptr));
  const std::shared_ptr<NVTEOverlapGroup> group(created, OURS(nvte_overlap_group_destroy));

  // Its `a` is TE's B, and its `b` is TE's A.
  const NVTEOverlapMatrix a = matrix_of(shape.gathers() ? it.own_b : it.b);
  const NVTEOverlapMatrix d = matrix_of(shape.op == Op::kScatter ? it.scattered : it.d);
  NVTEOverlapMatrix b = matrix_of(it.a);
  if (it.transa) {
    std::swap(b.rows, b.cols);
    b.layout = kNVTEOverlapColumnMajor;
  }
  if (shape.gathers()) {
    return {[=, gather = OURS(nvte_overlap_all_gather_matmul)](cudaStream_t stream) {
      check_c(gather(group.get(), &a, &b, &d, /*gathered=*/nullptr, stream));
    }};
  }
  auto *sum = shape.op == Op::kScatter ? OURS(nvte_overlap_matmul_reduce_scatter)
                                       : OURS(nvte_overlap_matmul_all_reduce);
  return {[=](cudaStream_t stream) { check_c(sum(group.get(), &a, &b, &d, stream)); }};
}

}  // namespace bench
