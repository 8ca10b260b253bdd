// Memory shared by a test and the ranks it started: their all-gather, and what each is doing.
#ifndef TE_OVERLAP_TESTS_HARNESS_BOARD_H_
#define TE_OVERLAP_TESTS_HARNESS_BOARD_H_

#include <semaphore.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace te_overlap::test {

constexpr int kMaxRanks = 8;

// What a test and one of its ranks tell each other.
struct Seat {
  std::atomic<bool> gone;     // Ended or stopped.
  std::atomic<int> finished;  // How many bodies have returned.
  std::atomic<int> failures;  // How many expectations have failed.
  std::atomic<int> signal;    // The one that ends or stops it, which a wrapper would hide.
  std::array<char, 320> doing;
  std::atomic<int> cases_begun;  // How often `doing` has been written.

  // For ranks that serve many tests: `wake` says that `body` is to run on `ranks` ranks.
  sem_t wake;
  uintptr_t body;  // An offset within the program, or 0 for none.
  int ranks;
};

class Board {
 public:
  Board();
  // Opens the board whose `path()` this is.
  explicit Board(const std::string &path);
  Board(const Board &) = delete;
  Board &operator=(const Board &) = delete;
  ~Board();

  [[nodiscard]] std::string path() const;
  [[nodiscard]] Seat &seat(int rank) const;

  // Throws if a member is gone, as a framework's collective does.
  void all_gather(int self, const std::vector<int> &members, const void *mine, size_t bytes,
                  void *all) const;

 private:
  struct Shared;
  void map();

  int file_;
  Shared *shared_ = nullptr;
};

// Throws the current errno, naming `call`, unless `succeeded`.
void check_os(bool succeeded, const char *call);

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_BOARD_H_
