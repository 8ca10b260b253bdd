// The fused GEMM for Hopper, D = X W^T: one persistent kernel whose tiles wait for the rows that an
// all-gather brings, or count what a reduce-scatter may send and sum what it has brought. A whole
// GEMM does neither.
//
// A scheduler warp deals out tiles, a loader warp fills the stages by TMA, eight math warps
// multiply, and storer warps store by TMA, or through a SwiGLU.

#include "loader.cuh"
#include "product.cuh"
#include "storer.cuh"
#include "sum.cuh"
#include "swiglu_storer.cuh"

// So many k blocks of the next tile lie between the steps of a tile's store, and of its sum.
constexpr u32 kStoreSpacing = 3;
constexpr u32 kSumSpacing = 2;
// How many k blocks before the next tile's end a sum must start.
constexpr u32 kSumBlocks = 2 + kSumSpacing * (EarlySum::kVectors + LateSum::kVectors);

// Each tile is stored or summed during the MMAs of the next.
DEVICE void multiply_tiles(const Arguments &arguments, Shared &shared, u32 warp) {
  const bool has_scales = kIsFp8 && arguments.scales[0] != nullptr;
  const float scale = has_scales ? __ldg(arguments.scales[0]) * __ldg(arguments.scales[1]) : 1.0f;
  // Nothing waits for the tiles of a whole GEMM or a SwiGLU, so their moves are spread evenly.
  const u32 store_spacing = IS_WHOLE ? arguments.k_blocks / (kMoves + 1)
                            : SWIGLU ? arguments.k_blocks / kMoves
                                     : kStoreSpacing;
  Multiplier multiplier(shared, warp);
  TileQueue queue;
  Outgoing outgoing(shared, warp);
  bool is_summed = false;
  while (const Tile *const tile = queue.next(shared)) {
    Accumulators sums;
    multiplier.begin(sums, arguments.k_blocks);
    if (is_summed) {
      // The sum starts as late as it can, when the peers' parts have most likely arrived.
      multiplier.add(sums, arguments.k_blocks - min(arguments.k_blocks, kSumBlocks));
      sum_tile(arguments, outgoing, [&] { multiplier.add(sums, kSumSpacing); });
    } else {
      outgoing.store([&] { multiplier.add(sums, store_spacing); });
    }
    multiplier.end(sums);

    outgoing.take(arguments, sums, scale, *tile);
    if (IS_WHOLE || SWIGLU) continue;
    // A tile outside the tensors is in no slot, and has nothing to sum.
    is_summed = tile->block >= arguments.first_summed_block && tile->slot == arguments.rank;
    if (tile->urgent && !is_summed) outgoing.flush();
  }
  if (is_summed) sum_tile(arguments, outgoing, Idle{});
  outgoing.close();
}

extern "C" __global__ void __cluster_dims__(CLUSTER_SIZE, 1, 1) __launch_bounds__(kThreads, 1)
    te_overlap_fused_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  u32 missed = 0;
  if (!IS_WHOLE && arguments.is_retry) {
    const u64 accepted = arguments.progress->accepted;
    if (blockIdx.x == 0) end_call(arguments, accepted >= kGaveUp);
    if (accepted < kGaveUp) return;
    missed = arguments.input_chunk_mask & ~accepted;
  }

  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool schedules = warp == kSchedulerWarp && cluster_rank() == 0;
  // A draw of the retry launch can clear `accepted`, so the whole cluster reads that word first.
  u32 ticket = schedules && !arguments.is_retry ? draw_ticket(arguments) : 0;
  if (!IS_WHOLE && schedules && !arguments.is_retry && lane_id() == 0) {
    atomicAdd(&arguments.progress->started_clusters, 1);
  }
  if (warp == kLoaderWarp && lane_id() < 3) prefetch_map((&arguments.x)[lane_id()]);
  if (warp == kFirstMathWarp) {
    if (lane_id() < kStages) init_barrier(&shared.stage_full[lane_id()], 1);
    if (lane_id() < kStages) init_barrier(&shared.stage_empty[lane_id()], 2 * kMathWarps);
    if (lane_id() < kQueuedTiles) init_barrier(&shared.tile_ready[lane_id()], 1);
    if (lane_id() < kMathWarpgroups * kMoveBuffers) {
      Handover &handover = shared.handovers[lane_id() / kMoveBuffers];
      init_barrier(&handover.full[lane_id() % kMoveBuffers], kWarpgroupWarps);
      init_barrier(&handover.empty[lane_id() % kMoveBuffers], kStorers);
    }
    if (lane_id() == 0) init_barrier(&shared.tile_wanted, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");

  const auto store = [&] {
    (SWIGLU ? store_through_swiglu : store_tiles)(arguments, shared, warp - kFirstStorerWarp);
  };
  if (warp < kFirstMathWarp) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFirstRegisters));
    if (warp == kLoaderWarp) {
      load_tiles(arguments, shared, missed);
    } else if (kStorers == 1 && warp >= kFirstStorerWarp) {
      store();
    } else if (schedules) {
      schedule_tiles(arguments, shared, arguments.is_retry ? draw_ticket(arguments) : ticket);
    }
  } else if (kStorers > 1 && warp >= kFirstStorerWarp) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFourthRegisters));
    store();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters));
    multiply_tiles(arguments, shared, warp - kFirstMathWarp);
  }
}
