// The benchmark's worker for single calls. It runs whichever implementation of TE's interfaces the
// dynamic linker gives it, and only takes samples: `te-overlap bench` decides what to measure.
//
// Each request is a line, and gets a JSON object in reply. After an error the worker exits.
//
//   start RANK WORKERS             first; takes GPU RANK, wrapping round if need be
//   model-link WORDS | real-link   second; a model may be replaced between rows
//   shape SUITE OP RANKS DTYPE TOKENS M K LAYOUT
//                                  makes the operands
//   open RANK METHOD SMS CGA MARGIN SPLITS AGGREGATE
//                                  constructs one more object for them, and times that
//   prepare WAY INDEX MODE         runs a way and says what it did; captures it in `graph` mode
//   rested WAY INDEX COUNT IDLE_US takes samples of a prepared way
//   result                         makes one call, and samples what it has computed
//   close                          destroys all objects
//   memory                         reports the GPU's memory in use
//
// A WAY is `gemm` or `link` alone, `serial` for one after the other, or the overlapped `call`. Its
// INDEX picks one of stock TE's objects, or one of te-overlap's schedules. 0 is the planner's.
#include <sys/prctl.h>
#include <te_overlap/te_overlap.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "channel.h"
#include "interfaces.h"
#include "link.h"
#include "stock_peers.h"
#include "stopwatch.h"
#include "symbol.h"

namespace bench {
namespace {

template <typename Value>
Value next(std::istream &request) {
  Value value{};
  if (!(request >> value)) throw std::runtime_error("a request lacks a value");
  return value;
}

template <typename Value>
Value next_of(std::istream &request, const std::map<std::string, Value> &choices) {
  const auto word = next<std::string>(request);
  const auto choice = choices.find(word);
  if (choice == choices.end()) throw std::runtime_error("unknown word in a request: " + word);
  return choice->second;
}

Suite next_suite(std::istream &request) {
  return next_of<Suite>(request, {{"ring", Suite::kRing},
                                  {"pipeline", Suite::kPipeline},
                                  {"bulk", Suite::kBulk},
                                  {"comm-gemm", Suite::kCommGemm},
                                  {"c", Suite::kC}});
}

// What te-overlap exports. All are null under stock TE, and the last two with real peers.
struct Exports {
  decltype(&nvte_overlap_version) version =
      find<decltype(nvte_overlap_version)>(RTLD_DEFAULT, "nvte_overlap_version");
  decltype(&nvte_overlap_calls) calls =
      find<decltype(nvte_overlap_calls)>(RTLD_DEFAULT, "nvte_overlap_calls");
  void (*force)(size_t) = find<void(size_t)>(RTLD_DEFAULT, "nvte_overlap_mirror_force");
  const char *(*plan)() = find<const char *()>(RTLD_DEFAULT, "nvte_overlap_mirror_plan");
};

// The file that the overlap classes come from.
const char *library_of_classes() {
  Dl_info info{};
  const void *destructor = dlsym(RTLD_DEFAULT, "_ZN18transformer_engine15CommOverlapCoreD2Ev");
  return dladdr(destructor, &info) != 0 ? info.dli_fname : nullptr;
}

class Worker {
 public:
  explicit Worker(Channel &channel) : channel_(channel) {}

  Reply serve(std::istream &request) {
    using Handler = Reply (Worker::*)(std::istream &);
    const auto handler = next_of<Handler>(request, {{"start", &Worker::start},
                                                    {"model-link", &Worker::model_link},
                                                    {"real-link", &Worker::real_link},
                                                    {"shape", &Worker::shape},
                                                    {"open", &Worker::open},
                                                    {"prepare", &Worker::prepare},
                                                    {"rested", &Worker::rested},
                                                    {"result", &Worker::result},
                                                    {"close", &Worker::close},
                                                    {"memory", &Worker::memory}});
    return (this->*handler)(request);
  }

 private:
  enum class Way { kGemm, kLink, kSerial, kCall };
  using Key = std::pair<Way, size_t>;

  static Key next_way(std::istream &request) {
    const std::map<std::string, Way> ways{
        {"gemm", Way::kGemm}, {"link", Way::kLink}, {"serial", Way::kSerial}, {"call", Way::kCall}};
    return {next_of(request, ways), next<size_t>(request)};
  }

  [[nodiscard]] bool stock() const { return exports_.version == nullptr; }
  [[nodiscard]] size_t counted() const { return stock() ? 0 : exports_.calls(); }

  Reply start(std::istream &request) {
    rank_ = next<size_t>(request);
    workers_ = next<size_t>(request);
    int gpus = 0;
    check(cudaGetDeviceCount(&gpus), "looking for a GPU");
    const int device = static_cast<int>(rank_) % gpus;
    cudaDeviceProp properties{};
    check(cudaSetDevice(device), "taking a GPU");
    check(cudaGetDeviceProperties(&properties, device), "describing the GPU");
    seed_noise(rank_);
    stopwatch_.emplace(&channel_, workers_);
    hold_nvml();
    if (stock() && workers_ > static_cast<size_t>(gpus)) stock_peers::claim_peer_access();
    return Reply()
        .text("card", properties.name)
        .count("gpus", static_cast<size_t>(gpus))
        .count("sms", static_cast<size_t>(properties.multiProcessorCount))
        .text("library", library_of_classes())
        .text("version", stock() ? nullptr : exports_.version());
  }

  Reply model_link(std::istream &request) {
    if (!stock() && exports_.force == nullptr) {
      throw std::runtime_error("a modelled link needs libte_overlap_mirror.so");
    }
    make_up_peers_ = stock();
    return Reply().number("copy_gbps", link_.model(stopwatch_.value(), request));
  }

  Reply real_link(std::istream & /*request*/) {
    return Reply().number("copy_gbps",
                          link_.connect(stopwatch_.value(), channel_, rank_, workers_));
  }

  Reply shape(std::istream &request) {
    const Shape shape{
        next_suite(request),
        next_of<Op>(request, {{"AG", Op::kGather}, {"RS", Op::kScatter}, {"AR", Op::kReduce}}),
        next<size_t>(request),
        next_of<Format>(request, {{"bf16", Format::kBf16},
                                  {"fp16", Format::kFp16},
                                  {"fp8", Format::kFp8},
                                  {"fp8-block", Format::kBlockFp8}}),
        next<size_t>(request),
        next<size_t>(request),
        next<size_t>(request),
        next_of<Layout>(request, {{"TN", Layout::kTN}, {"NN", Layout::kNN}, {"NT", Layout::kNT}})};
    prepared_.clear();
    operands_.emplace(shape, storage_);
    if (make_up_peers_ && objects_.empty()) stock_peers::make_up(shape.ranks, shape.buffer_bytes());
    return {};
  }

  Reply open(std::istream &request) {
    // Real ranks all get the same request, and each is itself.
    const auto asked = next<size_t>(request);
    const int rank = static_cast<int>(workers_ > 1 ? rank_ : asked);
    const Options options{next_suite(request), next<int>(request), next<int>(request),
                          next<bool>(request), next<int>(request), next<bool>(request)};
    Operands &operands = operands_.value();
    const Shape &shape = operands.shape;
    if (shape.suite == Suite::kCommGemm || shape.suite == Suite::kC) {
      objects_.push_back((shape.suite == Suite::kC ? open_c : open_comm_gemm)(operands, rank));
      // Its first call allocates the buffer.
      stopwatch_.value().run(work_of({Way::kCall, 0}));
      fill_mirror_buffer(shape.moved());
      return {};
    }

    channel_.barrier();
    const Clock::time_point before = Clock::now();
    objects_.push_back(open_class(operands, rank, options, channel_));
    const std::chrono::duration<double, std::micro> constructing = Clock::now() - before;
    const TensorWrapper &buffer = *objects_.back().buffer;
    fill_with_noise(buffer.dptr(), buffer.numel() * buffer.element_size(), shape.moved());
    if (make_up_peers_) {
      using stock_peers::Ring;
      const Ring gather = options.aggregate ? Ring::kAggregatedGather : Ring::kGather;
      stock_peers::adopt(buffer.dptr(), shape.buffer_bytes(),
                         shape.gathers() ? gather : Ring::kScatter);
    }
    return Reply().numbers("cpu_us", {constructing.count()});
  }

  Work work_of(Key key) {
    return [this, way = key.first, index = key.second](cudaStream_t stream) {
      Operands &operands = operands_.value();
      const Shape &shape = operands.shape;
      const size_t slot_bytes = shape.buffer_bytes() / shape.ranks;
      switch (way) {
        case Way::kGemm:
          return operands.gemm(stream);
        case Way::kLink:
          for (size_t i = 0; i < shape.slots_sent(); i++) link_.transfer(slot_bytes, {}, stream);
          return;
        case Way::kSerial:
          if (!shape.gathers()) operands.gemm(stream);
          link_.transfer(shape.slots_sent() * slot_bytes, {1, /*late=*/true}, stream);
          if (shape.gathers()) operands.gemm(stream);
          return;
        case Way::kCall:
          if (exports_.force != nullptr) exports_.force(index);
          return objects_.at(stock() ? index : 0).call(stream);
      }
    };
  }

  Reply prepare(std::istream &request) {
    const Key key = next_way(request);
    const bool in_graph = next_of<bool>(request, {{"eager", false}, {"graph", true}});
    Stopwatch &stopwatch = stopwatch_.value();
    const Work work = work_of(key);
    // The first run loads kernels, and te-overlap orders its steps for that.
    stopwatch.run(work);
    const size_t counted_before = counted();
    const size_t paced_before = stock_peers::paced_copies();
    prepared_[key] = in_graph ? stopwatch.capture(work) : work;
    stopwatch.run(prepared_[key]);
    Reply reply;
    reply.count("counted", counted() - counted_before)
        .count("paced", stock_peers::paced_copies() - paced_before);
    if (key.first == Way::kLink) {
      const Shape &shape = operands_.value().shape;
      reply.count("copies", shape.slots_sent())
          .count("sent_bytes", shape.slots_sent() * shape.buffer_bytes() / shape.ranks);
    }
    if (key.first == Way::kCall && exports_.plan != nullptr) reply.json("plan", exports_.plan());
    return reply;
  }

  Reply rested(std::istream &request) {
    const Work &work = prepared_.at(next_way(request));
    const auto count = next<size_t>(request);
    const std::chrono::microseconds idle(next<size_t>(request));
    const Samples samples = stopwatch_.value().rested(work, count, idle);
    return Reply().numbers("gpu_us", samples.gpu_us).numbers("cpu_us", samples.cpu_us);
  }

  Reply result(std::istream & /*request*/) {
    stopwatch_.value().run(work_of({Way::kCall, 0}));
    const Operands &operands = operands_.value();
    const Shape &shape = operands.shape;
    if (shape.suite != Suite::kBulk) {
      const TensorWrapper &output = shape.gathers() ? operands.d : operands.scattered;
      return Reply().numbers("values", spot_values(output.dptr(), output.numel(), shape.output()));
    }
    // A bulk all-gather fills the buffer, and a bulk reduce-scatter the rank's own slot.
    const size_t bytes = shape.buffer_bytes() / (shape.gathers() ? 1 : shape.ranks);
    const char *start = static_cast<const char *>(objects_.at(0).buffer->dptr()) +
                        (shape.gathers() ? 0 : rank_ * bytes);
    const size_t count = bytes / element_bytes(shape.moved());
    return Reply().numbers("values", spot_values(start, count, shape.moved()));
  }

  // Stock TE's first destructor frees the buffers of all its objects, so they go together.
  Reply close(std::istream & /*request*/) {
    check(cudaDeviceSynchronize(), "finishing");
    prepared_.clear();
    objects_.clear();
    return {};
  }

  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): all handlers have one type
  Reply memory(std::istream & /*request*/) {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the memory in use");
    return Reply().count("used_bytes", total - free);
  }

  Channel &channel_;
  Exports exports_;
  size_t rank_ = 0;
  size_t workers_ = 1;
  bool make_up_peers_ = false;
  Link &link_ = Link::get();
  Storage storage_;
  std::optional<Stopwatch> stopwatch_;
  std::optional<Operands> operands_;
  std::vector<Overlap> objects_;
  std::map<Key, Work> prepared_;
};

// Serves requests until stdin ends or one fails. It exits without running destructors, which would
// wait for a stream that may still be held.
[[noreturn]] void serve_and_exit() {
  // A worker that waits for its GPU never sees stdin end, and would keep the card busy.
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // NOLINT(cppcoreguidelines-pro-type-vararg)
  Channel channel;
  Worker worker(channel);
  try {
    for (std::string line; std::getline(std::cin, line);) {
      std::istringstream request(line);
      channel.send(worker.serve(request));
    }
  } catch (const std::exception &error) {
    channel.send(Reply().text("error", error.what()));
    std::_Exit(EXIT_FAILURE);
  }
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace
}  // namespace bench

int main() {
  try {
    bench::serve_and_exit();
  } catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
