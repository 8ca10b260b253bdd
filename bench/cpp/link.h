// The link to a rank's peers. This is the benchmark's one model of it, for every contender.
//
// A copy to or from a peer becomes a copy to pinned host memory, shortened so that it takes as long
// as the link would. It uses a real copy engine and no SM.
#ifndef TE_OVERLAP_BENCH_LINK_H_
#define TE_OVERLAP_BENCH_LINK_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <istream>

#include "channel.h"
#include "gpu_memory.h"
#include "stopwatch.h"

namespace bench {

// One copy's way over the link. bench/src/mirror/link.rs has the same struct.
struct Route {
  size_t hops = 1;       // places between the two ranks, the shorter way round
  bool late = false;     // the peers' matching copy is the one that their skew delays
  bool batched = false;  // it follows another in a batch
};

class Link {
 public:
  // The process's link. Its memory lasts as long as the process.
  static Link &get();

  // Takes a model from the words of a `model-link` request, and has a preloaded te-overlap follow
  // it. Returns the PCIe rate that it has measured, in GB/s.
  double model(Stopwatch &stopwatch, std::istream &request);

  // Copies go to the next rank's GPU. All workers call this together. Returns the rate found.
  double connect(Stopwatch &stopwatch, Channel &channel, size_t rank, size_t workers);

  // Queues a copy of `bytes` at `source` to a peer.
  cudaError_t send(const void *source, size_t bytes, Route route, cudaStream_t stream);

  // The same from memory of the link's own. It throws.
  void transfer(size_t bytes, Route route, cudaStream_t stream);

  [[nodiscard]] bool is_shared() const { return model_.shared; }

 private:
  // `Link::request` in bench/src/conditions.rs has the values.
  struct Model {
    double gbps = 0;
    double copy_us = 0;     // added to each copy
    double batched_us = 0;  // added to each further copy of a batch
    double skew_us = 0;     // how much later the peers start each call
    bool traffic = false;   // as many bytes come in from the host as go out to it
    bool shared = false;    // a copy across d places takes d times as long
  };

  // The size of the copy to the host that stands for `bytes` over the link.
  [[nodiscard]] size_t host_bytes(size_t bytes, Route route) const;

  // Queues a copy of `bytes` to the sink, from the `source_bytes` at `source` if they are enough.
  cudaError_t copy_to_sink(const void *source, size_t source_bytes, size_t bytes,
                           cudaStream_t stream) const;

  // If the model has traffic, queues a copy from the host that runs beside the next one to it.
  // Copies within the GPU could give all the traffic of a real link, but those all take SMs.
  cudaError_t queue_traffic(size_t bytes, cudaStream_t stream);

  void tell_mirror();

  Model model_;
  double pcie_gbps_ = 0;  // 0 while copies keep their size
  Buffer source_;
  Buffer landing_;
  cudaStream_t incoming_ = nullptr;
  cudaEvent_t departure_ = nullptr;
  void *origin_ = nullptr;  // pinned memory that incoming traffic comes from
  void *sink_ = nullptr;
};

// No copy from a peer lands, so this fills the buffer of te-overlap's latest call of comm_gemm.h or
// matmul.h with random values in their place.
void fill_mirror_buffer(DType type);

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_LINK_H_
