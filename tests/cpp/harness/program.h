// Ranks that are new runs of this program, under mpirun or TE_OVERLAP_TEST_WRAPPER, rather than
// forks. Such a run repeats its test up to the launch that started it, then becomes the rank.
#ifndef TE_OVERLAP_TESTS_HARNESS_PROGRAM_H_
#define TE_OVERLAP_TESTS_HARNESS_PROGRAM_H_

#include <string>

#include "harness/board.h"

namespace te_overlap::test {

#ifdef NVTE_UB_WITH_MPI
inline constexpr bool kUnderMpirun = true;
#else
inline constexpr bool kUnderMpirun = false;
#endif

// What such a run is told.
struct Part {
  std::string board;
  // The number of a launch within the test, or `kShared`.
  std::string launch;
  int rank = 0;

  // It is one of the ranks of `on_ranks`, and runs no test of its own.
  static constexpr const char *kShared = "shared";
};

bool ranks_are_programs();
bool is_rank_program();

// Of this run. Empty unless `is_rank_program`.
Part own_part();

// Replaces this process with such a run or, under mpirun, with all `ranks` of them.
void become_program(const Part &part, int ranks);

// The value of an environment variable.
std::string variable(const char *name, const char *otherwise = "");
// Suite.Name
std::string current_test();

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_PROGRAM_H_
