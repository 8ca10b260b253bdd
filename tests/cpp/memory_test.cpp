// Leaks, many objects and huge ones. On a GPU these read or fill its memory, so they run alone.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"
#include "harness/usage.h"

namespace te_overlap::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Ranks may share a GPU, so all of them stand still for the reading.
Usage settled_usage(Rank &rank) {
  rank.barrier();
  const Usage usage = Usage::now();
  rank.barrier();
  return usage;
}

TEST(Memory, TwentyCyclesOfCreateAndDestroyLeaveNothing) {
  launch({.ranks = 2}, [](Rank &rank) {
    const auto cycle = [&](size_t number) {
      const Object large = make_object({rank}, Op::kRingRs, {2048, 2048}, kBf16);
      check(rank, {.op = kEveryOp.at(number % kEveryOp.size())});
    };
    // CUDA and cuBLAS load each kernel at its first use, and keep it.
    for (size_t number = 0; number < kEveryOp.size(); ++number) cycle(number);
    const Usage before = settled_usage(rank);
    for (size_t number = 0; number < 20; ++number) cycle(number);
    const Usage after = settled_usage(rank);
    EXPECT_EQ(after.descriptors, before.descriptors);
    EXPECT_EQ(after.threads, before.threads);
    EXPECT_LE(after.device_bytes - before.device_bytes, on_gpu() ? 16 * kMiB : 0);
    EXPECT_LE(after.heap_bytes - before.heap_bytes, on_gpu() ? 8 * kMiB : kMiB / 16);
  });
}

// Callbacks stand in for set-up time, which a test must not measure.
TEST(Memory, TwoHundredObjectsCostTwiceWhatAHundredDo) {
  launch({.ranks = 2}, [](Rank &rank) {
    int phases = 0;
    const Group group = {.rank = rank, .at_phase = [&] { ++phases; }};
    const auto spec = [](size_t number) { return Case{.op = kEveryOp.at(number % 5)}; };
    std::vector<Object> objects;
    const auto add_hundred = [&] {
      phases = 0;
      for (int i = 0; i < 100; ++i) objects.push_back(make_object(group, spec(objects.size())));
      return std::pair{settled_usage(rank), phases};
    };
    const Usage none = settled_usage(rank);
    const auto [hundred, first_phases] = add_hundred();
    const auto [all, second_phases] = add_hundred();
    EXPECT_LE(second_phases, first_phases);
    for (const auto &[what, slack] : {std::pair{&Usage::descriptors, int64_t{0}},
                                      {&Usage::threads, 0},
                                      {&Usage::heap_bytes, 4 * kMiB},
                                      {&Usage::device_bytes, on_gpu() ? 64 * kMiB : 0}}) {
      EXPECT_LE(all.*what - hundred.*what, (hundred.*what - none.*what) * 5 / 4 + slack);
    }
    EXPECT_GT(all.device_bytes, hundred.device_bytes);
    for (size_t number = 0; number < objects.size(); ++number) {
      Trial({rank}, spec(number), {.calls = 1}, objects[number]).finish();
    }
  });
}

// Leaves one rank, and only one, unable to have a buffer of the returned size.
size_t starve_one_rank(Rank &rank, std::vector<Memory> &hoard) {
  if (!on_gpu()) {
    // The host device's buffers are files.
    const rlimit limit{32 * kMiB, 32 * kMiB};
    if (rank.id() == 1) {
      check_os(std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR, "signal");
      check_os(setrlimit(RLIMIT_FSIZE, &limit) == 0, "setrlimit");
    }
    return 64 * kMiB;
  }
  // If the ranks share a GPU, one such buffer fits and two do not.
  int gpus = 0;
  size_t free = 0;
  size_t total = 0;
  check_cuda(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  if (gpus > 1 && rank.id() == 1) hoard.push_back(allocate(total / 2));
  return total / (1024 * kMiB) * 11 / 20 * 1024 * kMiB;
}

TEST(Memory, OneRankRunsOutInSetUpAndAllLearnTheSize) {
  launch({.ranks = 2}, [](Rank &rank) {
    std::vector<Memory> hoard;
    const size_t bytes = starve_one_rank(rank, hoard);
    // The size in the report includes room for block scales, to pack them, and for signals.
    const std::string leading_digits = " " + std::to_string(bytes + bytes / 32 + kMiB).substr(0, 3);
    rank.barrier();
    EXPECT_TRUE(refused(
        [&] {
          make_object({rank}, Op::kRingAg, {bytes / 4096, 4096}, DType::kByte);
        },
        {"out of memory", "bytes", leading_digits}));
    check(rank, {});
  });
}

// The buffer is 4.3 GiB, so its second slot starts past 2 GiB and ends past 4 GiB.
TEST(Memory, BuffersPastTwoAndFourGiB) {
  if (!on_gpu()) GTEST_SKIP() << "takes over 20 GiB";
  launch({.ranks = 2}, [](Rank &rank) {
    for (const Op op : kEveryOp) {
      Case spec = {.op = op, .rows = 61, .m = 16, .k = 16, .repeat = 1152};
      (spec.gathers() ? spec.k : spec.m) = 16384;
      // With a long k cuBLAS may sum parts of D in D's own type.
      if (spec.gathers()) spec.output = kFp32;
      spec.jax_operands = spec.reduces_gemm();
      check(rank, spec, {.calls = 1});
    }
  });
}

}  // namespace
}  // namespace te_overlap::test
