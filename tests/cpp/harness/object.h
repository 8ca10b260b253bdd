// TE's overlap classes, built and reached into as its PyTorch extension does.
#ifndef TE_OVERLAP_TESTS_HARNESS_OBJECT_H_
#define TE_OVERLAP_TESTS_HARNESS_OBJECT_H_

#include <transformer_engine/comm_gemm_overlap.h>

#include <functional>
#include <memory>
#include <vector>

#include "harness/case.h"
#include "harness/rank.h"

// How the Python layer tells the library an object's name.
extern "C" void nvte_overlap_private_name_buffer(const void *address, const char *name);

namespace te_overlap::test {

using transformer_engine::CommOverlapCore;
using transformer_engine::CommOverlapType;
using transformer_engine::TensorWrapper;
using Shape = std::vector<size_t>;

// A tensor-parallel group: `size` consecutive ranks of the job.
struct Group {
  Rank &rank;
  int size = rank.size();
  // Runs before and after each bootstrap callback: the phases of set-up that a test can reach.
  std::function<void()> at_phase = {};
  // These replace the test's own collectives.
  std::function<void(void *all, void *mine, size_t bytes)> all_gather = {};
  std::function<void()> barrier = {};

  [[nodiscard]] int index() const { return rank.id() % size; }
  [[nodiscard]] int number() const { return rank.id() / size; }
  [[nodiscard]] std::vector<int> members() const;
};

class Collective : public transformer_engine::CommOverlapBase {
 public:
  using CommOverlapBase::_start_d2dcopy;
  using CommOverlapBase::_stream_comm;
  using CommOverlapBase::_tp_id;
  using CommOverlapBase::_tp_size;
  using CommOverlapBase::_ubuf;
  using CommOverlapBase::CommOverlapBase;
};

class PointToPoint : public transformer_engine::CommOverlapP2PBase {
 public:
  using CommOverlapP2PBase::_stream_recv;
  using CommOverlapP2PBase::_stream_send;
  using CommOverlapP2PBase::_tp_id;
  using CommOverlapP2PBase::_tp_size;
  using CommOverlapP2PBase::_ubuf;
  using CommOverlapP2PBase::_ubufs;
  using CommOverlapP2PBase::CommOverlapP2PBase;
};

using Object = std::shared_ptr<CommOverlapCore>;

// An object of the class that serves `op`. Its callbacks fail the test if they are used in a way
// that PyTorch's or JAX's would not survive.
Object make_object(const Group &group, Op op, const Shape &shape, DType type,
                   const Options &options = {});
Object make_object(const Group &group, const Case &spec);

inline Collective &as_collective(const Object &object) {
  return dynamic_cast<Collective &>(*object);
}
inline PointToPoint &as_ring(const Object &object) { return dynamic_cast<PointToPoint &>(*object); }

Shape shape_of(const NVTEShape &shape);

// TE has had the flag since 2.12. Before that, scales were swizzled without a word.
template <typename Tensor>
constexpr bool kHasSwizzleFlag = requires(Tensor tensor) {
  tensor.get_with_gemm_swizzled_scales();
};

template <typename Tensor>
void mark_swizzled(Tensor &tensor, bool swizzled = true) {
  if constexpr (kHasSwizzleFlag<Tensor>) tensor.set_with_gemm_swizzled_scales(swizzled);
}

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_OBJECT_H_
