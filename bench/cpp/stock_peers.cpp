// TE's first shared allocation holds its flags. A rank signals by storing to its own entry in the
// peer's flags, and waits on the peer's entry in its own. So a view of rank 0's flags, moved along
// by e entries, turns a signal from rank 0 into one from rank e:
//
//   ring       entries of 128 bytes. TE sends to p before it waits for P - p, so e = P - p.
//   aggregate  the same, except that it starts with a swap, in which it waits for p = 1 itself.
//   others     entries of 4 bytes. One kernel signals p and then waits for p, so e = p.
//
// Every wait thus depends only on work queued before it, and none can hang. The ring takes the
// peers' addresses from the host. The kernels take them from tables at the start of the flags, one
// for each allocation, so one group can have both kinds.
#include "stock_peers.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "link.h"
#include "symbol.h"

namespace {

using bench::stock_peers::Ring;

constexpr size_t kRingEntryBytes = 128;
constexpr size_t kCollectiveEntryBytes = 4;

// A ring's copies never land, so its peers' buffers need only addresses, which no real one is as
// high as. Their bytes, from the highest: kPeers, the peer, the allocation, and five of offset.
constexpr uintptr_t kPeers = 0x40;

struct PeerAddress {
  size_t peer = 0;
  size_t allocation = 0;
  size_t offset = 0;

  static bool is_one(const void *address) {
    return reinterpret_cast<uintptr_t>(address) >> 56U == kPeers;
  }

  static PeerAddress of(const void *address) {
    const auto bits = reinterpret_cast<uintptr_t>(address);
    return {(bits >> 48U) & 0xffU, (bits >> 40U) & 0xffU, bits & 0xff'ffff'ffffU};
  }

  [[nodiscard]] void *pointer() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never followed
    return reinterpret_cast<void *>(kPeers << 56U | peer << 48U | allocation << 40U | offset);
  }
};

struct Object {
  const void *buffer = nullptr;
  Ring ring = Ring::kGather;
};

// A copy over the link beside each of TE's pipeline and bulk kernels.
//
// The kernel's stream waits for the copy only when it is given its next work. With one connection
// an earlier wait could hold up the GEMM that TE launches next, which a real link would not.
class Escort {
 public:
  void start(size_t bytes, cudaStream_t kernel_stream) {
    const bench::ModelTime uncounted;
    if (stream_ == nullptr) {
      bench::check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), kWhat);
      bench::check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), kWhat);
    }
    bench::check(cudaEventRecord(event_, kernel_stream), kWhat);
    bench::check(cudaStreamWaitEvent(stream_, event_), kWhat);
    bench::Link::get().transfer(bytes, {}, stream_);
    bench::check(cudaEventRecord(event_, stream_), kWhat);
    owing_ = kernel_stream;
  }

  void before_work_on(cudaStream_t stream) {
    if (owing_ == nullptr || stream != owing_) return;
    const bench::ModelTime uncounted;
    owing_ = nullptr;
    bench::check(cudaStreamWaitEvent(stream, event_), kWhat);
  }

 private:
  static constexpr const char *kWhat = "pacing a kernel of TE's";

  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  cudaStream_t owing_ = nullptr;  // has yet to wait for the latest copy
};

// Only Userbuffers launches with these two attributes, and its ring's signals have one thread.
bool is_collective(const cudaLaunchConfig_t &config) {
  return config.numAttrs >= 2 && config.attrs[0].id == cudaLaunchAttributeCooperative &&
         config.attrs[1].id == cudaLaunchAttributeClusterDimension && config.blockDim.x > 1;
}

struct State {
  size_t ranks = 0;  // 0 unless the peers are made up
  bool peer_access = false;
  char *flags = nullptr;
  std::vector<Object> allocations;  // in TE's order, with the flags first
  size_t peer = 0;                  // TE opens the handles of an allocation in rank order
  size_t paced_copies = 0;
  // What the kernels take for the peers' buffers. All-gathers write to theirs, perhaps in FP8, and
  // sums read from theirs.
  bench::Buffer written, summed;

  [[nodiscard]] bool made_up() const { return ranks > 0; }

  // Tells TE's kernels that rank r has `allocation` at `peers + r * stride`.
  void write_table(size_t allocation, const char *peers, size_t stride) const {
    std::vector<const void *> table{allocations[allocation].buffer};
    for (size_t rank = 1; rank < ranks; rank++) table.push_back(peers + rank * stride);
    const size_t bytes = ranks * sizeof(void *);
    bench::check(cudaMemcpy(flags + allocation * bytes, table.data(), bytes, cudaMemcpyDefault),
                 "making up TE's peers");
  }

  // Late peers hold up the first arrival of an all-gather, and the last of a reduce-scatter.
  [[nodiscard]] bench::Route route(const PeerAddress &to) const {
    const bool late = allocations[to.allocation].ring == Ring::kScatter
                          ? to.peer == ranks - 1
                          : to.peer == 1 && to.offset == 0;
    return {std::min(to.peer, ranks - to.peer), late};
  }
};

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables): C functions share them
State &state = *new State();  // never destroyed: at exit the CUDA runtime may have gone first
thread_local Escort escort;
// The thread's next launch is the kernel that signals the swap of an aggregated all-gather.
thread_local bool swap_is_next = false;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace

namespace bench::stock_peers {

void make_up(size_t ranks, size_t max_bytes) {
  state.ranks = ranks;
  state.allocations.clear();
  // A kernel touches one slot's worth of each peer's buffer, so those can start a slot apart.
  state.written.reserve(2 * max_bytes);
  fill_with_noise(state.summed.reserve(2 * max_bytes), 2 * max_bytes, DType::kBFloat16);
  claim_peer_access();
}

void adopt(const void *buffer, size_t buffer_bytes, Ring ring) {
  const auto found =
      std::find_if(state.allocations.begin(), state.allocations.end(),
                   [&](const Object &allocation) { return allocation.buffer == buffer; });
  if (found == state.allocations.end()) {
    throw std::runtime_error("TE did not share its buffer; is its CUDA runtime linked statically?");
  }
  found->ring = ring;
  state.write_table(0, state.flags, kCollectiveEntryBytes);
  state.write_table(static_cast<size_t>(found - state.allocations.begin()),
                    (ring == Ring::kScatter ? state.summed : state.written).data(),
                    buffer_bytes / state.ranks);
}

void claim_peer_access() { state.peer_access = true; }

size_t paced_copies() { return state.paced_copies; }

}  // namespace bench::stock_peers

// The runtime's own definition of a function defined below.
#define RUNTIME(function) \
  static auto *const runtime = bench::find<decltype(function)>(RTLD_NEXT, #function)

#pragma GCC visibility push(default)
extern "C" {

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice) {
  RUNTIME(cudaDeviceCanAccessPeer);
  if (!state.peer_access) return runtime(canAccessPeer, device, peerDevice);
  *canAccessPeer = 1;
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *devPtr) {
  RUNTIME(cudaIpcGetMemHandle);
  if (!state.made_up()) return runtime(handle, devPtr);
  if (state.allocations.empty()) state.flags = static_cast<char *>(devPtr);
  state.allocations.push_back({devPtr});
  state.peer = 0;
  *handle = {};
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned int flags) {
  RUNTIME(cudaIpcOpenMemHandle);
  if (!state.made_up()) return runtime(devPtr, handle, flags);
  const size_t allocation = state.allocations.size() - 1;
  state.peer++;
  *devPtr = allocation == 0 ? state.flags + (state.ranks - state.peer) * kRingEntryBytes
                            : PeerAddress{state.peer, allocation}.pointer();
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr) {
  RUNTIME(cudaIpcCloseMemHandle);
  return state.made_up() ? cudaSuccess : runtime(devPtr);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  RUNTIME(cudaMemcpyAsync);
  if (!PeerAddress::is_one(dst)) return runtime(dst, src, count, kind, stream);
  const PeerAddress to = PeerAddress::of(dst);
  state.paced_copies++;
  swap_is_next = to.peer == 1 && state.allocations[to.allocation].ring == Ring::kAggregatedGather;
  return bench::Link::get().send(src, count, state.route(to), stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *func, void **args) {
  RUNTIME(cudaLaunchKernelExC);
  if (swap_is_next) {
    swap_is_next = false;
    // The second argument is the flag, which moves from entry P - 1 to entry 1.
    *static_cast<char **>(args[1]) -= (state.ranks - 2) * kRingEntryBytes;
  }
  escort.before_work_on(config->stream);
  if (state.made_up() && is_collective(*config)) {
    // The seventh argument is the length of a rank's share, in lines of 16 bytes.
    const size_t share = 16 * static_cast<size_t>(*static_cast<const int *>(args[6]));
    // On a shared link each peer's share counts once for each place that it crosses.
    const size_t ranks = state.ranks;
    const size_t shares = bench::Link::get().is_shared() ? ranks * ranks / 4 : ranks - 1;
    state.paced_copies++;
    escort.start(shares * share, config->stream);
  }
  return runtime(config, func, args);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RUNTIME(cudaEventRecord);
  escort.before_work_on(stream);
  return runtime(event, stream);
}

}  // extern "C"
#pragma GCC visibility pop
