// Makes up the peers of stock TE, which then runs alone as rank 0.
//
// The worker defines five CUDA runtime functions, and TE's library binds to them. Each passes its
// call on to the runtime unless one of the functions below has asked for something else.
#ifndef TE_OVERLAP_BENCH_STOCK_PEERS_H_
#define TE_OVERLAP_BENCH_STOCK_PEERS_H_

#include <cstddef>

#include "gpu_memory.h"
#include "peer_link.h"

namespace bench::stock_peers {

struct Group {
  const Link *link = nullptr;
  const Buffer *scratch = nullptr;  // stands for the peers' buffers: `ranks` times `buffer_bytes`
  size_t ranks = 0;
  size_t buffer_bytes = 0;
  bool ring = false;  // the ring classes signal in one way, pipeline and bulk in another
};

// The next object that TE constructs is the first of `group`.
void make_up(const Group &group);

// Lets real ranks of stock TE share a GPU, which is no peer of itself.
void claim_peer_access();

// How many of TE's copies have gone over the link.
size_t paced_copies();

}  // namespace bench::stock_peers

#endif  // TE_OVERLAP_BENCH_STOCK_PEERS_H_
