// A test's view from inside one of its ranks.
#ifndef TE_OVERLAP_TESTS_HARNESS_RANK_H_
#define TE_OVERLAP_TESTS_HARNESS_RANK_H_

#include <functional>
#include <string>
#include <vector>

#include "harness/board.h"

namespace te_overlap::test {

class Rank {
 public:
  Rank(const Board &board, int id, int size) : board_(board), id_(id), size_(size) {}

  [[nodiscard]] int id() const { return id_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::vector<int> everyone() const;

  void all_gather(const std::vector<int> &members, const void *mine, size_t bytes, void *all) const;
  void barrier(const std::vector<int> &members) const;
  void barrier() const { barrier(everyone()); }

  // Returns once `peer` has ended or stopped.
  void outlive(int peer) const;

  // Kills or stops this rank.
  void raise(int signal) const;

  // Says what to report should this rank crash or miss the deadline, and restarts the deadline.
  void doing(const std::string &what) const;

  // Hands `text` to the test, which finds it in `Ending::notes`.
  static void note(const std::string &text);

  // Runs `body` on this rank's device. googletest's expectations work in it, and an exception that
  // leaves it ends the process.
  void run(const std::function<void(Rank &)> &body);

 private:
  const Board &board_;
  int id_;
  int size_;
};

inline constexpr std::string_view kNotePrefix = "note: ";

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_RANK_H_
