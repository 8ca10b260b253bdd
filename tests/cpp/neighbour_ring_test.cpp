// The all-gather from neighbour to neighbour, which only a variable selects on one GPU.
#include <gtest/gtest.h>

#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

// On so slow a link each slot travels in several ring chunks.
Launch on_the_ring(int ranks, const char *connections) {
  return {.ranks = ranks,
          .environment = {{"TE_OVERLAP_ALL_GATHER", "ring"},
                          {"TE_OVERLAP_LINK_GBPS", "0.01"},
                          {kConnections, connections}}};
}

void gather_in_every_way(Rank &rank) {
  for (const Op op : {Op::kRingAg, Op::kBulkAg, Op::kExternalAg}) {
    for (const Replay replay : {Replay::kMixed, Replay::kAll}) {
      check(rank, {.op = op, .k = 128, .b_copy = op == Op::kRingAg},
            {.calls = 8, .replay = replay, .slow_rank = true});
    }
  }
}

TEST(NeighbourRing, IsExactWithOneHardwareQueue) {
  launch(on_the_ring(4, "1"), gather_in_every_way);
}

TEST(NeighbourRing, IsExactWithEight) { launch(on_the_ring(3, "8"), gather_in_every_way); }

}  // namespace
}  // namespace te_overlap::test
