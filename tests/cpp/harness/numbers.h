// Element types, converted by CUDA's own headers rather than by the code under test.
#ifndef TE_OVERLAP_TESTS_HARNESS_NUMBERS_H_
#define TE_OVERLAP_TESTS_HARNESS_NUMBERS_H_

#include <transformer_engine/transformer_engine.h>

#include <cstddef>
#include <vector>

namespace te_overlap::test {

using transformer_engine::DType;
using Values = std::vector<double>;
using Bytes = std::vector<char>;

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;
constexpr DType kFp32 = DType::kFloat32;
constexpr DType kE4m3 = DType::kFloat8E4M3;
constexpr DType kE5m2 = DType::kFloat8E5M2;
constexpr DType kE8m0 = DType::kFloat8E8M0;

constexpr bool is_fp8(DType type) { return type == kE4m3 || type == kE5m2; }
size_t size_of(DType type);
const char *name_of(DType type);

// Rounds to nearest, ties to even. FP8 saturates.
Bytes encode(DType type, const Values &values);
Values decode(DType type, const char *bytes, size_t count);
Values rounded(DType type, const Values &values);

Values transposed(const Values &matrix, size_t width);

// MXFP8 scales, one for each row and block of 32, in the order that cuBLAS reads them.
Values swizzled(const Values &scales, size_t blocks);

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_NUMBERS_H_
