// Tells ranks that hang from ranks that a busy machine slows down.
#ifndef TE_OVERLAP_TESTS_HARNESS_DEADLINE_H_
#define TE_OVERLAP_TESTS_HARNESS_DEADLINE_H_

#include <chrono>

#include "harness/board.h"

namespace te_overlap::test {

// Passes once no rank on the board has begun a new case for TE_OVERLAP_TEST_DEADLINE seconds.
class Deadline {
 public:
  explicit Deadline(const Board &board) : board_(board) { restart(); }

  void restart();
  bool has_passed();

 private:
  [[nodiscard]] int cases_begun() const;

  const Board &board_;
  int cases_at_restart_ = 0;
  std::chrono::steady_clock::time_point end_;
};

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_DEADLINE_H_
