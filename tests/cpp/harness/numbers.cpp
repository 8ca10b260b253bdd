#include "harness/numbers.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace te_overlap::test {
namespace {

class PowerOfTwo {
 public:
  PowerOfTwo() = default;
  explicit PowerOfTwo(float value) : biased_(static_cast<uint8_t>(std::ilogb(value) + 127)) {}
  explicit operator float() const { return std::ldexp(1.0F, biased_ - 127); }

 private:
  uint8_t biased_ = 0;
};

// Calls `action` with an element of the type, and its name.
template <typename Action>
auto with_element(DType type, Action action) {
  switch (type) {
    case kBf16:
      return action(__nv_bfloat16{}, "bf16");
    case kFp16:
      return action(__half{}, "fp16");
    case kFp32:
      return action(float{}, "fp32");
    case kE4m3:
      return action(__nv_fp8_e4m3{}, "e4m3");
    case kE5m2:
      return action(__nv_fp8_e5m2{}, "e5m2");
    case kE8m0:
      return action(PowerOfTwo{}, "e8m0");
    default:
      throw std::invalid_argument("the tests have no numbers of this type");
  }
}

}  // namespace

size_t size_of(DType type) {
  return with_element(type, [](auto element, const char *) { return sizeof(element); });
}

const char *name_of(DType type) {
  return with_element(type, [](auto, const char *name) { return name; });
}

Bytes encode(DType type, const Values &values) {
  return with_element(type, [&](auto element, const char *) {
    Bytes bytes(values.size() * sizeof(element));
    for (size_t i = 0; i < values.size(); ++i) {
      element = decltype(element)(static_cast<float>(values[i]));
      std::memcpy(&bytes[i * sizeof(element)], &element, sizeof(element));
    }
    return bytes;
  });
}

Values decode(DType type, const char *bytes, size_t count) {
  return with_element(type, [&](auto element, const char *) {
    Values values(count);
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(static_cast<void *>(&element), bytes + i * sizeof(element), sizeof(element));
      values[i] = static_cast<float>(element);
    }
    return values;
  });
}

Values rounded(DType type, const Values &values) {
  return decode(type, encode(type, values).data(), values.size());
}

Values transposed(const Values &matrix, size_t width) {
  const size_t height = matrix.size() / width;
  Values result(matrix.size());
  for (size_t i = 0; i < matrix.size(); ++i) result[i % width * height + i / width] = matrix[i];
  return result;
}

// Tiles of 128 rows by 4 blocks follow each other along the blocks. Inside a tile, rows r, r + 32,
// r + 64 and r + 96 share one line of 16 scales.
Values swizzled(const Values &scales, size_t blocks) {
  Values result(scales.size());
  for (size_t i = 0; i < scales.size(); ++i) {
    const size_t row = i / blocks;
    const size_t block = i % blocks;
    const size_t tile = row / 128 * (blocks / 4) + block / 4;
    result.at(tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4) = scales[i];
  }
  return result;
}

}  // namespace te_overlap::test
