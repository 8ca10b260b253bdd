// Makes up the peers of stock TE, which then runs alone as rank 0.
//
// This file defines six CUDA runtime functions, and TE's library binds to them. Each passes its
// call on to the runtime unless one of the functions below has asked for something else.
#ifndef TE_OVERLAP_BENCH_STOCK_PEERS_H_
#define TE_OVERLAP_BENCH_STOCK_PEERS_H_

#include <cstddef>

namespace bench::stock_peers {

// How an object's ring, if it has one, orders its copies.
enum class Ring { kGather, kAggregatedGather, kScatter };

// One of TE's objects.
struct Object {
  const void *buffer = nullptr;
  size_t buffer_bytes = 0;
  Ring ring = Ring::kGather;
  // What TE's pipeline and bulk kernels take for the ranks' buffers: `buffer_bytes` for each.
  char *scratch = nullptr;
};

// The next object that TE constructs is the first of a group of `ranks`.
void make_up(size_t ranks);

// Gives an object its peers. It must come between the object's construction and its first call.
void adopt(const Object &object);

// Lets real ranks of stock TE share a GPU, which is no peer of itself.
void claim_peer_access();

// How many of TE's copies have gone over the link.
size_t paced_copies();

}  // namespace bench::stock_peers

#endif  // TE_OVERLAP_BENCH_STOCK_PEERS_H_
