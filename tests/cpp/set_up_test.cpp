// Set-up succeeds on all ranks or fails on all.
#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <thread>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/nccl_group.h"
#include "harness/trial.h"
#include "harness/usage.h"

namespace te_overlap::test {
namespace {

// The first object also sets up the group, so the second takes another path.
std::pair<Object, Object> make_two(const Group &group) {
  Object first = make_object(group, {.op = Op::kRingAg});
  return {std::move(first), make_object(group, {.op = Op::kPipelineRs})};
}

int count_phases(Rank &rank) {
  int phases = 0;
  make_two({.rank = rank, .at_phase = [&] { ++phases; }});
  return phases;
}

// A group in which `action` happens at one phase of set-up.
Group interrupted(Rank &rank, int phase, const std::function<void()> &action) {
  return {.rank = rank, .at_phase = [=]() mutable {
            if (phase-- == 0) action();
          }};
}

TEST(SetUp, RanksThatDisagreeAllGetTheSameErrorShowingTheDifference) {
  on_ranks({3}, [](Rank &rank) {
    const auto disagree = [&](const Case &most, const Case &last, const Words &words) {
      const std::string error =
          error_of([&] { make_object({rank}, rank.id() == 2 ? last : most); });
      EXPECT_TRUE(mentions(error, words));
      const size_t mine = std::hash<std::string>()(error);
      std::vector<size_t> all(rank.size());
      rank.all_gather(rank.everyone(), &mine, sizeof(mine), all.data());
      EXPECT_EQ(all, std::vector(all.size(), mine)) << error;
    };
    // Without a live group, then with one.
    std::vector<Object> alive;
    for (int round = 0; round < 2; ++round) {
      disagree({.k = 56}, {.k = 72}, {"rank 2", "56", "72"});
      disagree({.rows = 8, .k = 64}, {.rows = 16, .k = 32}, {"24", "48"});
      disagree({.type = kBf16}, {.type = kFp16}, {"bf16", "fp16"});
      disagree({.op = Op::kRingAg, .k = 64}, {.op = Op::kRingRs}, {"rank 2"});
      disagree({.op = Op::kRingAg}, {.op = Op::kBulkAg}, {"rank 2"});
      disagree({.op = Op::kPipelineRs, .options = {.num_splits = 5}},
               {.op = Op::kPipelineRs, .options = {.num_splits = 7}}, {"num_splits", "5", "7"});
      disagree({.op = Op::kBulkAg}, {.op = Op::kBulkAg, .options = {.num_splits = 0}},
               {"num_splits"});
      Trial trial({rank}, {});
      trial.finish();
      alive.push_back(trial.object());
    }
  });
}

TEST(SetUp, ABadOptionIsNamed) {
  on_ranks({3}, [](Rank &rank) {
    const auto with = [&](Op op, const Options &options) {
      return error_of([&] { make_object({rank}, {.op = op, .options = options}); });
    };
    EXPECT_TRUE(mentions(with(Op::kPipelineRs, {.num_splits = 0}), {"num_splits"}));
    for (const Op op : {Op::kRingAg, Op::kPipelineRs}) {
      EXPECT_TRUE(mentions(with(op, {.num_max_streams = 0}), {"num_max_streams"}));
      EXPECT_TRUE(mentions(with(op, {.comm_cga_size = 0}), {"comm_cga_size"}));
      EXPECT_TRUE(mentions(with(op, {.num_comm_sm = -4}), {"num_comm_sm", "-4"}));
      for (const int size : {2, 0, -1, 4}) {
        EXPECT_TRUE(refused([&] { make_object({rank, size}, op, {24, 8}, kBf16); }, {"tp_size"}));
      }
      EXPECT_TRUE(refused([&] { make_object({rank}, op, {25, 8}, kBf16); }, {"25", "3"}));
      EXPECT_TRUE(refused([&] { make_object({rank}, op, {24}, kBf16); }, {"dimension"}));
      const size_t huge = size_t{3} << 40;
      EXPECT_TRUE(refused([&] { make_object({rank}, op, {huge, huge}, kBf16); }, {}));
    }
    check(rank, {});
  });
}

TEST(SetUp, ACallbacksOwnExceptionReachesTheCallerAndNothingLeaks) {
  on_ranks({2}, [](Rank &rank) {
    struct Interruption {
      int phase;
    };
    const int phases = count_phases(rank);
    ASSERT_GT(phases, 0);
    const Usage before = Usage::now();
    for (int phase = 0; phase < phases; ++phase) {
      try {
        make_two(interrupted(rank, phase, [=] { throw Interruption{phase}; }));
        ADD_FAILURE() << "the exception at phase " << phase << " was lost";
      } catch (const Interruption &caught) {
        EXPECT_EQ(caught.phase, phase);
      }
    }
    const Usage after = Usage::now();
    EXPECT_EQ(after.descriptors, before.descriptors);
    EXPECT_EQ(after.threads, before.threads);
    if (!on_gpu()) {
      EXPECT_EQ(after.device_bytes, before.device_bytes);
    }
    check(rank, {});
  });
}

TEST(SetUp, ARankIsSlowAtEachPhase) {
  on_ranks({3}, [](Rank &rank) {
    const int phases = count_phases(rank);
    for (int phase = 0; phase < phases; ++phase) {
      const auto [ring, pipeline] = make_two(interrupted(rank, phase, [&] {
        if (rank.id() == phase / 2 % rank.size()) usleep(20'000);
      }));
      Trial({rank}, {.op = Op::kRingAg}, {.calls = 1}, ring).finish();
      Trial({rank}, {.op = Op::kPipelineRs}, {.calls = 1}, pipeline).finish();
    }
  });
}

// A survivor gets an error from a constructor or, if the victim saw those through, from a call.
void survive_set_up(Rank &rank, int victim, int phase, int signal) {
  const Group group = interrupted(rank, phase, [&] {
    if (rank.id() == victim) rank.raise(signal);
  });
  EXPECT_TRUE(refused(
      [&] {
        Trial trial({rank}, {}, {.calls = 2}, make_two(group).first);
        trial.step();
        EXPECT_GT(trial.expect_right_or_nan(), 0U);
        trial.step();
      },
      {"rank"}));
}

// A rank that is a program of its own sees no other launch's notes, and is told the count.
const char *const kPhasesVariable = "TE_OVERLAP_TEST_PHASES";

// The phases do not depend on the number of ranks.
std::string phases_of_set_up() {
  const std::vector<Ending> endings =
      launch({.ranks = 2}, [](Rank &rank) { Rank::note(std::to_string(count_phases(rank))); });
  const char *told = std::getenv(kPhasesVariable);
  return told != nullptr ? told : endings.front().notes().at(0);
}

void lose_a_rank_at_each_phase(int signal, const char *timeout) {
  const std::string counted = phases_of_set_up();
  const int phases = std::stoi(counted);
  const Environment environment = {
      {"UB_TIMEOUT", timeout}, {"TE_OVERLAP_ON_FAILURE", "nan"}, {kPhasesVariable, counted}};
  const int ranks = on_gpu() ? 2 : 3;
  // To the survivors, a rank lost just before a callback is one lost just after the one before,
  // but for the sockets in between. Contexts are dear, so a GPU takes one of the two.
  const int stride = on_gpu() ? 2 : 1;
  std::list<Job> jobs;
  const auto victim_at = [&](int phase) { return phase / 2 % ranks; };
  for (int phase = stride - 1; phase < phases; phase += stride) {
    jobs.emplace_back(Launch{ranks, environment},
                      [&](Rank &rank) { survive_set_up(rank, victim_at(phase), phase, signal); });
  }
  int phase = stride - 1;
  for (Job &job : jobs) {
    for (const Ending &ending : job.wait()) {
      const bool victim = ending.rank == victim_at(phase);
      EXPECT_TRUE(victim ? ending.signal == SIGKILL && !ending.late : ending.passed())
          << "phase " << phase << ", " << ending;
    }
    phase += stride;
  }
}

TEST(SetUp, ARankIsKilledAtEachPhase) { lose_a_rank_at_each_phase(SIGKILL, short_timeout()); }

TEST(SetUp, ARankIsStoppedAtEachPhase) { lose_a_rank_at_each_phase(SIGSTOP, short_timeout()); }

// A dying process closes its sockets before its exit can be seen. This widens the gap.
void die_slowly(Rank &rank) {
  for (const auto &entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    if (entry.is_socket(gone)) close(std::stoi(entry.path().filename()));
  }
  usleep(100'000);
  rank.raise(SIGKILL);
}

// The survivor must not go on to an all-gather, nor stay inside NCCL: neither need ever end.
TEST(SetUp, ADeathBetweenCallbacksIsReportedByTeOverlapItself) {
  struct Death {
    const char *backend;
    const char *first_contact;
    int phase;
  };
  constexpr std::array kDeaths = {
      Death{"userbuffers", "off", 1},      // Before the ranks meet on sockets.
      Death{"nccl", "off", 5},             // Before NCCL starts.
      Death{"nccl", "off", 7},             // Before its first messages.
      Death{"userbuffers", "always", 13},  // Before the first-contact check's calls.
  };
  std::list<Job> jobs;
  for (const Death &death : kDeaths) {
    const Environment environment = {{"TE_OVERLAP_BACKEND", death.backend},
                                     {"TE_OVERLAP_FIRST_CONTACT", death.first_contact}};
    jobs.emplace_back(Launch{2, environment, prepare_for_nccl}, [&](Rank &rank) {
      const Group group = interrupted(rank, death.phase, [&] {
        if (rank.id() == 0) return;
        // By then the survivor has seen it alive.
        usleep(500'000);
        die_slowly(rank);
      });
      EXPECT_TRUE(refused([&] { make_object(group, {}); }, {"rank 1 has exited"}));
    });
  }
  for (Job &job : jobs) {
    const Ending survivor = job.wait().front();
    EXPECT_TRUE(is_rank_program() || survivor.passed()) << survivor;
  }
}

TEST(SetUp, TwoJobsOfTwoGroupsStartTogether) {
  std::list<Job> jobs;
  for (const unsigned seed : {1, 2}) {
    jobs.emplace_back(Launch{.ranks = 4}, [&](Rank &rank) {
      for (const Op op : kEveryOp) check({rank, 2}, {.op = op, .seed = seed});
    });
  }
  for (Job &job : jobs) job.expect_success();
}

// Each rank sees one GPU as device 0, and the first rank has the last GPU.
TEST(SetUp, OneVisibleGpuAProcessInAnotherOrder) {
  if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
  std::vector<std::string> gpus;
  std::istringstream list(variable("CUDA_VISIBLE_DEVICES"));
  for (std::string gpu; std::getline(list, gpu, ',');) gpus.push_back(gpu);
  for (int i = 0, count = gpus.empty() ? count_gpus() : 0; i < count; ++i)
    gpus.push_back(std::to_string(i));
  const auto prepare = [&](int rank) {
    setenv("CUDA_VISIBLE_DEVICES", gpus.at(gpus.size() - 1 - rank % gpus.size()).c_str(), 1);
  };
  launch({.ranks = 2, .prepare = prepare}, [](Rank &rank) {
    for (const Op op : {Op::kRingAg, Op::kBulkRs}) check(rank, {.op = op});
  });
}

}  // namespace
}  // namespace te_overlap::test
