// Makes up the peers of stock TE, which then runs alone as rank 0.
//
// Its ring's copies go over the modelled link. Its pipeline and bulk kernels reach local memory in
// place of the peers', and each then also waits for its bytes to cross the link.
//
// This file defines seven CUDA runtime functions, and TE's library binds to them. Each passes its
// call on to the runtime unless one of the functions below has asked for something else.
#ifndef TE_OVERLAP_BENCH_STOCK_PEERS_H_
#define TE_OVERLAP_BENCH_STOCK_PEERS_H_

#include <cstddef>

namespace bench::stock_peers {

// An object's collective, and how its ring, if it has one, orders the copies.
enum class Ring { kGather, kAggregatedGather, kScatter };

// The next object that TE constructs is the first of a group of `ranks`, none of whose buffers
// holds more than `max_bytes`.
void make_up(size_t ranks, size_t max_bytes);

// Gives an object its peers. It must come between the object's construction and its first call.
void adopt(const void *buffer, size_t buffer_bytes, Ring ring);

// Lets real ranks of stock TE share a GPU, which is no peer of itself.
void claim_peer_access();

// How many of TE's copies and kernels have gone over the link.
size_t paced_copies();

}  // namespace bench::stock_peers

#endif  // TE_OVERLAP_BENCH_STOCK_PEERS_H_
