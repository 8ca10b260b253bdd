// Starting ranks as real processes.
//
//   on_ranks({2, 4}, [](Rank &rank) { ... });            // in ranks that many tests share
//   launch({.ranks = 2, .environment = ...}, body);      // in fresh ones
//   Job job({.ranks = 2}, body); ... job.wait();         // to run jobs together, or to see them
//   die
#ifndef TE_OVERLAP_TESTS_HARNESS_JOB_H_
#define TE_OVERLAP_TESTS_HARNESS_JOB_H_

#include <functional>
#include <list>
#include <ostream>
#include <string>
#include <vector>

#include "harness/board.h"
#include "harness/deadline.h"
#include "harness/process.h"
#include "harness/program.h"
#include "harness/rank.h"

namespace te_overlap::test {

using Body = std::function<void(Rank &)>;

struct Launch {
  int ranks = 2;
  Environment environment = {};
  // Runs in each rank before it opens its device.
  std::function<void(int rank)> prepare = {};
};

// How one rank ended.
struct Ending {
  int rank = 0;
  bool finished = false;  // Its body returned.
  bool late = false;      // It was still running at the deadline.
  int failures = 0;
  int exit_code = 0;
  int signal = 0;
  std::string doing;
  std::string log;

  static Ending of(int rank, const Seat &seat, Process &process);
  [[nodiscard]] bool passed() const;
  [[nodiscard]] std::vector<std::string> notes() const;
};

std::ostream &operator<<(std::ostream &out, const Ending &ending);

class Job {
 public:
  Job(const Launch &launch, const Body &body);
  Job(const Job &) = delete;
  Job &operator=(const Job &) = delete;
  ~Job();

  // Waits until no rank runs or the deadline passes, then kills those that remain.
  std::vector<Ending> wait();

  // `wait`, and every rank must have passed.
  std::vector<Ending> expect_success();

 private:
  bool runs(int rank, Process &process) const;
  bool running();

  int ranks_;
  Board board_;
  std::list<Process> processes_;
  Deadline deadline_{board_};
};

std::vector<Ending> launch(const Launch &launch, const Body &body);

// Runs `body` on each number of ranks, on a GPU with 1 and with 8 connections. The processes
// outlive the test, as a CUDA context takes a second to make, so `body` cannot capture and must
// clean up.
void on_ranks(const std::vector<int> &sizes, void (*body)(Rank &));

// Ends the processes of `on_ranks`, which must exit cleanly.
void dismiss_shared_ranks();

// Is one of those processes, until it is dismissed.
void serve_as_shared_rank(const Board &board, int id);

// A UB_TIMEOUT that tests can afford to wait out, and that healthy ranks on a busy machine meet.
const char *short_timeout();

// Set to 1, it has the host device take paths that are otherwise a GPU's: see CONTRIBUTING.md.
inline const char *const kHostAsGpu = "TE_OVERLAP_TEST_HOST_AS_GPU";

// Set to 1, it keeps the ranks from sharing a signal page, as if each had a host of its own.
inline const char *const kSeparateHosts = "TE_OVERLAP_TEST_SEPARATE_HOSTS";

inline const char *const kConnections = "CUDA_DEVICE_MAX_CONNECTIONS";

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_JOB_H_
