// Uses what a GEMM for Hopper needs of the JIT: sm_90a, a cluster of two blocks, dynamic shared
// memory and a macro, SALT. Each block fills its shared memory and writes out the other's.

using u32 = unsigned int;

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) swap_shared(u32 *output, u32 words) {
  extern __shared__ u32 shared[];
  // These do nothing here, and compile only for sm_90a. They need blocks of whole warpgroups.
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");

  const u32 first = blockIdx.x * words;
  for (u32 i = threadIdx.x; i < words; i += blockDim.x) shared[i] = first + i + SALT;
  sync_cluster();

  const auto own = static_cast<u32>(__cvta_generic_to_shared(shared));
  u32 other;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(own), "r"(1 - blockIdx.x % 2));
  for (u32 i = threadIdx.x; i < words; i += blockDim.x) {
    u32 value;
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(other + 4 * i) : "memory");
    output[first + i] = value;
  }
  // A block's shared memory goes when it ends.
  sync_cluster();
}
