// The MPI bootstrap. In an MPI build the ranks run under mpirun, and are given no rank numbers.
#include <gtest/gtest.h>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

#ifdef NVTE_UB_WITH_MPI
constexpr bool kBuiltWithMpi = true;
#else
constexpr bool kBuiltWithMpi = false;
#endif

TEST(Mpi, TheLibrarySaysHowItWasBuilt) {
  EXPECT_EQ(transformer_engine::ubuf_built_with_mpi(), kBuiltWithMpi);
}

TEST(Mpi, EveryOperationInOneGroupAndInTwo) {
  if (!kBuiltWithMpi) GTEST_SKIP() << "needs -DTE_OVERLAP_MPI=ON";
  launch({.ranks = 4}, [](Rank &rank) {
    for (const int size : {4, 2}) {
      for (const Op op : kEveryOp) check({rank, size}, {.op = op}, {.calls = 8, .slow_rank = true});
    }
  });
}

TEST(Mpi, SetUpFailsOnAllRanksTogether) {
  if (!kBuiltWithMpi) GTEST_SKIP() << "needs -DTE_OVERLAP_MPI=ON";
  launch({.ranks = 3}, [](Rank &rank) {
    const size_t width = rank.id() == 1 ? 72 : 56;
    EXPECT_TRUE(refused([&] { make_object({rank}, {.k = width}); }, {"72", "56"}));
    EXPECT_TRUE(refused([&] { make_object({rank, 2}, {}); }, {"tp_size"}));
    check(rank, {.op = Op::kRingRs});
  });
}

// Python destroys its objects after MPI has been finalised.
TEST(Mpi, AnObjectOutlivesMpi) {
  if (!kBuiltWithMpi) GTEST_SKIP() << "needs -DTE_OVERLAP_MPI=ON";
  launch({.ranks = 2}, [](Rank &rank) {
    static const Object object = make_object({rank}, {});
    Trial({rank}, {}, {}, object).finish();
  });
}

}  // namespace
}  // namespace te_overlap::test
