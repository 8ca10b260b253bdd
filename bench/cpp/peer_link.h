// The link to a rank's peers, modelled or real.
#ifndef TE_OVERLAP_BENCH_PEER_LINK_H_
#define TE_OVERLAP_BENCH_PEER_LINK_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <istream>

#include "channel.h"
#include "gpu_memory.h"
#include "stopwatch.h"

namespace bench {

// What a modelled link is asked to be. `LinkModel` in bench/src/record.rs has the values.
struct LinkModel {
  double gbps = 0;
  double copy_us = 0;     // added to each copy
  double batched_us = 0;  // added to each further copy of a batch
  double skew_us = 0;     // how much later the peers start each call
  bool traffic = false;   // as many bytes come in from the host as go out to it
  bool shared = false;    // a copy across d places takes d times as long

  // Reads the fields in their order.
  static LinkModel read(std::istream &request);
};

// A model in bytes of copies to the host. bench/src/link_model/pace.rs has the same struct, so
// that te-overlap's copies are paced like stock TE's.
struct Pace {
  double link_gbps = 0;
  double per_byte = 1;
  double per_copy = 0;
  double per_batched_copy = 0;
  double skew = 0;
  bool shared = false;
  // Each of these is null if the model has none, and returns a cudaError_t.
  int (*queue_traffic)(size_t bytes, cudaStream_t stream) = nullptr;
  int (*queue_skew)(cudaStream_t stream) = nullptr;
  // A copy that outgrows its own source reads this, as often as it must. Parts of one size cost all
  // contenders alike for each byte, however they cut their copies.
  const void *spare_source = nullptr;
  size_t spare_bytes = 0;
};

// One copy's way over the link.
struct Route {
  size_t hops = 1;    // places between the two ranks, the shorter way round
  bool late = false;  // its mirror image is the one that shows the peers' skew
};

class Link {
 public:
  // The process's link. Its memory lasts as long as the process.
  static Link &get();

  // Copies go to pinned host memory, shortened so that they take as long as `model` says. They use
  // a real copy engine and no SM. A preloaded te-overlap follows. Returns the PCIe rate, in GB/s.
  double model(Stopwatch &stopwatch, const LinkModel &model);

  // Copies go to the next rank's GPU. All workers call this together. Returns the rate found.
  double connect(Stopwatch &stopwatch, Channel &channel, size_t rank, size_t workers);

  // Queues a copy of `bytes` at `source` to a peer.
  cudaError_t send(const void *source, size_t bytes, Route route, cudaStream_t stream);

  // Queues `count` copies of `bytes` each, from memory of the link's own.
  void send_chunks(size_t count, size_t bytes, Route route, cudaStream_t stream);

 private:
  // Queues a copy from the host that runs beside the next one to it, for `bytes` over the link.
  // Copies within the GPU could give all the traffic of a real link, but those all take SMs.
  cudaError_t queue_traffic(size_t bytes, cudaStream_t stream);

  // Makes later copies bring traffic.
  void start_traffic();

  cudaError_t copy_to_sink(const void *source, size_t source_bytes, double bytes,
                           cudaStream_t stream) const;

  Buffer source_;
  Buffer landing_;
  cudaStream_t incoming_ = nullptr;
  cudaEvent_t departure_ = nullptr;
  void *origin_ = nullptr;  // pinned memory that incoming traffic comes from
  void *sink_ = nullptr;
  Pace pace_;
};

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_PEER_LINK_H_
