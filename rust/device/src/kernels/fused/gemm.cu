// The fused GEMM, D = X W^T: one persistent kernel whose tiles wait for rows that an all-gather
// brings, or count what a reduce-scatter may send and sum what it has brought.

#include "loader.cuh"
#include "product.cuh"
#include "sum.cuh"

// A tile's stores are this many k blocks apart, and the loads of its sum so many.
constexpr u32 kStoreSpacing = 3;
constexpr u32 kSumSpacing = 2;
// The k blocks that a sum takes, with the first and the last, beside which it does not run.
constexpr u32 kSumBlocks =
    2 + kSumSpacing * (Half<kEarlyBoxes>::kVectors + Half<kLateBoxes>::kVectors);

// Each tile is stored or summed during the products of the next.
DEVICE void multiply_tiles(const Arguments &arguments, Shared &shared, u32 warp) {
  const u32 boxes = shared_address(shared.boxes[warp]);
  const float scale = kIsFp8 ? __ldg(arguments.x_scale) * __ldg(arguments.w_scale) : 1.0f;
  Multiplier multiplier(shared, warp);
  TileQueue queue;
  Outgoing outgoing;
  bool is_summed = false;
  while (const Tile *const tile = queue.next(shared)) {
    Accumulators sums;
    multiplier.begin(sums, arguments.k_blocks);
    if (is_summed) {
      // The sum starts as late as it can, when the peers' parts have most likely arrived.
      multiplier.add(sums, arguments.k_blocks - min(arguments.k_blocks, kSumBlocks));
      sum_tile(arguments, outgoing, boxes, [&] { multiplier.add(sums, kSumSpacing); });
    } else {
      outgoing.store_early(arguments, boxes);
      multiplier.add(sums, kStoreSpacing);
      outgoing.store_late(arguments, boxes);
      multiplier.add(sums, kStoreSpacing);
      outgoing.count(arguments);
    }
    multiplier.end(sums);

    EarlyHalf early;
    round_tile(arguments, sums, scale, tile->column, early, outgoing.late);
    fill_boxes(boxes, early);
    outgoing.at = {tile->column, tile->row + kWarpRows * warp, tile->slot};
    outgoing.counter = tile->counter;
    // The empty partner of an odd row block is in no slot, and has nothing to sum.
    is_summed = tile->block >= arguments.first_summed_block && tile->slot == arguments.rank;
    if (tile->urgent && !is_summed) outgoing.flush(arguments, boxes);
  }
  if (is_summed) sum_tile(arguments, outgoing, boxes, Idle{});
  outgoing.flush(arguments, boxes);
  await_stores_read();
}

// The second launch follows all of the call's input chunks, and every wait for its stores.
DEVICE void end_call(const Arguments &arguments, bool gave_up) {
  Progress &progress = *arguments.progress;
  if (const u32 piece = threadIdx.x; piece < kMaxFlags) {
    progress.arrived[piece] = progress.stored[piece] = progress.storing[piece] = 0;
  }
  if (threadIdx.x == 0) {
    progress.started_clusters = 0;
    progress.give_ups_running = gave_up ? progress.give_ups_running + 1 : 0;
    if (progress.give_ups_running == arguments.most_give_ups) *arguments.starved = 1;
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    te_overlap_fused_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  if (arguments.is_second_launch) {
    const bool gave_up = arguments.progress->gave_up != 0;
    if (blockIdx.x == 0) end_call(arguments, gave_up);
    if (!gave_up) return;
  }

  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool schedules = warp == kSchedulerWarp && cluster_rank() == 0;
  // A draw of the second launch can clear `gave_up`, so the whole cluster reads that word first.
  u32 ticket = schedules && !arguments.is_second_launch ? draw_ticket(arguments) : 0;
  if (schedules && !arguments.is_second_launch && lane_id() == 0) {
    atomicAdd(&arguments.progress->started_clusters, 1);
  }
  if (warp == kLoaderWarp && lane_id() < 3) prefetch_map((&arguments.x)[lane_id()]);
  if (warp == kFirstMathWarp) {
    if (lane_id() < kStages) init_barrier(&shared.stage_full[lane_id()], 1);
    if (lane_id() < kStages) init_barrier(&shared.stage_empty[lane_id()], 2 * kMathWarps);
    if (lane_id() < kQueuedTiles) init_barrier(&shared.tile_ready[lane_id()], 1);
    if (lane_id() == 0) init_barrier(&shared.tile_wanted, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");

  if (warp < kFirstMathWarp) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kLoaderWarp) load_tiles(arguments, shared);
    if (schedules) {
      schedule_tiles(arguments, shared,
                     arguments.is_second_launch ? draw_ticket(arguments) : ticket);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_tiles(arguments, shared, warp - kFirstMathWarp);
  }
}
