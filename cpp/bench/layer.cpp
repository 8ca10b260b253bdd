#include "layer.h"

#include <transformer_engine/gemm.h>

#include <vector>

namespace bench {
namespace {

using transformer_engine::CommOverlapBase;
using transformer_engine::CommOverlapP2PBase;
using transformer_engine::CommOverlapType;
using Dims = std::vector<size_t>;

// What TE's PyTorch modules pass on Hopper and later.
constexpr int kStreams = 3;
constexpr size_t kWorkspaceBytes = kStreams * ((size_t{32} << 20U) + 1024);

// Reads a protected member, as TE's PyTorch subclasses do.
struct Subclass : CommOverlapCore {
  static const TensorWrapper &buffer(const CommOverlapCore &core) { return core.*&Subclass::_ubuf; }
};

}  // namespace

size_t Shape::buffer_bytes() const { return tokens * buffer_width() * element_bytes(moved()); }

Layer::Layer(const Shape &shape, Storage &storage)
    : shape_(shape),
      noise_(storage.noise),
      workspace_(storage.workspace.reserve(kWorkspaceBytes), Dims{kWorkspaceBytes}, DType::kByte),
      none_(nullptr, Dims{0}, shape.output()) {
  const float one = 1;
  void *scale = storage.scale.reserve(sizeof(one));
  check(cudaMemcpy(scale, &one, sizeof(one), cudaMemcpyHostToDevice), "setting the FP8 scale");

  const auto matrix = [&](Buffer &memory, size_t rows, size_t columns, DType type) {
    const size_t bytes = rows * columns * element_bytes(type);
    noise_.fill(memory.reserve(bytes), bytes, type);
    float *scale_inv = type == DType::kFloat8E4M3 ? static_cast<float *>(scale) : nullptr;
    return TensorWrapper(memory.data(), Dims{rows, columns}, type, nullptr, nullptr, scale_inv);
  };
  a_ = matrix(storage.a, shape.m, shape.k, shape.input);
  b_ = matrix(storage.b, shape.tokens, shape.k, shape.input);
  d_ = matrix(storage.d, shape.tokens, shape.m, shape.output());
  scattered_ = matrix(storage.scattered, shape.tokens / shape.ranks, shape.m, shape.output());
}

CommOverlapType Layer::collective() const {
  return shape_.gather ? CommOverlapType::AG : CommOverlapType::RS;
}

std::unique_ptr<CommOverlapCore> Layer::construct(int rank, Channel &channel) const {
  const ExtAllgatherOp allgather = [&channel](void *all, size_t all_bytes, void *mine, size_t bytes,
                                              ExtComm /*group*/) {
    channel.allgather(all, all_bytes, mine, bytes);
  };
  const ExtBarrierOp barrier = [&channel](ExtComm /*group*/) { channel.barrier(); };
  const Dims dims{shape_.tokens, shape_.buffer_width()};
  const DType type = element_bytes(shape_.moved()) == 1 ? DType::kByte : shape_.moved();
  const int ranks = static_cast<int>(shape_.ranks);

  // Apart from the splits, initialize_ub's options are the constructors' own defaults.
  std::unique_ptr<CommOverlapCore> object;
  if (shape_.suite == Suite::kRing) {
    object = std::make_unique<CommOverlapP2PBase>(dims, type, rank, ranks, rank, ranks,
                                                  /*mynode=*/0, /*numnodes=*/1, ranks, allgather,
                                                  barrier, collective());
  } else {
    object = std::make_unique<CommOverlapBase>(dims, type, rank, ranks, rank, ranks, /*mynode=*/0,
                                               /*numnodes=*/1, ranks, allgather, barrier,
                                               /*num_splits=*/4);
  }
  check(cudaDeviceSynchronize(), "constructing");
  const TensorWrapper &buffer = Subclass::buffer(*object);
  noise_.fill(buffer.dptr(), buffer.numel() * buffer.element_size(), shape_.moved());
  return object;
}

void Layer::gemm(cudaStream_t stream) {
  nvte_cublas_gemm(a_.data(), b_.data(), d_.data(), none_.data(), none_.data(), /*transa=*/true,
                   /*transb=*/false, /*grad=*/false, workspace_.data(), /*accumulate=*/false,
                   /*use_split_accumulator=*/false, /*math_sm_count=*/0, stream);
}

void Layer::call(CommOverlapCore &object, cudaStream_t stream) {
  // The flags are those of gemm().
  if (shape_.suite == Suite::kBulk) {
    object.bulk_overlap(a_, true, b_, false, d_, none_, none_, workspace_, false, false, false,
                        collective(), none_, stream);
  } else if (shape_.gather) {
    object.split_overlap_ag(a_, true, b_, false, d_, none_, none_, workspace_, false, false, false,
                            none_, stream);
  } else {
    object.split_overlap_rs(a_, true, b_, false, d_, none_, none_, workspace_, false, false, false,
                            scattered_, stream);
  }
}

std::vector<double> Layer::result(const CommOverlapCore &object, size_t rank) const {
  if (shape_.suite != Suite::kBulk) {
    const TensorWrapper &output = shape_.gather ? d_ : scattered_;
    return spot_values(output.dptr(), output.numel(), shape_.output());
  }
  // A bulk all-gather fills the buffer, and a bulk reduce-scatter the rank's own slot.
  const size_t bytes = shape_.buffer_bytes() / (shape_.gather ? 1 : shape_.ranks);
  const char *buffer = static_cast<const char *>(Subclass::buffer(object).dptr());
  return spot_values(buffer + (shape_.gather ? 0 : rank * bytes),
                     bytes / element_bytes(shape_.moved()), shape_.moved());
}

}  // namespace bench
