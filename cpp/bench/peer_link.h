// The link to a rank's peers, modelled or real.
#ifndef TE_OVERLAP_BENCH_PEER_LINK_H_
#define TE_OVERLAP_BENCH_PEER_LINK_H_

#include <cuda_runtime_api.h>

#include <cstddef>

#include "channel.h"
#include "gpu_memory.h"
#include "stopwatch.h"

namespace bench {

// Its memory lasts as long as the process.
class Link {
 public:
  // Copies go to pinned host memory, shortened so that they take as long as they would at
  // `link_gbps`. They use a real copy engine and no SM. Returns the PCIe rate found, in GB/s.
  double model(Stopwatch &stopwatch, double link_gbps);

  // Copies go to the next rank's GPU. All workers call this together. Returns the rate found.
  double connect(Stopwatch &stopwatch, Channel &channel, size_t rank, size_t workers);

  // Queues a copy of `bytes` at `source` to a peer.
  cudaError_t send(const void *source, size_t bytes, cudaStream_t stream) const;

  // Queues `count` copies of `bytes` each, from memory of the link's own.
  void send_chunks(size_t count, size_t bytes, cudaStream_t stream) const;

 private:
  // The time of `count` unshortened copies of `bytes` each, when nothing else gets in their way.
  double measure_us(Stopwatch &stopwatch, size_t count, size_t bytes);

  Buffer source_;
  Buffer landing_;
  void *sink_ = nullptr;
  double length_ratio_ = 1;
};

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_PEER_LINK_H_
