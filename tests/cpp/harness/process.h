// One child of the test program.
#ifndef TE_OVERLAP_TESTS_HARNESS_PROCESS_H_
#define TE_OVERLAP_TESTS_HARNESS_PROCESS_H_

#include <sys/types.h>

#include <functional>
#include <map>
#include <string>

namespace te_overlap::test {

using Environment = std::map<std::string, std::string>;

class Process {
 public:
  enum class State { kRunning, kStopped, kEnded };

  // Forks. The child runs `main` and exits as a program does, through its static destructors.
  // This is safe with CUDA because the test program itself never initialises it.
  Process(const Environment &environment, const std::function<void()> &main);
  Process(const Process &) = delete;
  Process &operator=(const Process &) = delete;
  ~Process();

  State poll();
  void kill();

  // As from waitpid, once ended.
  [[nodiscard]] int status() const { return status_; }

  // What the child has printed since the last call.
  std::string read_log();

 private:
  int log_;
  off_t log_read_ = 0;
  pid_t pid_ = -1;
  State state_ = State::kRunning;
  int status_ = 0;
};

// Has the kernel end this process when its parent ends, and leave no core file when it aborts.
void leave_nothing_behind();

// Gives the thread a network namespace of its own, so that no socket reaches the other ranks, as
// none does between hosts. It takes CAP_SYS_ADMIN.
void leave_the_network();
bool can_leave_the_network();

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_PROCESS_H_
