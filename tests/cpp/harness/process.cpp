#include "harness/process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "harness/board.h"

namespace te_overlap::test {

void leave_nothing_behind() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit none{0, 0};
  setrlimit(RLIMIT_CORE, &none);
}

void leave_the_network() { check_os(unshare(CLONE_NEWNET) == 0, "unshare"); }

bool can_leave_the_network() {
  bool can = false;
  std::thread([&] { can = unshare(CLONE_NEWNET) == 0; }).join();
  return can;
}

Process::Process(const Environment &environment, const std::function<void()> &main)
    : log_(memfd_create("test-log", MFD_CLOEXEC)) {
  check_os(log_ >= 0 && fcntl(log_, F_SETFL, O_APPEND) == 0, "memfd_create");
  check_os(std::fflush(nullptr) == 0, "fflush");
  pid_ = fork();
  check_os(pid_ >= 0, "fork");
  if (pid_ != 0) return;

  leave_nothing_behind();
  dup2(log_, STDOUT_FILENO);
  dup2(log_, STDERR_FILENO);
  for (const auto &[name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  // An exception must not unwind into the child's copy of the test.
  [&]() noexcept { main(); }();
  std::exit(0);
}

Process::~Process() {
  kill();
  close(log_);
}

Process::State Process::poll() {
  if (state_ != State::kEnded && waitpid(pid_, &status_, WNOHANG | WUNTRACED) == pid_) {
    state_ = WIFSTOPPED(status_) ? State::kStopped : State::kEnded;
  }
  return state_;
}

void Process::kill() {
  if (state_ == State::kEnded) return;
  ::kill(pid_, SIGKILL);
  waitpid(pid_, &status_, 0);
  state_ = State::kEnded;
}

std::string Process::read_log() {
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t size = 0; (size = pread(log_, block.data(), block.size(), log_read_)) > 0;) {
    text.append(block.data(), size);
    log_read_ += size;
  }
  return text;
}

}  // namespace te_overlap::test
