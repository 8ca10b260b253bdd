#include "harness/deadline.h"

#include <string>

#include "harness/program.h"

namespace te_overlap::test {

void Deadline::restart() {
  cases_at_restart_ = cases_begun();
  end_ = std::chrono::steady_clock::now() +
         std::chrono::seconds(std::stoi(variable("TE_OVERLAP_TEST_DEADLINE", "90")));
}

bool Deadline::has_passed() {
  if (cases_begun() != cases_at_restart_) restart();
  return std::chrono::steady_clock::now() >= end_;
}

int Deadline::cases_begun() const {
  int cases = 0;
  for (int rank = 0; rank < kMaxRanks; ++rank) cases += board_.seat(rank).cases_begun;
  return cases;
}

}  // namespace te_overlap::test
