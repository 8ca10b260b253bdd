// Synchronisation within a cluster. These waits need no deadline: each is for a warp that is
// running, and whose own waits for the outside have one.
#pragma once

#include "layout.cuh"

DEVICE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE u32 cluster_rank() { return blockIdx.x % 2; }

// The same place in the shared memory of the cluster's CTA `rank`.
DEVICE u32 cluster_address(const void *pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// True in one lane.
DEVICE bool elect() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

DEVICE void init_barrier(u64 *barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals));
}

// `barrier` is a cluster address. It publishes nothing that this thread has written.
DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One arrival for the warp, on a barrier of its own CTA. It publishes what the warp has written
// there.
DEVICE void arrive_as_warp(const u64 *barrier) {
  __syncwarp();
  if (lane_id() == 0) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
  }
  __syncwarp();
}

// Publishes this thread's writes to those who `await_published`.
DEVICE void arrive_and_publish(u32 barrier) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier)
               : "memory");
}

#define AWAIT_BARRIER(order)                                          \
  for (u32 passed = 0; !passed;)                                      \
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity" order        \
               ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" \
               : "=r"(passed)                                         \
               : "r"(shared_address(barrier)), "r"(parity)            \
               : "memory")

DEVICE void await_barrier(const u64 *barrier, u32 parity) { AWAIT_BARRIER(""); }
DEVICE void await_published(const u64 *barrier, u32 parity) { AWAIT_BARRIER(".acquire.cluster"); }

// Goes round a circular array of barriers.
template <int size>
struct Cursor {
  u32 index = 0, parity = 0;

  DEVICE void advance() {
    if (++index == size) index = 0, parity ^= 1;
  }
};
