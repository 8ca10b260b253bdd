// The members that TE's extensions read, and the helpers that make views of tensors.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstring>
#include <sstream>

#include "harness/errors.h"
#include "harness/job.h"
#include "harness/trial.h"

namespace te_overlap::test {
namespace {

// Views are never read, so their addresses need only be told apart.
char *address(size_t which) {
  static Bytes space(size_t{8} << 20);
  return &space.at(which << 20);
}

TensorWrapper fp8_tensor(const Shape &shape, bool rowwise, bool columnwise) {
  TensorWrapper tensor;
  if (rowwise) {
    tensor.set_rowwise_data(address(0), kE4m3, shape);
    tensor.set_rowwise_scale_inv(address(1), kFp32, Shape{1});
  }
  if (columnwise) {
    tensor.set_columnwise_data(address(2), kE4m3, Shape{shape[1], shape[0]});
    tensor.set_columnwise_scale_inv(address(3), kFp32, Shape{1});
  }
  tensor.set_scale(address(4), kFp32, Shape{1});
  tensor.set_amax(address(5), kFp32, Shape{1});
  return tensor;
}

TensorWrapper mxfp8_tensor(const Shape &shape, bool rowwise, bool columnwise) {
  TensorWrapper tensor(NVTE_MXFP8_1D_SCALING);
  if (rowwise) {
    tensor.set_rowwise_data(address(0), kE5m2, shape);
    tensor.set_rowwise_scale_inv(address(1), kE8m0, Shape{shape[0], shape[1] / 32});
  }
  if (columnwise) {
    tensor.set_columnwise_data(address(2), kE5m2, shape);
    tensor.set_columnwise_scale_inv(address(3), kE8m0, Shape{shape[0] / 32, shape[1]});
  }
  mark_swizzled(tensor);
  return tensor;
}

// Everything that a GEMM can learn from a tensor.
template <typename Tensor>
std::string describe_view(const Tensor &tensor) {
  std::ostringstream text;
  text << "mode " << tensor.scaling_mode();
  if constexpr (kHasSwizzleFlag<Tensor>)
    text << " swizzled " << tensor.get_with_gemm_swizzled_scales();
  for (const NVTETensorParam parameter :
       {kNVTERowwiseData, kNVTEColumnwiseData, kNVTEScale, kNVTEAmax, kNVTERowwiseScaleInv,
        kNVTEColumnwiseScaleInv}) {
    const NVTEBasicTensor part = tensor.get_parameter(parameter);
    if (part.data_ptr == nullptr) continue;
    text << "; part " << parameter << " at " << part.data_ptr << " type " << part.dtype << ' '
         << testing::PrintToString(shape_of(part.shape));
  }
  return text.str();
}

// The Itanium ABI passes `this` as a first argument, and TE's version does not look at it.
using GetChunk = TensorWrapper (*)(CommOverlapCore *, const TensorWrapper &, size_t, const Shape &);

// TE's own get_tensor_chunk, or null if te-overlap is built into TE's library.
GetChunk stock_get_tensor_chunk() {
  const char *name =
      "_ZN18transformer_engine15CommOverlapCore16get_tensor_chunkERKNS_13TensorWrapperEmRKSt6vector"
      "ImSaImEE";
  Dl_info te{};
  dladdr(dlsym(RTLD_DEFAULT, "nvte_create_tensor"), &te);
  void *stock = dlsym(dlopen(te.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
  return stock == dlsym(RTLD_DEFAULT, name) ? nullptr : reinterpret_cast<GetChunk>(stock);
}

TEST(Members, HoldWhatPyTorchReads) {
  on_ranks({6}, [](Rank &rank) {
    const Group group{rank, 3};
    for (const Op op : {Op::kRingAg, Op::kRingRs}) {
      const Object object = make_object(group, op, {24, 40}, kBf16);
      PointToPoint &ring = as_ring(object);
      EXPECT_EQ(ring._tp_id, rank.id() % 3);
      EXPECT_EQ(ring.get_tp_size(), 3);
      EXPECT_TRUE(ring.is_p2p_overlap() && !ring.is_atomic_gemm() && !ring.is_fp8_ubuf());
      EXPECT_EQ(shape_of(ring._ubuf.shape()), (Shape{24, 40}));
      EXPECT_EQ(ring._ubuf.dtype(), kBf16);
      ASSERT_EQ(ring._ubufs.size(), 3U);
      for (size_t slot = 0; slot < 3; ++slot) {
        EXPECT_EQ(ring._ubufs[slot].dptr(), static_cast<char *>(ring.get_ubuf_dptr()) + slot * 640);
        EXPECT_EQ(shape_of(ring._ubufs[slot].shape()), (Shape{8, 40}));
      }
      ASSERT_FALSE(ring._stream_send.empty());
      if (on_gpu()) {
        EXPECT_EQ(cudaStreamSynchronize(ring._stream_send[0]), cudaSuccess);
        EXPECT_EQ(cudaStreamSynchronize(ring._stream_recv), cudaSuccess);
      }
    }
    const Object object =
        make_object(group, Op::kBulkAg, {24, 40}, DType::kByte, {.atomic_gemm = true});
    Collective &bulk = as_collective(object);
    EXPECT_EQ(bulk._tp_id, rank.id() % 3);
    EXPECT_EQ(bulk._tp_size, 3);
    EXPECT_TRUE(!bulk.is_p2p_overlap() && bulk.is_atomic_gemm() && bulk.is_fp8_ubuf());
    EXPECT_EQ(shape_of(bulk._ubuf.shape()), (Shape{24, 40}));
#ifdef TE_OVERLAP_LAYOUT_B
    EXPECT_FALSE(bulk.with_cublasmp());
#endif
  });
}

TEST(Members, TheCommunicationStreamHasThePriorityAskedFor) {
  if (!on_gpu()) GTEST_SKIP() << "the host device has no priorities";
  on_ranks({2}, [](Rank &rank) {
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "priority range");
    for (const int asked : {0, -1}) {
      const Object object =
          make_object({rank}, {.op = Op::kBulkAg, .options = {.comm_priority = asked}});
      int priority = 1;
      check_cuda(cudaStreamGetPriority(as_collective(object)._stream_comm, &priority), "priority");
      EXPECT_EQ(priority, asked == 0 ? highest : asked);
    }
  });
}

TEST(Members, CopyIntoBufferTakesASlotOrTheWholeAndEitherUsage) {
  on_ranks({2}, [](Rank &rank) {
    const Object object = make_object({rank}, Op::kRingAg, {8, 16}, DType::kByte);
    const Memory memory = allocate(256);
    Bytes bytes(256);
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i);
    copy(memory.get(), bytes.data(), bytes.size());
    Bytes expected(128);
    for (const bool local : {false, true}) {
      for (const bool rowwise : {true, false}) {
        const size_t rows = local ? 4 : 8;
        TensorWrapper source(memory.get(), Shape{rows, 16}, kE4m3);
        source.set_columnwise_data(memory.get() + 128, kE4m3, Shape{16, rows});
        object->copy_into_buffer(main_stream(), source, local, rowwise);
        std::memcpy(&expected.at(local ? rank.id() * 64 : 0), &bytes.at(rowwise ? 0 : 128),
                    rows * 16);
        Bytes got(128);
        copy(got.data(), object->get_ubuf_dptr(), got.size());
        synchronize();
        EXPECT_EQ(got, expected) << "local " << local << ", rowwise " << rowwise;
      }
    }
    const auto put = [&](const Shape &shape, DType type, bool rowwise) {
      return error_of([&] {
        object->copy_into_buffer(main_stream(), {memory.get(), shape, type}, true, rowwise);
      });
    };
    EXPECT_TRUE(mentions(put({5, 16}, kE4m3, true), {}));
    EXPECT_TRUE(mentions(put({2, 16}, kBf16, true), {}));
    EXPECT_TRUE(mentions(put({4, 16}, kE4m3, false), {}));
  });
}

TEST(Members, ChunksPointIntoTheTensorOrTheBuffer) {
  on_ranks({2}, [](Rank &rank) {
    const Object object = make_object({rank}, Op::kRingAg, {256, 256}, DType::kByte);
    char *buffer = static_cast<char *>(object->get_ubuf_dptr());
    const Shape half = {128, 256};
    const size_t offset = half[0] * half[1];
    const TensorWrapper source = mxfp8_tensor({256, 256}, true, false);

    const TensorWrapper chunk = object->get_tensor_chunk(source, offset, half);
    EXPECT_EQ(chunk.dptr(), address(0) + offset);
    EXPECT_EQ(shape_of(chunk.shape()), half);
    EXPECT_EQ(chunk.get_rowwise_scale_inv().data_ptr, address(1) + offset / 32);

    TensorWrapper expected = object->get_tensor_chunk(source, offset, half);
    expected.set_rowwise_data(buffer + offset, kE5m2, half);
    EXPECT_EQ(describe_view(object->get_buffer_chunk_like(source, offset, half)),
              describe_view(expected));

    expected = object->get_tensor_chunk(source, 0, half);
    expected.set_rowwise_data(buffer + offset, kE5m2, half);
    EXPECT_EQ(describe_view(as_ring(object).get_buffer_chunk_by_id(source, 1)),
              describe_view(expected));

    EXPECT_TRUE(refused([&] { as_ring(object).get_buffer_chunk_by_id(source, 2); }, {}));
    EXPECT_TRUE(refused([&] { object->get_tensor_chunk(source, offset * 2, half); }, {}));
    EXPECT_TRUE(refused([&] { object->get_tensor_chunk(source, 0, {64, 256}); }, {"128"}));
  });
}

TEST(Members, ChunksAreThoseOfStockTe) {
  if (stock_get_tensor_chunk() == nullptr) GTEST_SKIP() << "this TE has no module of its own";
  on_ranks({1}, [](Rank &rank) {
    const Object object = make_object({rank}, {});
    const Shape shape = {512, 256};
    std::vector<TensorWrapper> sources;
    sources.emplace_back(address(0), shape, kBf16);
    sources.emplace_back(address(0), Shape{256, 2, 256}, kFp32);
    for (const auto &[rowwise, columnwise] :
         {std::pair{true, false}, {false, true}, {true, true}}) {
      sources.push_back(fp8_tensor(shape, rowwise, columnwise));
      sources.push_back(mxfp8_tensor(shape, rowwise, columnwise));
    }
    for (const TensorWrapper &source : sources) {
      for (const auto &[first, rows] :
           {std::pair<size_t, size_t>{0, 512}, {128, 256}, {384, 128}}) {
        const Shape chunk = {rows, 256};
        EXPECT_EQ(
            describe_view(object->get_tensor_chunk(source, first * 256, chunk)),
            describe_view(stock_get_tensor_chunk()(object.get(), source, first * 256, chunk)));
      }
    }
  });
}

}  // namespace
}  // namespace te_overlap::test
