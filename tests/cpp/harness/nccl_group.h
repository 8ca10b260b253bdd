// An NCCL communicator over a job's ranks, which may share a GPU. On the host it is a stand-in.
#ifndef TE_OVERLAP_TESTS_HARNESS_NCCL_GROUP_H_
#define TE_OVERLAP_TESTS_HARNESS_NCCL_GROUP_H_

#include "harness/object.h"

namespace te_overlap::test {

// For `Launch::prepare`. NCCL accepts ranks on one GPU if it takes them for different hosts.
void prepare_for_nccl(int rank);

class NcclGroup {
 public:
  explicit NcclGroup(const Group &group);
  NcclGroup(const NcclGroup &) = delete;
  NcclGroup &operator=(const NcclGroup &) = delete;
  ~NcclGroup();

  // An ncclComm_t.
  [[nodiscard]] void *get() const { return communicator_; }

  // On the default stream, then waits for the whole device, as JAX's callback does.
  void all_gather(void *all, const void *mine, size_t bytes) const;

 private:
  void *communicator_ = nullptr;
};

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_NCCL_GROUP_H_
