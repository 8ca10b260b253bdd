#include "harness/job.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <set>
#include <sstream>

#include "harness/device.h"

#ifdef NVTE_UB_WITH_MPI
#include <mpi.h>
#endif

namespace te_overlap::test {
namespace {

// Waiting for one job must also tell the ranks of the others when a peer has gone.
std::set<Job *> &live_jobs() {
  static std::set<Job *> jobs;
  return jobs;
}

// Counts the launches of the current test.
int next_launch_number() {
  static std::map<std::string, int> launches;
  return launches[current_test()]++;
}

void be_rank(const Board &board, int id, const Launch &launch, const Body &body) {
  if (launch.prepare) launch.prepare(id);
  Rank(board, id, launch.ranks).run(body);
}

[[noreturn]] void be_rank_program(const Launch &launch, const Body &body) {
  leave_nothing_behind();
  const Board board(own_part().board);
#ifdef NVTE_UB_WITH_MPI
  int id = 0;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &id);
  be_rank(board, id, launch, body);
  MPI_Finalize();
#else
  const int id = own_part().rank;
  static Seat *const seat = &board.seat(id);
  check_os(std::signal(SIGABRT, [](int signal) { seat->signal = signal; }) != SIG_ERR, "signal");
  be_rank(board, id, launch, body);
#endif
  std::exit(0);
}

}  // namespace

const char *short_timeout() { return on_gpu() ? "5" : "2000ms"; }

Ending Ending::of(int rank, const Seat &seat, Process &process) {
  Ending ending;
  ending.rank = rank;
  ending.finished = seat.finished > 0;
  ending.failures = seat.failures;
  ending.doing = seat.doing.data();
  if (process.poll() == Process::State::kEnded) {
    const int status = process.status();
    ending.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
    ending.signal = WIFSIGNALED(status) ? WTERMSIG(status) : seat.signal.load();
  }
  ending.log = process.read_log();
  return ending;
}

bool Ending::passed() const {
  return finished && !late && failures == 0 && exit_code == 0 && signal == 0;
}

std::vector<std::string> Ending::notes() const {
  std::vector<std::string> found;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kNotePrefix)) found.push_back(line.substr(kNotePrefix.size()));
  }
  return found;
}

std::ostream &operator<<(std::ostream &out, const Ending &ending) {
  constexpr size_t kShown = 6000;
  out << "rank " << ending.rank << ": " << ending.failures << " failed expectations";
  if (ending.late) out << ", missed the deadline";
  if (ending.signal != 0) out << ", " << strsignal(ending.signal);
  if (ending.exit_code != 0) out << ", exit code " << ending.exit_code;
  if (!ending.finished) out << ", last seen at: " << ending.doing;
  if (ending.log.size() <= kShown) return out << '\n' << ending.log;
  return out << '\n'
             << ending.log.substr(0, kShown - 1000) << "\n[...]\n"
             << ending.log.substr(ending.log.size() - 1000);
}

Job::Job(const Launch &launch, const Body &body) : ranks_(launch.ranks) {
  const int number = next_launch_number();
  if (is_rank_program()) {
    if (std::to_string(number) == own_part().launch) be_rank_program(launch, body);
  } else if (ranks_are_programs()) {
    for (int id = 0; id < (kUnderMpirun ? 1 : ranks_); ++id) {
      const Part part = {board_.path(), std::to_string(number), id};
      processes_.emplace_back(launch.environment, [&] { become_program(part, ranks_); });
    }
  } else {
    for (int id = 0; id < ranks_; ++id) {
      processes_.emplace_back(launch.environment, [&] { be_rank(board_, id, launch, body); });
    }
  }
  live_jobs().insert(this);
}

Job::~Job() { live_jobs().erase(this); }

bool Job::runs(int rank, Process &process) const {
  return process.poll() == Process::State::kRunning && board_.seat(rank).signal != SIGSTOP;
}

bool Job::running() {
  bool any = false;
  int id = 0;
  for (Process &process : processes_) {
    const bool gone = !runs(id, process);
    board_.seat(id++).gone = gone;
    any = any || !gone;
  }
  return any;
}

std::vector<Ending> Job::wait() {
  while (running() && !deadline_.has_passed()) {
    usleep(3000);
    for (Job *job : live_jobs()) job->running();
  }
  std::vector<Ending> endings(ranks_);
  if (is_rank_program()) return endings;
  auto process = processes_.begin();
  for (int id = 0; id < ranks_; ++id) {
    const bool late = runs(id, *process);
    process->kill();
    endings[id] = Ending::of(id, board_.seat(id), *process);
    endings[id].late = late;
    if (!kUnderMpirun) ++process;
  }
  return endings;
}

std::vector<Ending> Job::expect_success() {
  std::vector<Ending> endings = wait();
  if (is_rank_program()) return endings;
  for (const Ending &ending : endings) {
    if (!ending.passed()) ADD_FAILURE() << "of " << ranks_ << " ranks, " << ending;
  }
  return endings;
}

std::vector<Ending> launch(const Launch &launch, const Body &body) {
  return Job(launch, body).expect_success();
}

}  // namespace te_overlap::test
