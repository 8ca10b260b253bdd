// How the kernel waits for the streams, and tells them what it has stored.
#pragma once

#include "arguments.cuh"
#include "barrier.cuh"

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A launch starts all of its clusters within this time, if there are SMs for them.
constexpr u64 kLaunchNanoseconds = 50000;

// In a graph the streams of a sum start behind CUDA's launch completion event, which comes only
// when every cluster has started. Beside another kernel the last start only when the first end, so
// these must not wait.
DEVICE u64 patience(const Arguments &arguments) {
  const volatile u32 &started = arguments.progress->started_clusters;
  return started < arguments.gating_clusters ? kLaunchNanoseconds : arguments.patience_ns;
}

// Waits until `input_chunk` is complete, and returns a mask of all that are. Needs the whole warp.
//
// A wait that runs out of patience returns a full mask, so the kernel goes on with garbage and
// frees its SMs. The second launch then does the work again. It must fall through: with a trap or
// an exit here, ptxas spills the accumulators or serialises the products.
DEVICE u32 await_input_chunk(const Arguments &arguments, u32 input_chunk) {
  const u64 start = nanoseconds();
  for (;; __nanosleep(64)) {
    u32 raised;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                 : "=r"(raised)
                 : "l"(&arguments.progress->arrived[lane_id()])
                 : "memory");
    u32 seen = __ballot_sync(~0u, raised != 0);
    if (!(seen >> input_chunk & 1)) {
      volatile u32 &gave_up = arguments.progress->gave_up;
      if (__any_sync(~0u, gave_up != 0 || nanoseconds() - start > patience(arguments))) {
        gave_up = 1;
        seen = ~0u;
      }
    }
    __syncwarp();  // One lane's acquire then holds for all.
    if (seen >> input_chunk & 1) return seen;
  }
}

// Counts this warp's part of a tile, once its stores are complete. Lane 0 has made them.
//
// The readers are a stream and a copy engine, which only the system's scope covers. A release at
// that scope is slow, so the tile group's last warp makes it for all.
DEVICE void count_stores(const Arguments &arguments, u32 counter) {
  if (counter != kNone && lane_id() == 0) {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    u32 before;
    asm volatile("atom.release.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(&arguments.progress->storing[counter])
                 : "memory");
    if (before + 1 >= arguments.tile_groups[counter].counts) {
      asm volatile("fence.acq_rel.sys; st.relaxed.sys.global.u32 [%0], %1;" ::"l"(
                       &arguments.progress->stored[counter]),
                   "r"(before + 1)
                   : "memory");
    }
  }
  __syncwarp();
}
