// A report names the cause first, and the rank by its place in the job. A healthy rank gets none.
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

std::string this_host() {
  std::array<char, 256> name{};
  check_os(gethostname(name.data(), name.size() - 1) == 0, "gethostname");
  return std::string("(host ") + name.data();
}

// What a call that no peer answers comes to.
std::string report_of_a_lone_call(Trial &trial) {
  return error_of([&] {
    trial.step();
    synchronize();
    trial.invoke();
  });
}

// Whether a child can do it, which takes privileges.
bool is_permitted(bool (*attempt)()) {
  Process child({}, [&] { _exit(attempt() ? 0 : 1); });
  while (child.poll() == Process::State::kRunning) usleep(1000);
  return child.status() == 0;
}

TEST(Reports, NameTheGlobalRankItsHostItsGpuAndTheBuffer) {
  launch({4, {{"UB_TIMEOUT", "1h"}, {"TE_OVERLAP_ON_FAILURE", "nan"}}}, [](Rank &rank) {
    Trial trial({rank, 2}, {});
    nvte_overlap_private_name_buffer(trial.object()->get_ubuf_dptr(), "qkv_fprop");
    nvte_overlap_private_name_buffer(&rank, "no buffer");
    if (rank.id() < 2) return trial.finish();
    if (rank.id() == 3) return trial.destroy_object();
    const std::string place = this_host() + (on_gpu() ? ", GPU " : ")");
    const std::string report = report_of_a_lone_call(trial);
    EXPECT_TRUE(mentions(report, {"rank 2 of 4 " + place, "object 0 (qkv_fprop)"}));
    EXPECT_LT(report.find("rank 3 has "), report.find("rank 2"));
    EXPECT_EQ(occurrences(report, place), 2U) << report;
  });
}

// Its peers see only a socket that has been closed.
TEST(Reports, ARankThatRunsOutOfDescriptorsIsNamedWithThatCause) {
  if (on_gpu()) GTEST_SKIP() << "CUDA needs descriptors of its own";
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizers need a pipe to check a virtual call";
#endif
  launch({8, {{"TE_OVERLAP_BACKEND", "userbuffers"}}}, [](Rank &rank) {
    check(rank, {});
    const int first_free = dup(0);
    close(first_free);
    rlimit usual{};
    check_os(getrlimit(RLIMIT_NOFILE, &usual) == 0, "getrlimit");
    for (const int spare : {1, 2, 6, 12}) {
      const rlimit tight = {static_cast<rlim_t>(first_free + spare), usual.rlim_max};
      check_os(setrlimit(RLIMIT_NOFILE, rank.id() == 5 ? &tight : &usual) == 0, "setrlimit");
      const std::string error = error_of([&] { make_object({rank}, {}); });
      check_os(setrlimit(RLIMIT_NOFILE, &usual) == 0, "setrlimit");
      EXPECT_TRUE(
          mentions(error, {"(descriptor: on rank 5 " + this_host(), "Too many open files"}));
      EXPECT_EQ(occurrences(error, "has closed") + occurrences(error, "exited"), 0U) << error;
    }
  });
}

TEST(Reports, ASlowSetUpSaysWhereItWaits) {
  const Environment environment = {{"UB_TIMEOUT", "200ms"}, {"TE_OVERLAP_LOG", "debug"}};
  const std::vector<Ending> endings = launch({2, environment}, [](Rank &rank) {
    make_object({rank, 1}, {});
    rank.barrier();
    if (rank.id() == 1) sleep(2);
    make_object({rank}, {});
  });
  if (is_rank_program()) return;
  const std::string &log = endings.front().log;
  const std::string warning =
      "has not reached this constructor's callback within 200ms. rank 0 of 2";
  EXPECT_TRUE(mentions(log, {warning, "after allocating its buffer, and goes on waiting"}));
  EXPECT_LT(log.find("into set-up"), log.find(warning));
}

// In a mount namespace of its own, and as a user who then sees only processes that it may trace.
bool hide_other_processes() {
  constexpr uid_t kNobody = 65534;
  return unshare(CLONE_NEWNS) == 0 && mount("", "/", "", MS_REC | MS_PRIVATE, "") == 0 &&
         mount("proc", "/proc", "proc", 0, "hidepid=2") == 0 && setgid(kNobody) == 0 &&
         setuid(kNobody) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0;
}

TEST(Reports, ARankThatVanishesFromProcIsNotTakenForDead) {
  if (on_gpu()) GTEST_SKIP() << "does not involve CUDA";
  if (!is_permitted(hide_other_processes)) GTEST_SKIP() << "needs a mount namespace";
  const auto prepare = [](int) { check_os(hide_other_processes(), "hiding processes"); };
  launch({.ranks = 2, .prepare = prepare}, [](Rank &rank) {
    Trial trial({rank}, {});
    if (rank.id() == 1) {
      check_os(prctl(PR_SET_DUMPABLE, 0) == 0, "prctl");
      usleep(400'000);
    }
    trial.finish();
    // A leak checker has to trace the process at exit.
    check_os(prctl(PR_SET_DUMPABLE, 1) == 0, "prctl");
  });
}

TEST(Reports, ADeathInAnotherPidNamespaceIsSeenAtOnce) {
  if (on_gpu()) GTEST_SKIP() << "does not involve CUDA";
  if (!is_permitted([] { return unshare(CLONE_NEWPID) == 0; })) {
    GTEST_SKIP() << "needs a PID namespace";
  }
  const auto prepare = [](int rank) {
    if (rank == 0) return;
    check_os(unshare(CLONE_NEWPID) == 0, "unshare");
    if (fork() != 0) _exit(wait(nullptr) > 0 ? 0 : 1);
    check_os(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "prctl");
  };
  Job job({2, {{"UB_TIMEOUT", "1h"}}, prepare}, [](Rank &rank) {
    Trial trial({rank}, {});
    if (rank.id() == 1) _exit(0);
    EXPECT_TRUE(mentions(report_of_a_lone_call(trial), {"rank 1 has exited"}));
  });
  const Ending survivor = job.wait().front();
  EXPECT_TRUE(is_rank_program() || survivor.passed()) << survivor;
}

}  // namespace
}  // namespace te_overlap::test
