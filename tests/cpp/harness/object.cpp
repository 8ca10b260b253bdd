#include "harness/object.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <string>

#include "harness/device.h"

namespace te_overlap::test {
namespace {

// The callbacks of one constructor call. Copies of them expire with it, as PyTorch's do.
class Callbacks : public std::enable_shared_from_this<Callbacks> {
 public:
  explicit Callbacks(const Group &group) : group_(group) {}

  ExtAllgatherOp all_gather() {
    return [weak = weak_from_this()](void *all, size_t all_bytes, void *mine, size_t bytes,
                                     ExtComm name) {
      const Group &group = enter(weak, name);
      EXPECT_EQ(all_bytes, bytes * group.size) << "JAX refuses any other size";
      expect_pinned(all);
      expect_pinned(mine);
      if (group.all_gather) {
        group.all_gather(all, mine, bytes);
      } else {
        group.rank.all_gather(group.members(), mine, bytes, all);
      }
      if (group.at_phase) group.at_phase();
    };
  }

  ExtBarrierOp barrier() {
    return [weak = weak_from_this()](ExtComm name) {
      const Group &group = enter(weak, name);
      if (group.barrier) {
        group.barrier();
      } else {
        group.rank.barrier(group.members());
      }
      if (group.at_phase) group.at_phase();
    };
  }

 private:
  static const Group &enter(const std::weak_ptr<Callbacks> &weak, [[maybe_unused]] ExtComm name) {
    const std::shared_ptr<Callbacks> self = weak.lock();
    if (!self) {
      ADD_FAILURE() << "a callback was called after the constructor that received it";
      throw std::logic_error("the callback has expired");
    }
#ifdef NVTE_UB_WITH_MPI
    ADD_FAILURE() << "an MPI build must ignore the callbacks";
#else
    EXPECT_STREQ(name, "intra") << "JAX has only the tensor-parallel communicator";
#endif
    if (self->group_.at_phase) self->group_.at_phase();
    return self->group_;
  }

  // PyTorch wraps these pointers as CPU tensors and JAX hands them to NCCL.
  static void expect_pinned(const void *pointer) {
    if (!on_gpu()) return;
    cudaPointerAttributes attributes{};
    check_cuda(cudaPointerGetAttributes(&attributes, pointer), "cudaPointerGetAttributes");
    EXPECT_EQ(attributes.type, cudaMemoryTypeHost) << "a callback's memory must be pinned";
  }

  const Group &group_;
};

}  // namespace

std::vector<int> Group::members() const {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), number() * size);
  return ranks;
}

Shape shape_of(const NVTEShape &shape) { return {shape.data, shape.data + shape.ndim}; }

Object make_object(const Group &group, Op op, const Shape &shape, DType type,
                   const Options &options) {
  setenv("TE_OVERLAP_CUTS", options.finest_cuts ? "finest" : "auto", 1);
  // A size that cannot be a group's is passed on as tp_size, with the whole job as the node.
  const bool sound = group.size > 0 && group.rank.size() % group.size == 0;
  const Group job{group.rank};
  const Group &node = sound ? group : job;
  const auto callbacks = std::make_shared<Callbacks>(node);
#ifdef NVTE_UB_WITH_MPI
  // What PyTorch passes when MPI is to say who is who.
  const int rank = -1;
  const int ranks = -1;
#else
  const int rank = group.rank.id();
  const int ranks = group.rank.size();
#endif
  // Both frameworks call each tensor-parallel group a node.
  const int local = node.size;
  if (op == Op::kRingAg || op == Op::kRingRs) {
    return std::make_shared<PointToPoint>(
        shape, type, rank, ranks, rank % local, local, rank / local, ranks / local, group.size,
        callbacks->all_gather(), callbacks->barrier(),
        op == Op::kRingAg ? CommOverlapType::AG : CommOverlapType::RS, options.num_max_streams,
        options.comm_cga_size, options.gemm_priority, options.comm_priority, options.num_comm_sm,
        options.set_sm_margin, options.use_ce, options.atomic_gemm, options.aggregate);
  }
  return std::make_shared<Collective>(
      shape, type, rank, ranks, rank % local, local, rank / local, ranks / local, group.size,
      callbacks->all_gather(), callbacks->barrier(), options.num_splits, options.num_max_streams,
      options.comm_cga_size, options.gemm_priority, options.comm_priority, options.num_comm_sm,
      options.set_sm_margin, options.atomic_gemm, options.rs_overlap_first_gemm);
}

Object make_object(const Group &group, const Case &spec) {
  const bool bytes = is_fp8(spec.buffer_type()) && !spec.typed_buffer;
  return make_object(group, spec.op, {spec.rows * spec.repeat * group.size, spec.buffer_width()},
                     bytes ? DType::kByte : spec.buffer_type(), spec.options);
}

}  // namespace te_overlap::test
