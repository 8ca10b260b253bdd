// A peer that dies, stops, comes late or skips a call: the others get an error, never wrong data.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <sstream>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/nccl_group.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

enum class How { kKilled, kStopped, kLate, kSkips };

// A GPU's victim can only be caught between queueing a call and its end.
enum class When { kBeforeTheCall, kAtTheFirstGemm, kAtTheResult };

constexpr int kGoodCalls = 2;

struct Fault {
  How how = How::kKilled;
  When when = When::kBeforeTheCall;
  Op op = Op::kRingAg;
  int ranks = 3;
  int victim = 0;
  bool aborts = false;
  bool graph = false;
  bool never_calls_again = false;
  bool nccl = false;
  bool fused = false;
  bool sockets = true;
  bool one_host = true;
  const char *connections = "1";

  [[nodiscard]] int signal() const { return how == How::kKilled ? SIGKILL : SIGSTOP; }
  [[nodiscard]] bool victim_lives() const { return how == How::kLate || how == How::kSkips; }
  [[nodiscard]] Case spec() const { return {.op = op, .b_copy = op == Op::kRingAg}; }

  [[nodiscard]] std::string describe() const {
    std::ostringstream text;
    text << spec().describe() << ": victim " << victim << " of " << ranks << ", phase "
         << static_cast<int>(when) << ", " << connections << " connections"
         << (aborts ? ", abort mode" : "") << (graph ? ", in a graph" : "")
         << (never_calls_again ? ", no later call" : "") << (nccl ? ", on NCCL" : "")
         << (fused ? ", fused" : "") << (sockets ? "" : ", without sockets")
         << (one_host ? "" : ", on separate hosts");
    return text.str();
  }
};

// Has the host device's rank raise `signal` when it first touches `operand`, deep inside a call.
void raise_on_touching(const Rank &rank, const Operand &operand, int signal) {
  static std::pair<const Rank *, int> fate;
  fate = {&rank, signal};
  check_os(std::signal(SIGSEGV, [](int) { fate.first->raise(fate.second); }) != SIG_ERR, "signal");
  const size_t into_page = reinterpret_cast<uintptr_t>(operand.data()) % getpagesize();
  check_os(mprotect(operand.data() - into_page, operand.bytes() + into_page, PROT_NONE) == 0,
           "mprotect");
}

const char *operand_at(const Fault &fault) {
  if (fault.op == Op::kExternalAg) return "buffer";
  if (fault.when == When::kAtTheFirstGemm) return "A";
  if (fault.op == Op::kRingAg) return "B_copy";
  return fault.spec().is_bulk() ? "buffer" : "rs_output";
}

void succumb(const Rank &rank, Trial &trial, const Fault &fault) {
  if (fault.when != When::kBeforeTheCall && on_gpu()) {
    trial.step();
  } else if (fault.when != When::kBeforeTheCall) {
    trial.fill();
    raise_on_touching(rank, trial.operand(operand_at(fault)), fault.signal());
    trial.invoke();
  }
  rank.raise(fault.signal());
}

// Calls until there is an error. `answered` more calls may yet succeed.
void run_into_the_fault(Trial &trial, int answered, bool aborts) {
  std::string error;
  for (int call = 0; call < 2 && error.empty(); ++call) {
    error = error_of([&] { trial.step(); });
    const size_t nan = trial.expect_right_or_nan();
    if (!error.empty()) break;
    EXPECT_TRUE(nan > 0 || call < answered) << "a call that no peer answered looks valid";
    EXPECT_TRUE(nan == 0 || !aborts) << "a failed call's output was released in abort mode";
  }
  // A graph cannot throw, but the call after it must, and so must every later one.
  const std::string later = error_of([&] {
    trial.fill();
    trial.invoke();
  });
  EXPECT_TRUE(mentions(later, {"rank"}));
  Rank::note(error.empty() ? later : error);
}

void play(Rank &rank, const Fault &fault) {
  const Schedule schedule = {.calls = kGoodCalls + 3,
                             .replay = fault.graph ? Replay::kAll : Replay::kNone};
  if (!fault.sockets) leave_the_network();
  warm_up(rank);
  // NCCL loads its kernels with its first communicator, which a sanitizer makes take a minute.
  if (fault.nccl) const NcclGroup first({rank});
  Trial trial({rank}, fault.spec(), schedule);
  Trial next({rank}, {.op = Op::kRingRs}, schedule);
  for (int call = 0; call < kGoodCalls; ++call) {
    trial.step();
    next.step();
  }
  trial.expect_exact();
  rank.barrier();

  std::vector<int> living = rank.everyone();
  if (!fault.victim_lives()) std::erase(living, fault.victim);
  const bool victim = rank.id() == fault.victim;
  if (victim && !fault.victim_lives()) succumb(rank, trial, fault);
  if (fault.never_calls_again) {
    trial.step();
    for (;;) pause();
  }
  if (victim && fault.how == How::kLate) {
    // It comes after the others have given up, and must not take what they left for their data.
    if (fault.aborts) {
      rank.outlive((fault.victim + 1) % fault.ranks);
    } else {
      rank.barrier();
    }
    run_into_the_fault(trial, 1, fault.aborts);
  } else {
    run_into_the_fault(victim ? next : trial, fault.when == When::kBeforeTheCall ? 0 : 1,
                       fault.aborts);
    if (fault.how == How::kLate && !fault.aborts) rank.barrier();
  }
  if (fault.aborts) return;
  // The whole group has failed, and nobody leaves before the others have said whom they blame.
  EXPECT_TRUE(refused([&] { (victim ? trial : next).invoke(); }, {"rank"}));
  rank.barrier(living);
}

void judge_endings(const Fault &fault, const std::vector<Ending> &endings) {
  SCOPED_TRACE(fault.describe());
  std::string reports;
  for (const Ending &ending : endings) {
    const bool victim = ending.rank == fault.victim;
    if (victim && !fault.victim_lives()) {
      EXPECT_TRUE(ending.signal == SIGKILL && !ending.late) << ending;
      continue;
    }
    // A peer that is known to be dead may also be refused before a call is queued.
    const bool may_throw = !fault.aborts || fault.how == How::kKilled || victim;
    const bool aborted = fault.aborts && ending.signal == SIGABRT && ending.failures == 0;
    EXPECT_TRUE(aborted || (may_throw && ending.passed())) << ending;
    if (aborted) {
      const std::string own_report = " rank " + std::to_string(ending.rank) + " of ";
      EXPECT_TRUE(mentions(ending.log, {own_report, ". Aborting.\n"}));
    }
    // A call on the host device returns only when its waits have, so it cannot outrun the watchdog.
    EXPECT_TRUE(aborted || !fault.aborts || victim || on_gpu()) << ending;
    if (!victim) reports += ending.log;
  }
  // A rank that skips a call is itself waiting, and may be the first to say so.
  const std::string blame = fault.how == How::kKilled  ? " has exited"
                            : fault.how == How::kSkips ? ""
                                                       : " has not answered";
  EXPECT_TRUE(mentions(reports, {" of " + std::to_string(fault.ranks) + " (host ", "), object ",
                                 ", call ", "rank " + std::to_string(fault.victim) + blame}));
}

// Runs them all at once, since most of their time is waiting.
void suffer(const std::vector<Fault> &faults) {
  std::list<Job> jobs;
  for (const Fault &fault : faults) {
    // A dead peer is to be noticed long before the timeout, which here is past the deadline.
    Environment environment = {
        {"UB_TIMEOUT", fault.how == How::kKilled ? "1h" : short_timeout()},
        {"TE_OVERLAP_ON_FAILURE", fault.aborts ? "" : "nan"},  // The default is to abort.
        {kHostAsGpu, fault.aborts ? "1" : "0"},
        {"TE_OVERLAP_BACKEND", fault.nccl ? "nccl" : "userbuffers"},
        {kSeparateHosts, fault.one_host ? "0" : "1"},
        {kConnections, fault.connections}};
    if (fault.fused) environment["TE_OVERLAP_GEMM"] = "fused";
    jobs.emplace_back(Launch{fault.ranks, environment, prepare_for_nccl},
                      [&](Rank &rank) { play(rank, fault); });
  }
  auto job = jobs.begin();
  for (const Fault &fault : faults) judge_endings(fault, job++->wait());
}

// The host device takes every operation at every phase in NaN mode, and two in abort mode. A GPU
// takes both modes, eager and in a graph, and rotates through the rest.
std::vector<Fault> faults_where_a_peer(How how) {
  const bool has_phases = !Fault{.how = how}.victim_lives();
  std::vector<Fault> faults;
  if (on_gpu()) {
    for (int i = 0; i < 4; ++i) {
      const int turn = i + static_cast<int>(how);
      const bool aborts = i % 2 == 1;
      const int ranks = how == How::kLate && !aborts ? 3 : 2;
      faults.push_back(
          {.how = how,
           .when = has_phases && turn % 3 == 0 ? When::kAtTheFirstGemm : When::kBeforeTheCall,
           .op = kEveryOp.at((i + 5 * static_cast<size_t>(how) / 2) % 5),
           .ranks = ranks,
           .victim = turn / 2 % ranks,
           .aborts = aborts,
           .graph = i >= 2,
           .connections = turn % 4 == 0 ? "8" : "1"});
    }
    return faults;
  }
  for (const Op op : kEveryOp) {
    for (const When when : {When::kBeforeTheCall, When::kAtTheFirstGemm, When::kAtTheResult}) {
      if (!has_phases && when != When::kBeforeTheCall) continue;
      const auto turn = static_cast<int>(op) + static_cast<int>(when);
      faults.push_back({.how = how,
                        .when = when,
                        .op = op,
                        .victim = turn % 3,
                        .connections = turn % 2 == 0 ? "8" : "1"});
    }
  }
  faults.push_back({.how = how, .op = Op::kRingAg, .victim = 1, .aborts = true});
  faults.push_back({.how = how, .op = Op::kBulkRs, .ranks = 2, .aborts = true});
  return faults;
}

TEST(PeerFault, Killed) { suffer(faults_where_a_peer(How::kKilled)); }

TEST(PeerFault, Stopped) { suffer(faults_where_a_peer(How::kStopped)); }

TEST(PeerFault, LaterThanTheTimeout) { suffer(faults_where_a_peer(How::kLate)); }

TEST(PeerFault, SkipsACall) { suffer(faults_where_a_peer(How::kSkips)); }

// The kernel gives up its wait, and the streams' waits are the watchdog's as ever.
TEST(PeerFault, WithTheFusedGemm) {
  if (!has_fused_gemm()) GTEST_SKIP() << "needs compute capability 9.0";
  suffer({{.how = How::kKilled, .op = Op::kRingAg, .ranks = 2, .fused = true},
          {.how = How::kLate, .op = Op::kRingRs, .victim = 1, .fused = true},
          {.how = How::kStopped, .op = Op::kRingAg, .ranks = 2, .aborts = true, .fused = true},
          {.how = How::kStopped,
           .op = Op::kRingRs,
           .ranks = 2,
           .victim = 1,
           .aborts = true,
           .fused = true}});
}

TEST(PeerFault, TheCallerNeverCallsAgain) {
  if (!on_gpu())
    GTEST_SKIP() << "on the host device the failing call itself does not return normally";
  suffer({{.how = How::kStopped,
           .ranks = 2,
           .aborts = true,
           .graph = true,
           .never_calls_again = true}});
}

TEST(PeerFault, OnNccl) {
  if (!on_gpu()) GTEST_SKIP() << "the host device has only a stand-in for NCCL";
  suffer({{.how = How::kKilled, .op = Op::kRingRs, .ranks = 2, .nccl = true},
          {.how = How::kKilled, .op = Op::kRingAg, .ranks = 2, .aborts = true, .nccl = true},
          {.how = How::kStopped, .op = Op::kBulkAg, .ranks = 2, .nccl = true, .connections = "8"}});
}

// The watchdog cannot read the flags then, as in a group that spans hosts.
TEST(PeerFault, WithoutSockets) {
  if (!on_gpu()) GTEST_SKIP() << "the host device shares by socket alone";
  if (!can_leave_the_network()) GTEST_SKIP() << "needs a network namespace";
  suffer({{.how = How::kStopped, .ranks = 2, .aborts = true, .sockets = false}});
}

// The waits are on GPU memory, and no rank sees another's page. The late rank must still learn that
// what the others have left is garbage.
TEST(PeerFault, OnSeparateHosts) {
  std::vector<Fault> faults = {{.how = How::kLate, .op = Op::kBulkRs, .one_host = false}};
  if (!on_gpu()) {
    faults.push_back({.how = How::kLate, .op = Op::kRingAg, .victim = 1, .one_host = false});
    faults.push_back({.how = How::kKilled, .op = Op::kRingRs, .one_host = false});
    faults.push_back({.how = How::kStopped, .aborts = true, .one_host = false});
  }
  suffer(faults);
}

TEST(PeerFault, TheHostDeviceThrowsInEveryMode) {
  if (on_gpu()) GTEST_SKIP() << "is about the host device";
  for (const char *mode : {"", "abort"}) {
    const Environment environment = {{"TE_OVERLAP_ON_FAILURE", mode}, {kHostAsGpu, ""}};
    const Fault fault = {.how = How::kKilled, .ranks = 2};
    judge_endings(fault, Job({2, environment}, [&](Rank &rank) { play(rank, fault); }).wait());
  }
}

// Their signals are the same flags, so only the call's signature tells them apart.
TEST(PeerFault, RanksCallDifferentOperationsOnOneObject) {
  launch({2, {{"UB_TIMEOUT", short_timeout()}, {"TE_OVERLAP_ON_FAILURE", "nan"}}}, [](Rank &rank) {
    warm_up(rank);
    Trial trial({rank}, {.op = rank.id() == 0 ? Op::kBulkRs : Op::kPipelineRs}, {.calls = 3});
    run_into_the_fault(trial, 0, false);
    rank.barrier();
  });
}

}  // namespace
}  // namespace te_overlap::test
