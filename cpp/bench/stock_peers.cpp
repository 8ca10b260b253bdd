// TE's first shared allocation holds its flags. A rank signals by storing to its own entry in the
// peer's flags, and waits on the peer's entry in its own. So a view of rank 0's flags, moved along
// by e entries, turns a signal from rank 0 into one from rank e:
//
//   ring      entries of 128 bytes. TE sends to p before it waits for P - p, so e = P - p.
//   others    entries of 4 bytes. One kernel signals p and then waits for p, so e = p.
//
// Every wait thus depends only on work queued before it, and none can hang.
#include "stock_peers.h"

#include <cstring>
#include <functional>

#include "symbol.h"

namespace {

constexpr size_t kRingEntryBytes = 128;
constexpr size_t kCollectiveEntryBytes = 4;

struct State {
  bench::stock_peers::Group group;
  bool peer_access = false;
  char *flags = nullptr;
  size_t peer = 0;  // TE opens the handles of an allocation in rank order
  size_t paced_copies = 0;

  [[nodiscard]] bool made_up() const { return group.link != nullptr; }

  [[nodiscard]] bool in_peer(const void *address) const {
    const std::less<> less;
    return made_up() && !less(address, group.scratch->data()) &&
           less(address, group.scratch->data() + group.scratch->size());
  }

  [[nodiscard]] char *peers_view_of(const char *allocation) const {
    if (allocation == flags) {
      return flags +
             (group.ring ? (group.ranks - peer) * kRingEntryBytes : peer * kCollectiveEntryBytes);
    }
    // A ring reaches its peers only by copies, which never land; its buffer may be twice as large.
    return group.scratch->data() + (group.ring ? 0 : peer * group.buffer_bytes);
  }
};

State state;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables): C functions share it

}  // namespace

namespace bench::stock_peers {

void make_up(const Group &group) {
  state.group = group;
  state.flags = nullptr;
  claim_peer_access();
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
  if (state.flags == nullptr) state.flags = static_cast<char *>(devPtr);
  state.peer = 0;
  *handle = {};
  std::memcpy(handle, &devPtr, sizeof(devPtr));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned int flags) {
  RUNTIME(cudaIpcOpenMemHandle);
  if (!state.made_up()) return runtime(devPtr, handle, flags);
  const char *allocation = nullptr;
  std::memcpy(&allocation, &handle, sizeof(allocation));
  state.peer++;
  *devPtr = state.peers_view_of(allocation);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr) {
  RUNTIME(cudaIpcCloseMemHandle);
  return state.made_up() ? cudaSuccess : runtime(devPtr);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  RUNTIME(cudaMemcpyAsync);
  if (!state.in_peer(dst)) return runtime(dst, src, count, kind, stream);
  state.paced_copies++;
  return state.group.link->send(src, count, stream);
}

}  // extern "C"
#pragma GCC visibility pop
