// What callers assume about streams and graphs.
#include <gtest/gtest.h>

#include <utility>

#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check_cuda(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status == cudaStreamCaptureStatusActive;
}

TEST(Streams, ACollectiveFollowsPyTorchsCopyOnItsCommunicationStream) {
  if (!on_gpu()) GTEST_SKIP() << "on the host device the copy has finished when it returns";
  on_ranks({3}, [](Rank &rank) {
    for (const Op op : {Op::kBulkAg, Op::kBulkRs, Op::kExternalAg}) {
      check(rank, {.op = op, .late_copy = true});
    }
  });
}

TEST(Streams, ExternalAllGatherTakesAnotherObjectsStreamsOrOneOfThemTwice) {
  on_ranks({2, 3}, [](Rank &rank) {
    for (const unsigned seed : {0, 1}) {
      check(rank, {.op = Op::kExternalAg, .type = kE4m3, .seed = seed},
            {.calls = 8, .slow_rank = true});
    }
  });
}

TEST(Streams, RingAllGatherForksTheStreamsThatPyTorchBorrows) {
  if (!has_graphs()) GTEST_SKIP() << "needs CUDA graphs";
  on_ranks({1, 2, 4}, [](Rank &rank) {
    Trial trial({rank}, {}, {.calls = 1});
    Graph graph([&] {
      trial.fill();
      trial.invoke();
      EXPECT_TRUE(is_capturing(as_ring(trial.object())._stream_send.at(0)));
      EXPECT_TRUE(is_capturing(as_ring(trial.object())._stream_recv));
    });
    graph.replay();
    trial.collect();
    trial.expect_exact();
  });
}

TEST(Streams, EachOperationCapturedAloneReplaysAHundredTimesAmongEagerCalls) {
  if (!has_graphs()) GTEST_SKIP() << "needs CUDA graphs";
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : kEveryOp) check(rank, {.op = op}, {.calls = 200, .replay = Replay::kMixed});
  });
}

TEST(Streams, OneRankReplaysWhileAnotherCallsEagerly) {
  if (!has_graphs()) GTEST_SKIP() << "needs CUDA graphs";
  on_ranks({2}, [](Rank &rank) {
    for (const Op op : kEveryOp) {
      check(rank, {.op = op}, {.replay = rank.id() == 0 ? Replay::kAll : Replay::kNone});
    }
  });
}

// It is PyTorch's current stream unless the job picks another.
TEST(Streams, TheLegacyDefaultStream) {
  if (!on_gpu()) GTEST_SKIP() << "on the host device every test passes a null stream";
  on_ranks({2}, [](Rank &rank) {
    cudaStream_t usual = std::exchange(main_stream(), nullptr);
    for (const Op op : kEveryOp) {
      check(rank, {.op = op}, {.calls = 8, .replay = Replay::kNone, .slow_rank = true});
    }
    main_stream() = usual;
  });
}

}  // namespace
}  // namespace te_overlap::test
