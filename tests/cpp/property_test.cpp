// Cases drawn at random. TE_OVERLAP_TEST_SEED draws others; a failure prints its whole case.
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

// The standard fixes the engine's output but not a distribution's.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool one_in(int odds) { return between(1, odds) == 1; }

  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return std::data(choices)[engine_() % choices.size()];
  }

 private:
  std::mt19937 engine_;
};

Options draw_options(Dice &dice) {
  return {.num_splits = dice.between(1, 9),
          .num_max_streams = dice.between(1, 3),
          .comm_cga_size = dice.between(1, 2),
          .gemm_priority = dice.between(-1, 0),
          .comm_priority = dice.between(-2, 0),
          .num_comm_sm = dice.between(1, 32),
          .set_sm_margin = dice.one_in(2),
          .use_ce = dice.one_in(2),
          .atomic_gemm = dice.one_in(4),
          .aggregate = dice.one_in(2),
          .rs_overlap_first_gemm = dice.one_in(2),
          .finest_cuts = !dice.one_in(3)};
}

Case draw_case(Dice &dice) {
  Case spec;
  spec.op = kEveryOp.at(dice.between(0, kEveryOp.size() - 1));
  spec.type = dice.one_of({kBf16, kBf16, kFp16, kFp32, kE4m3, kE5m2});
  spec.layout = dice.one_of({Layout::kTN, Layout::kNN, Layout::kNT});
  const bool fp8 = is_fp8(spec.type);
  if (fp8 && !spec.is_bulk() && dice.one_in(3)) spec.output = spec.type;
  spec.both_usages = dice.one_in(2);
  spec.typed_buffer = dice.one_in(2);
  spec.bias = dice.one_in(3);
  spec.accumulate = !spec.reduces_gemm() && !spec.output && dice.one_in(4);
  spec.b_copy = spec.op == Op::kRingAg && dice.one_in(3);
  spec.three_dimensional = dice.one_in(3);
  spec.jax_operands = spec.is_ring() && !spec.transb() && dice.one_in(4);
  spec.late_copy = dice.one_in(8);

  // cuBLAS wants multiples of 16 for FP8, and has few kernels for an unaligned bias.
  const int unit = fp8 || spec.bias ? 16 : dice.one_of({1, 8});
  for (size_t *side : {&spec.rows, &spec.m, &spec.k}) {
    *side = static_cast<size_t>(unit) * dice.between(1, 48 / unit);
  }
  spec.options = draw_options(dice);
  spec.seed = dice.between(0, 9999);
  return spec;
}

TEST(Property, DrawnCasesAreExact) {
  on_ranks({1, 2, 3, 4, 5, 6, 7, 8}, [](Rank &rank) {
    Dice dice(std::stoi(variable("TE_OVERLAP_TEST_SEED", "0")) * kMaxRanks + rank.size());
    for (int round = 0; round < 12; ++round) {
      // A job of 4, 6 or 8 ranks is sometimes two groups.
      const bool halves = rank.size() > 2 && rank.size() % 2 == 0 && dice.one_in(3);
      const Case spec = draw_case(dice);
      check({rank, rank.size() / (halves ? 2 : 1)}, spec,
            {.calls = dice.between(2, 5), .slow_rank = dice.one_in(3)});
    }
  });
}

}  // namespace
}  // namespace te_overlap::test
