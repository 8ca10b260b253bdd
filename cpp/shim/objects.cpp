#include "objects.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "nccl_objects.h"

namespace te_overlap {
namespace {

struct Table {
  std::mutex mutex;
  // With TE's class in its name, the map's code would match TE's version script and be exported.
  std::unordered_map<const void *, rust::Box<Object>> halves;
  // The objects, by the addresses of their buffers.
  std::unordered_map<size_t, Halves> owners;
};

// Never destroyed: objects may outlive this library's statics.
Table &table() {
  static auto *const table = new Table;
  return *table;
}

std::atomic<bool> exiting{false};

#ifdef NVTE_UB_WITH_MPI
// As in TE, an MPI build goes by MPI_COMM_WORLD and ignores the ranks and callbacks that it is
// given.
class Gatherer final : public AllGatherCallback {
 public:
  Gatherer(Construction &arguments, const ExtAllgatherOp & /*ignored*/) {
    int started = 0;
    check(MPI_Initialized(&started));
    if (started == 0) throw std::runtime_error("te-overlap: this build needs MPI_Init first");
    check(MPI_Comm_rank(MPI_COMM_WORLD, &arguments.myrank));
    check(MPI_Comm_size(MPI_COMM_WORLD, &arguments.numranks));
    const int group = arguments.myrank / std::max(arguments.tp_size, 1);
    check(MPI_Comm_split(MPI_COMM_WORLD, group, arguments.myrank, &group_));
    check(MPI_Comm_rank(group_, &arguments.mylocal));
    check(MPI_Comm_size(group_, &arguments.numlocal));
  }
  ~Gatherer() override { MPI_Comm_free(&group_); }

  rust::String all_gather(rust::Slice<uint8_t> mine, rust::Slice<uint8_t> all,
                          bool world) override {
    const auto bytes = static_cast<int>(mine.size());
    return catching([&] {
      check(MPI_Allgather(mine.data(), bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE,
                          world ? MPI_COMM_WORLD : group_));
    });
  }

 private:
  static void check(int status) {
    if (status == MPI_SUCCESS) return;
    throw std::runtime_error("te-overlap: MPI failed with status " + std::to_string(status));
  }

  MPI_Comm group_ = MPI_COMM_NULL;
};
#else
class Gatherer final : public AllGatherCallback {
 public:
  Gatherer(Construction & /*arguments*/, const ExtAllgatherOp &callback) : callback_(callback) {}

  rust::String all_gather(rust::Slice<uint8_t> mine, rust::Slice<uint8_t> all,
                          bool world) override {
    if (!callback_) return "allgather_handle is empty";
    return catching([&] {
      callback_(all.data(), all.size(), mine.data(), mine.size(), world ? "world" : "intra");
    });
  }

 private:
  const ExtAllgatherOp &callback_;
};
#endif

}  // namespace

Members attach(CommOverlapCore *self, Construction &arguments,
               const std::vector<size_t> &buffer_shape, const ExtAllgatherOp &all_gather) {
  const Range range("constructor");
  watch_for_exit();
  call_rust("the Python layer", install_layer);
  Gatherer gatherer(arguments, all_gather);
  const auto build = [&] {
    return construct(arguments, {buffer_shape.data(), buffer_shape.size()}, gatherer);
  };
  rust::Box<Object> half = call_rust("constructor", build, gatherer.caught());
  const Members members = half->members();
  const std::lock_guard lock(table().mutex);
  table().owners.insert_or_assign(members.buffer.rowwise.data, Halves{self, &*half});
  table().halves.insert_or_assign(self, std::move(half));
  return members;
}

const Object &rust_half(const CommOverlapCore *self) {
  {
    const std::lock_guard lock(table().mutex);
    const auto entry = table().halves.find(self);
    if (entry != table().halves.end()) return *entry->second;
  }
  require_fit();
  if (is_on_communicator(self)) {
    throw std::runtime_error(
        "te-overlap: an object on an NCCL communicator (with_cublasmp) has no buffer, so it has no "
        "bulk or external overlap");
  }
  throw std::runtime_error("te-overlap: the object was not constructed with a buffer");
}

Halves owner_of(const void *buffer) {
  const std::lock_guard lock(table().mutex);
  const auto entry = table().owners.find(to_integer(buffer));
  return entry == table().owners.end() ? Halves{} : entry->second;
}

void overlap(const CommOverlapCore *self, Operation operation, const GemmCall &call,
             NVTETensor extra, cudaStream_t stream, const float *scale_inv) {
  // In the order of Operation.
  static constexpr std::array kNames{"split_overlap_ag", "split_overlap_rs",
                                     "bulk_overlap (all-gather)", "bulk_overlap (reduce-scatter)"};
  const bool is_split = operation == Operation::GatherGemm || operation == Operation::GemmScatter;
  if (is_split && is_on_communicator(self)) return call_comm_gemm(self, operation, call, stream);
  const Object &half = rust_half(self);
  TeGemm(call).run(half, kNames[static_cast<size_t>(operation)], [&](const auto &...gemm) {
    half.overlap(gemm..., operation, describe(extra), to_integer(scale_inv), to_integer(stream));
  });
}

void detach(const CommOverlapCore *self) noexcept {
  if (is_on_communicator(self)) return destroy_context(self);
  std::unique_lock lock(table().mutex);
  const auto entry = table().halves.extract(self);
  if (entry) {
    // After a device reset, a newer object may have its buffer at the same address.
    const auto owner = table().owners.find(entry.mapped()->members().buffer.rowwise.data);
    if (owner != table().owners.end() && owner->second.self == self) table().owners.erase(owner);
  }
  // Destroying the entry waits for the device, which must not hold up other threads' calls.
  lock.unlock();
}

void watch_for_exit() {
  // The object's own tensors have made TE's pool by now, so this runs before the pool is destroyed.
  [[maybe_unused]] static const int registered = std::atexit([] { exiting = true; });
}

void abandon_if_exiting(TensorWrapper &tensor) noexcept {
  if (!exiting) return;
  alignas(TensorWrapper) std::array<char, sizeof(TensorWrapper)> never_destroyed{};
  new (never_destroyed.data()) TensorWrapper(std::move(tensor));
}

}  // namespace te_overlap
