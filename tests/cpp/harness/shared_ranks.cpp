// `on_ranks`: processes that serve one test after another.
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <deque>

#include "harness/device.h"
#include "harness/job.h"

namespace te_overlap::test {
namespace {

constexpr std::array<const char *, 2> kConnectionCounts = {"1", "8"};

// Connections are CUDA's queues, so the host device needs only one of the counts.
size_t pools_needed() { return on_gpu() ? kConnectionCounts.size() : 1; }

template <typename Function>
uintptr_t to_number(Function *function) {
  return reinterpret_cast<uintptr_t>(function);
}

// Each run of the program has its functions at other addresses, but at the same distances.
uintptr_t origin() { return to_number(pools_needed); }

class Pool {
 public:
  explicit Pool(const char *connections) : connections_(connections) {}

  void start(int ranks, void (*body)(Rank &)) {
    ranks_ = ranks;
    deadline_.restart();
    for (int id = 0; id < ranks; ++id) {
      Seat &seat = board_.seat(id);
      seat.finished = seat.failures = 0;
      seat.body = body != nullptr ? to_number(body) - origin() : 0;
      seat.ranks = ranks;
      sem_post(&seat.wake);
    }
    for (int id = size(); id < ranks; ++id) {
      const Part part = {board_.path(), Part::kShared, id};
      processes_.emplace_back(Environment{{kConnections, connections_}}, [&] {
        if (ranks_are_programs()) become_program(part, ranks);
        serve_as_shared_rank(board_, id);
      });
    }
  }

  // Reports failures, and says whether the ranks can serve again.
  bool finish() {
    while (busy() && !deadline_.has_passed()) usleep(1000);
    bool sound = true;
    for (int id = 0; id < ranks_; ++id) {
      Ending ending = Ending::of(id, board_.seat(id), processes_[id]);
      ending.late = !ending.finished && !board_.seat(id).gone;
      sound = sound && ending.finished && !board_.seat(id).gone;
      if (ending.passed()) continue;
      ADD_FAILURE() << "with " << connections_ << " connections and " << ranks_ << " ranks, "
                    << ending;
    }
    return sound;
  }

  void dismiss() {
    start(size(), nullptr);
    finish_exiting();
  }

 private:
  [[nodiscard]] int size() const { return static_cast<int>(processes_.size()); }

  bool busy() {
    bool any = false;
    for (int id = 0; id < ranks_; ++id) {
      Seat &seat = board_.seat(id);
      seat.gone = processes_[id].poll() != Process::State::kRunning;
      any = any || (!seat.gone && seat.finished == 0);
    }
    return any;
  }

  void finish_exiting() {
    while (busy() && !deadline_.has_passed()) usleep(1000);
    for (int id = 0; id < ranks_; ++id) {
      processes_[id].kill();
      EXPECT_EQ(processes_[id].status(), 0)
          << "at exit, " << Ending::of(id, board_.seat(id), processes_[id]);
    }
  }

  const char *connections_;
  Board board_;
  std::deque<Process> processes_;
  int ranks_ = 0;
  Deadline deadline_{board_};
};

// Plain pointers: a rank's exit must not destroy its copy of a pool, which would kill its peers.
std::array<Pool *, kConnectionCounts.size()> pools;

}  // namespace

void on_ranks(const std::vector<int> &sizes, void (*body)(Rank &)) {
  for (const int ranks : sizes) {
    if (kUnderMpirun) {
      std::list<Job> jobs;
      for (size_t i = 0; i < pools_needed(); ++i) {
        jobs.emplace_back(Launch{ranks, {{kConnections, kConnectionCounts.at(i)}}}, body);
      }
      for (Job &job : jobs) job.expect_success();
      continue;
    }
    if (is_rank_program()) return;
    for (size_t i = 0; i < pools_needed(); ++i) {
      if (pools.at(i) == nullptr) pools.at(i) = new Pool(kConnectionCounts.at(i));
      pools.at(i)->start(ranks, body);
    }
    bool sound = true;
    for (Pool *&pool : pools) {
      if (pool == nullptr || pool->finish()) continue;
      sound = false;
      delete pool;
      pool = nullptr;
    }
    // More ranks would only crash or wait out a deadline again.
    if (!sound) return;
  }
}

void serve_as_shared_rank(const Board &board, int id) {
  Seat &seat = board.seat(id);
  for (;;) {
    if (sem_wait(&seat.wake) != 0) continue;
    if (seat.body == 0) return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it has come from another process
    Rank(board, id, seat.ranks).run(reinterpret_cast<void (*)(Rank &)>(origin() + seat.body));
  }
}

void dismiss_shared_ranks() {
  for (Pool *&pool : pools) {
    if (pool != nullptr) pool->dismiss();
    delete pool;
    pool = nullptr;
  }
}

}  // namespace te_overlap::test
