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

// D [rows, columns], from products over `depth`.
struct Product {
  size_t rows, columns, depth;
};

Product product_of(const Shape &shape) {
  if (shape.layout == Layout::kNT) return {shape.m, shape.k, shape.tokens};
  if (shape.layout == Layout::kNN && shape.suite == Suite::kBulk) {
    return {shape.tokens, shape.k, shape.m};
  }
  return {shape.tokens, shape.m, shape.k};
}

}  // namespace

size_t Shape::buffer_bytes() const { return tokens * buffer_width() * element_bytes(moved()); }

Layer::Layer(const Shape &shape, Storage &storage)
    : shape_(shape),
      transa_(shape.fp8() || shape.layout == Layout::kTN),
      transb_(!shape.fp8() && shape.layout == Layout::kNT),
      backward_(shape.layout != Layout::kTN),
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
  const auto [rows, columns, depth] = product_of(shape);
  a_ = transa_ ? matrix(storage.a, columns, depth, shape.input)
               : matrix(storage.a, depth, columns, shape.input);
  b_ = transb_ ? matrix(storage.b, depth, rows, shape.input)
               : matrix(storage.b, rows, depth, shape.input);
  d_ = matrix(storage.d, rows, columns, shape.output());
  scattered_ = matrix(storage.scattered, shape.tokens / shape.ranks, shape.m, shape.output());
}

CommOverlapType Layer::collective() const {
  return shape_.gather ? CommOverlapType::AG : CommOverlapType::RS;
}

std::unique_ptr<CommOverlapCore> Layer::construct(int rank, const Options &options,
                                                  Channel &channel) const {
  const ExtAllgatherOp allgather = [&channel](void *all, size_t all_bytes, void *mine, size_t bytes,
                                              ExtComm /*group*/) {
    channel.allgather(all, all_bytes, mine, bytes);
  };
  const ExtBarrierOp barrier = [&channel](ExtComm /*group*/) { channel.barrier(); };
  const Dims dims{shape_.tokens, shape_.buffer_width()};
  const DType type = element_bytes(shape_.moved()) == 1 ? DType::kByte : shape_.moved();
  const int ranks = static_cast<int>(shape_.ranks);

  std::unique_ptr<CommOverlapCore> object;
  if (options.method == Suite::kRing) {
    object = std::make_unique<CommOverlapP2PBase>(
        dims, type, rank, ranks, rank, ranks, /*mynode=*/0, /*numnodes=*/1, ranks, allgather,
        barrier, collective(), kStreams, options.cga_size, /*gemm_priority=*/0, /*comm_priority=*/0,
        options.num_sm, options.set_sm_margin, /*use_ce=*/true, /*atomic_gemm=*/false,
        options.aggregate);
  } else {
    object = std::make_unique<CommOverlapBase>(
        dims, type, rank, ranks, rank, ranks, /*mynode=*/0, /*numnodes=*/1, ranks, allgather,
        barrier, options.num_splits, kStreams, options.cga_size, /*gemm_priority=*/0,
        /*comm_priority=*/0, options.num_sm, options.set_sm_margin);
  }
  check(cudaDeviceSynchronize(), "constructing");
  const TensorWrapper &buffer = Subclass::buffer(*object);
  noise_.fill(buffer.dptr(), buffer.numel() * buffer.element_size(), shape_.moved());
  return object;
}

const void *Layer::buffer_of(const CommOverlapCore &object) {
  return Subclass::buffer(object).dptr();
}

void Layer::gemm(cudaStream_t stream) {
  nvte_cublas_gemm(a_.data(), b_.data(), d_.data(), none_.data(), none_.data(), transa_, transb_,
                   /*grad=*/backward_, workspace_.data(), /*accumulate=*/false,
                   /*use_split_accumulator=*/backward_, /*math_sm_count=*/0, stream);
}

void Layer::call(CommOverlapCore &object, cudaStream_t stream) {
  // The flags are those of gemm().
  if (shape_.suite == Suite::kBulk) {
    object.bulk_overlap(a_, transa_, b_, transb_, d_, none_, none_, workspace_, backward_, false,
                        backward_, collective(), none_, stream);
  } else if (shape_.gather) {
    object.split_overlap_ag(a_, transa_, b_, transb_, d_, none_, none_, workspace_, backward_,
                            false, backward_, none_, stream);
  } else {
    object.split_overlap_rs(a_, transa_, b_, transb_, d_, none_, none_, workspace_, backward_,
                            false, backward_, scattered_, stream);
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
