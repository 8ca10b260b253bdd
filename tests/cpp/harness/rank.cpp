#include "harness/rank.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <numeric>

#include "harness/device.h"

namespace te_overlap::test {
namespace {

// Takes the place of googletest's printer in a rank.
class FailurePrinter : public testing::EmptyTestEventListener {
 public:
  explicit FailurePrinter(Seat &seat) : seat_(seat) {}

  void OnTestPartResult(const testing::TestPartResult &result) override {
    if (!result.failed()) return;
    ++seat_.failures;
    const char *file = result.file_name();
    std::cerr << (file != nullptr ? file : "?") << ':' << result.line_number() << ": "
              << result.message() << '\n';
  }

 private:
  Seat &seat_;
};

void report_failures_to(Seat &seat) {
  testing::TestEventListeners &listeners = testing::UnitTest::GetInstance()->listeners();
  if (listeners.default_result_printer() == nullptr) return;
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new FailurePrinter(seat));
}

}  // namespace

std::vector<int> Rank::everyone() const {
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

void Rank::all_gather(const std::vector<int> &members, const void *mine, size_t bytes,
                      void *all) const {
  board_.all_gather(id_, members, mine, bytes, all);
}

void Rank::barrier(const std::vector<int> &members) const {
  char nothing = 0;
  all_gather(members, &nothing, 0, &nothing);
}

void Rank::outlive(int peer) const {
  while (!board_.seat(peer).gone) usleep(2000);
}

void Rank::raise(int signal) const {
  board_.seat(id_).signal = signal;
  check_os(std::raise(signal) == 0, "raise");
}

void Rank::doing(const std::string &what) const {
  auto &text = board_.seat(id_).doing;
  text.at(what.copy(text.data(), text.size() - 1)) = '\0';
  ++board_.seat(id_).cases_begun;
}

void Rank::note(const std::string &text) { std::cerr << std::string(kNotePrefix) + text + '\n'; }

void Rank::run(const std::function<void(Rank &)> &body) {
  Seat &seat = board_.seat(id_);
  report_failures_to(seat);
  doing("starting");
  try {
    open_device(id_);
    // Contexts come up seconds apart, which must not count against a short UB_TIMEOUT.
    barrier();
    body(*this);
  } catch (const std::exception &error) {
    ADD_FAILURE() << "uncaught exception: " << error.what();
    _exit(1);
  }
  ++seat.finished;
}

}  // namespace te_overlap::test
