// How the kernel waits for the streams, and tells them what it has stored.
//
// No wait lasts longer than its patience, because the peer that it waits for may need this SM. The
// first launch then leaves tiles out, and the retry launch makes them. Each tile is stored exactly
// once, as an epilogue that accumulates needs. For that the first launch uses a ready flag only
// once it is in `Progress::accepted`, and a wait that gives up freezes that word. So a tile belongs
// to the first launch if and only if all the flags that it needs are in the frozen word.
#pragma once

#include "../common/arguments.cuh"

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A launch starts all of its clusters within this time, if there are SMs for them.
constexpr u64 kLaunchNanoseconds = 50000;

// In a graph the streams of a sum start behind CUDA's launch completion event, which comes only
// when every cluster has started. Beside another kernel the last clusters start only when the
// first ones end, so the first ones must give up soon.
DEVICE u64 patience(const Arguments &arguments) {
  const volatile u32 &started = arguments.progress->started_clusters;
  return started < arguments.gating_clusters ? kLaunchNanoseconds : arguments.patience_ns;
}

// Waits for a ready flag, and returns a mask of all flags whose data the warp may now read. The
// mask lacks `flag` if the wait has given up. Needs the whole warp.
//
// The caller must go on in either case: with a trap or an exit here, ptxas spills the accumulators
// or serialises the MMAs.
DEVICE u32 await_ready_flag(const Arguments &arguments, u32 flag) {
  Progress &progress = *arguments.progress;
  const u64 start = nanoseconds();
  for (;; __nanosleep(64)) {
    u64 accepted = *static_cast<volatile u64 *>(&progress.accepted);
    u32 is_set;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                 : "=r"(is_set)
                 : "l"(&progress.ready[lane_id()])
                 : "memory");
    const u32 seen = __ballot_sync(~0u, is_set != 0);
    if (lane_id() == 0 && accepted < kGaveUp) {
      u64 wanted = accepted | seen;
      if (!(wanted >> flag & 1) && nanoseconds() - start > patience(arguments)) wanted |= kGaveUp;
      if (wanted != accepted) {
        const u64 found = atomicCAS(&progress.accepted, accepted, wanted);
        accepted = found == accepted ? wanted : found;
      }
    }
    accepted = __shfl_sync(~0u, accepted, 0);
    __syncwarp();  // One lane's acquire then holds for all.
    const u32 usable = seen & accepted;
    if (accepted >> flag & 1 ? usable >> flag & 1 : accepted >= kGaveUp) return usable;
  }
}

// Counts this warp's part of a tile, once its stores are complete. Lane 0 has made them.
//
// The readers are a stream and a copy engine, which only the system's scope covers. A release at
// that scope is slow, so the tile group's last warp makes it for all.
DEVICE void count_stores(const Arguments &arguments, u32 counter) {
  if (!IS_WHOLE && counter != kNone && lane_id() == 0) {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    u32 before;
    asm volatile("atom.release.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(&arguments.progress->storing[counter])
                 : "memory");
    if (before + 1 >= arguments.tile_groups[counter].stores) {
      asm volatile("fence.acq_rel.sys; st.relaxed.sys.global.u32 [%0], 1;" ::"l"(
                       &arguments.progress->stored[counter])
                   : "memory");
    }
  }
  __syncwarp();
}

// One block of the retry launch runs this, behind every ready flag and every wait for stores. After
// a give-up the other blocks still need `accepted`, and the last ticket clears it.
DEVICE void end_call(const Arguments &arguments, bool gave_up) {
  Progress &progress = *arguments.progress;
  if (const u32 flag = threadIdx.x; flag < kMaxFlags) {
    progress.ready[flag] = progress.stored[flag] = progress.storing[flag] = 0;
  }
  if (threadIdx.x == 0) {
    if (!gave_up) progress.accepted = 0;
    progress.started_clusters = 0;
    progress.give_ups_running = gave_up ? progress.give_ups_running + 1 : 0;
    if (progress.give_ups_running == arguments.max_give_ups) *arguments.starved = 1;
  }
}
