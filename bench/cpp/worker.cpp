// The benchmark's worker. It runs whichever implementation of TE's overlap classes the dynamic
// linker gives it, and only takes samples: `te-overlap bench` (bench) decides what to measure.
//
// Each request is a line, and gets a JSON object in reply. After an error the worker exits.
//
//   start RANK WORKERS                        first; takes GPU RANK, wrapping round if need be
//   model-link WORDS | real-link              second; a model may be replaced between rows
//   shape SUITE OP RANKS DTYPE TOKENS M K LAYOUT
//                                             makes the operands
//   open RANK METHOD SMS CGA MARGIN SPLITS AGGREGATE
//                                             constructs one more object for the shape
//   use INDEX                                 picks the object that calls go to, at first 0
//   time gemm|link|call|replay COUNT IDLE_US  takes samples
//   result                                    samples what the calls so far have computed
//   force INDEX                               picks a candidate schedule; -1 is the planner's
//   close                                     destroys all objects
//   memory                                    reports the GPU's memory in use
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

#include "channel.h"
#include "layer.h"
#include "peer_link.h"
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

Suite next_method(std::istream &request) {
  return next_of<Suite>(
      request, {{"ring", Suite::kRing}, {"pipeline", Suite::kPipeline}, {"bulk", Suite::kBulk}});
}

// What te-overlap exports. All are null under stock TE, and the last five without the link model.
struct Exports {
  decltype(&nvte_overlap_version) version =
      find<decltype(nvte_overlap_version)>(RTLD_DEFAULT, "nvte_overlap_version");
  decltype(&nvte_overlap_calls) calls =
      find<decltype(nvte_overlap_calls)>(RTLD_DEFAULT, "nvte_overlap_calls");
  size_t (*candidates)() = find<size_t()>(RTLD_DEFAULT, "nvte_overlap_mirror_candidates");
  // NOLINTNEXTLINE(google-runtime-int): the library's own signature
  void (*force)(long) = find<void(long)>(RTLD_DEFAULT, "nvte_overlap_mirror_force");
  const char *(*schedule)() = find<const char *()>(RTLD_DEFAULT, "nvte_overlap_mirror_schedule");
  const char *(*cuts)() = find<const char *()>(RTLD_DEFAULT, "nvte_overlap_mirror_cuts");
  double (*predicted_us)() = find<double()>(RTLD_DEFAULT, "nvte_overlap_mirror_predicted_us");
};

// The file that the overlap classes come from.
const char *library_of_classes() {
  Dl_info info{};
  const void *destructor = dlsym(RTLD_DEFAULT, "_ZN18transformer_engine15CommOverlapCoreD2Ev");
  return dladdr(destructor, &info) != 0 ? info.dli_fname : nullptr;
}

// Stock TE starts and stops NVML for each row. That is quick only while someone else holds it.
void hold_nvml() {
  void *nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  auto *init = nvml == nullptr ? nullptr : find<int()>(nvml, "nvmlInit_v2");
  if (init != nullptr) init();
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
                                                    {"use", &Worker::use},
                                                    {"time", &Worker::time},
                                                    {"result", &Worker::result},
                                                    {"force", &Worker::force},
                                                    {"close", &Worker::close},
                                                    {"memory", &Worker::memory}});
    return (this->*handler)(request);
  }

 private:
  enum class Subject { kGemm, kLink, kCall, kReplay };

  template <typename Part>
  static Part &after(const char *request, std::optional<Part> &part) {
    if (!part) throw std::runtime_error(std::string("`") + request + "` must come first");
    return *part;
  }

  [[nodiscard]] bool stock() const { return exports_.version == nullptr; }
  [[nodiscard]] size_t counted() const { return exports_.calls == nullptr ? 0 : exports_.calls(); }

  CommOverlapCore &in_use() {
    if (used_ >= objects_.size()) throw std::runtime_error("`open` must come first");
    return *objects_[used_];
  }

  Reply start(std::istream &request) {
    rank_ = next<size_t>(request);
    workers_ = next<size_t>(request);
    int gpus = 0;
    check(cudaGetDeviceCount(&gpus), "looking for a GPU");
    const int device = static_cast<int>(rank_) % gpus;
    cudaDeviceProp properties{};
    check(cudaSetDevice(device), "taking a GPU");
    check(cudaGetDeviceProperties(&properties, device), "describing the GPU");
    storage_.noise.seed(rank_);
    stopwatch_.emplace(&channel_, workers_);
    if (stock()) hold_nvml();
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
    const double pcie_gbps = link_.model(after("start", stopwatch_), LinkModel::read(request));
    make_up_peers_ = stock();
    return Reply().number("copy_gbps", pcie_gbps);
  }

  Reply real_link(std::istream & /*request*/) {
    return Reply().number("copy_gbps",
                          link_.connect(after("start", stopwatch_), channel_, rank_, workers_));
  }

  Reply shape(std::istream &request) {
    const Shape shape{
        next_method(request),
        next_of<bool>(request, {{"AG", true}, {"RS", false}}),
        next<size_t>(request),
        next_of<DType>(
            request,
            {{"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}, {"fp8", DType::kFloat8E4M3}}),
        next<size_t>(request),
        next<size_t>(request),
        next<size_t>(request),
        next_of<Layout>(request, {{"TN", Layout::kTN}, {"NN", Layout::kNN}, {"NT", Layout::kNT}})};
    if (shape.ranks < 2) throw std::runtime_error("a shape needs two ranks or more");
    layer_.emplace(shape, storage_);
    if (make_up_peers_) {
      const size_t bytes = shape.ranks * shape.buffer_bytes();
      storage_.noise.fill(peers_.reserve(bytes), bytes, shape.moved());
    }
    return {};
  }

  Reply open(std::istream &request) {
    // Real ranks all get the same request, and each is itself.
    const auto asked = next<size_t>(request);
    const Options options{next_method(request), next<int>(request), next<int>(request),
                          next<bool>(request),  next<int>(request), next<bool>(request)};
    const Layer &layer = after("shape", layer_);
    const Shape &shape = layer.shape();
    if (make_up_peers_ && objects_.empty()) stock_peers::make_up(shape.ranks);
    const int rank = static_cast<int>(workers_ > 1 ? rank_ : asked);
    objects_.push_back(layer.construct(rank, options, channel_));
    if (make_up_peers_) {
      using stock_peers::Ring;
      const Ring gather = options.aggregate ? Ring::kAggregatedGather : Ring::kGather;
      stock_peers::adopt({Layer::buffer_of(*objects_.back()), shape.buffer_bytes(),
                          shape.gather ? gather : Ring::kScatter, peers_.data()});
    }
    return {};
  }

  Reply use(std::istream &request) {
    used_ = next<size_t>(request);
    return {};
  }

  Reply time(std::istream &request) {
    const auto subject = next_of<Subject>(request, {{"gemm", Subject::kGemm},
                                                    {"link", Subject::kLink},
                                                    {"call", Subject::kCall},
                                                    {"replay", Subject::kReplay}});
    const auto count = next<size_t>(request);
    const std::chrono::microseconds idle(next<size_t>(request));
    Stopwatch &stopwatch = after("start", stopwatch_);
    Layer &layer = after("shape", layer_);
    const size_t ranks = layer.shape().ranks;

    size_t issued = 0;
    const Work work = [&](cudaStream_t stream) {
      if (subject == Subject::kGemm) return layer.gemm(stream);
      if (subject == Subject::kLink) {
        return link_.send_chunks(ranks - 1, layer.shape().buffer_bytes() / ranks, {}, stream);
      }
      issued++;
      layer.call(in_use(), stream);
    };
    const size_t counted_before = counted();
    const size_t paced_before = stock_peers::paced_copies();
    const Samples samples = subject == Subject::kReplay ? stopwatch.time_replay(work, count, idle)
                                                        : stopwatch.time(work, count, idle);

    Reply reply;
    reply.numbers("gpu_us", samples.gpu_us)
        .numbers("cpu_us", samples.cpu_us)
        .count("issued", issued)
        .count("counted", counted() - counted_before)
        .count("paced", stock_peers::paced_copies() - paced_before);
    if (issued > 0 && exports_.force != nullptr) {
      reply.text("schedule", exports_.schedule())
          .text("cuts", exports_.cuts())
          .number("predicted_us", exports_.predicted_us())
          .count("candidates", exports_.candidates());
    }
    return reply;
  }

  Reply result(std::istream & /*request*/) {
    return Reply().numbers("values", after("shape", layer_).result(in_use(), rank_));
  }

  Reply force(std::istream &request) {
    if (exports_.force == nullptr) throw std::runtime_error("only the link model has candidates");
    exports_.force(next<int>(request));
    return {};
  }

  // Stock TE's first destructor frees the buffers of all its objects, so they go together.
  Reply close(std::istream & /*request*/) {
    check(cudaDeviceSynchronize(), "finishing");
    objects_.clear();
    used_ = 0;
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
  size_t used_ = 0;
  Link &link_ = Link::get();
  Storage storage_;
  Buffer peers_;
  std::optional<Stopwatch> stopwatch_;
  std::optional<Layer> layer_;
  std::vector<std::unique_ptr<CommOverlapCore>> objects_;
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
