// An all-gather of one word from each rank, with both its signals, through memory that all map.
// Each lane deals with one peer. exchange_words.rs has the same structs, and explains them.

#include "base.cuh"

struct PeerWords {
  volatile u32 *raised[2], *awaited[2];
  const volatile u32 *from;
  u32 *to;
};

struct Exchange {
  const u32 *own;
  volatile u32 *shared;
  volatile u64 *wait_word;
  u64 waits[2];
  u32 signature;
  PeerWords peers[15];
};

// A lane goes on only when all lanes' earlier accesses are complete for the whole system.
__device__ inline void fence() {
  __syncwarp();
  __threadfence_system();
  __syncwarp();
}

extern "C" __global__ void te_overlap_exchange_words(const __grid_constant__ Exchange exchange) {
  const bool is_first = threadIdx.x == 0;
  const PeerWords &peer = exchange.peers[threadIdx.x];
  const auto meet = [&](int phase) {
    fence();
    *peer.raised[phase] = exchange.signature;
    u32 flag;
    do {
      asm volatile("ld.acquire.sys.u32 %0, [%1];"
                   : "=r"(flag)
                   : "l"(peer.awaited[phase])
                   : "memory");
    } while (flag != exchange.signature);
    __syncwarp();
  };
  if (is_first) *exchange.shared = *exchange.own, *exchange.wait_word = exchange.waits[0];
  meet(0);
  if (is_first) *exchange.wait_word = exchange.waits[1];
  *peer.awaited[0] = 0;
  *peer.to = *peer.from;
  meet(1);
  if (is_first) *exchange.wait_word = 0;
  fence();
  *peer.awaited[1] = 0;
}
