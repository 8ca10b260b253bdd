// The way TE's JAX extension uses the module.
#include <gtest/gtest.h>

#include <optional>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/nccl_group.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

void follow_jax(const Group &group) {
  const Options options = {.comm_cga_size = 1, .num_comm_sm = 2};
  // JAX makes this object only to have the group set up, and keeps it.
  const Object first = make_object(group, Op::kRingAg, {1, 1}, kFp32, options);

  // Each shape, type and operation gets its object on first use, while earlier work is queued.
  const Schedule schedule = {.calls = 6};
  std::deque<Trial> cache;
  for (const DType type : {kBf16, kE4m3}) {
    for (const Op op : {Op::kRingAg, Op::kRingRs}) {
      cache.emplace_back(group,
                         Case{.op = op,
                              .type = type,
                              .layout = type == kBf16 ? Layout::kNN : Layout::kTN,
                              .typed_buffer = true,
                              .jax_operands = true,
                              .options = options},
                         schedule);
      for (Trial &trial : cache) trial.step();
    }
  }
  for (Trial &trial : cache) trial.finish();
}

// On a GPU the callbacks hand their pointers to NCCL, whichever group they are asked for.
TEST(Jax, CallingPatternWithTwoGroupsOfTwo) {
  launch({.ranks = 4, .prepare = prepare_for_nccl}, [](Rank &rank) {
    Group group{rank, 2};
    std::optional<NcclGroup> nccl;
    Memory word(nullptr, nullptr);
    if (on_gpu()) {
      nccl.emplace(group);
      word = allocate(256);
      group.all_gather = [&](void *all, void *mine, size_t bytes) {
        nccl->all_gather(all, mine, bytes);
      };
      group.barrier = [&] { nccl->all_gather(word.get(), word.get() + 128, 4); };
      // NCCL connects in its first collective.
      group.barrier();
    }
    follow_jax(group);
  });
}

TEST(Jax, CallingPatternWithOneGroup) {
  on_ranks({1, 3, 4}, [](Rank &rank) { follow_jax({rank}); });
}

TEST(Jax, TheOneByOneObjectRefusesToWork) {
  on_ranks({2}, [](Rank &rank) {
    const Object first = make_object({rank}, Op::kRingAg, {1, 1}, kFp32);
    Trial trial({rank}, {.type = kFp32, .rows = 1, .m = 1, .k = 1, .jax_operands = true}, {},
                first);
    EXPECT_TRUE(refused([&] { trial.invoke(); }, {}));
  });
}

}  // namespace
}  // namespace te_overlap::test
