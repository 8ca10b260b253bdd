// SwiGLU, silu(gate) * up, and its backward. A warp takes a *subtile* of 32 rows by 32 columns in
// four steps. In each step a lane has one vector of eight elements.
//
// These macros choose a variant:
//
//   SWIGLU       0 for none, FORWARD or BACKWARD
//   D_TYPE       the type of gate, up and the incoming gradient
//   SWIGLU_TYPE  the result's type: D_TYPE, or in the backward pass also FP8
#pragma once

#include "../common/types.cuh"

#define FORWARD 1
#define BACKWARD 2

constexpr u32 kSubtileSide = 32, kSubtileSteps = 4, kSubtileVectors = kSubtileSide / 8;
constexpr bool kSwigluCasts = SWIGLU_TYPE == E4M3 || SWIGLU_TYPE == E5M2;

// Rust has the same struct, and `Swiglu` there says what the tensors are.
struct SwigluArguments {
  uint4 *gate_up, *result;
  u32 *transpose;
  const float *scale;
  float *scale_inv;
  u32 *amax;
  u32 rows, vectors;  // Of gate, and of up.
};

// A lane's place in a subtile. Its four rows are neighbours, so that they make a word of a
// transpose.
DEVICE u32 subtile_row(u32 step) { return lane_id() / kSubtileVectors * kSubtileSteps + step; }
DEVICE u32 subtile_vector() { return lane_id() % kSubtileVectors; }

struct GateAndUp {
  uint4 gate, up;
};

// One lane's part. Rows and vectors are counted in the whole of gate.
class Swiglu {
 public:
  DEVICE Swiglu(const SwigluArguments &arguments)
      : arguments_(arguments), scale_(kSwigluCasts ? *arguments.scale : 1.0f) {}

  // Gate and up are read or written once, and must not push a GEMM's operands out of the cache.
  DEVICE GateAndUp load(u32 row, u32 vector) const {
    const uint4 *const gate = gate_at(row, vector);
    return {__ldcs(gate), __ldcs(gate + arguments_.vectors)};
  }

  DEVICE void store(u32 row, u32 vector, const GateAndUp &both) const {
    uint4 *const gate = gate_at(row, vector);
    __stcs(gate, both.gate), __stcs(gate + arguments_.vectors, both.up);
  }

  DEVICE void prefetch(u32 row, u32 vector) const {
    const uint4 *const gate = gate_at(row, vector);
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(gate),
                 "l"(gate + arguments_.vectors));
  }

  DEVICE void forward(u32 row, u32 vector, const GateAndUp &both) {
    uint4 result;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 gate = unpack((&both.gate.x)[i]), up = unpack((&both.up.x)[i]);
      (&result.x)[i] = round(gate.x * sigmoid(gate.x) * up.x, gate.y * sigmoid(gate.y) * up.y);
    }
    arguments_.result[row * arguments_.vectors + vector] = result;
  }

  // Returns what `store_transposed` needs: in FP8, eight gradients of gate and then eight of up.
  DEVICE uint4 backward(u32 row, u32 vector, GateAndUp both, uint4 gradient) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      u32 &gates = (&both.gate.x)[i], &ups = (&both.up.x)[i];
      const float2 gate = unpack(gates), up = unpack(ups), incoming = unpack((&gradient.x)[i]);
      const float2 low = gradients(gate.x, up.x, incoming.x);
      const float2 high = gradients(gate.y, up.y, incoming.y);
      gates = round(low.x, high.x), ups = round(low.y, high.y);
    }
    const u32 first = 2 * row * arguments_.vectors + vector, second = first + arguments_.vectors;
    if (!kSwigluCasts) {
      arguments_.result[first] = both.gate, arguments_.result[second] = both.up;
      return {};
    }
    const uint2 gate = cast(both.gate), up = cast(both.up);
    uint2 *const result = reinterpret_cast<uint2 *>(arguments_.result);
    result[first] = gate, result[second] = up;
    return {gate.x, gate.y, up.x, up.y};
  }

  DEVICE bool transposes() const { return kSwigluCasts && arguments_.transpose != nullptr; }

  // `rows` are what `backward` has returned in a subtile's steps, from `first_row` on.
  DEVICE void store_transposed(u32 first_row, u32 vector,
                               const uint4 (&rows)[kSubtileSteps]) const {
    const u32 pitch = arguments_.rows / 4;
#pragma unroll
    for (u32 word = 0; word < 4; word++) {
      const u32 first_column = 8 * (vector + word / 2 * arguments_.vectors) + word % 2 * 4;
#pragma unroll
      for (u32 byte = 0; byte < 4; byte++) {
        const auto of_two = [&](u32 row) {
          return __byte_perm((&rows[row].x)[word], (&rows[row + 1].x)[word], 0x40 + 0x11 * byte);
        };
        arguments_.transpose[(first_column + byte) * pitch + first_row / 4] =
            __byte_perm(of_two(0), of_two(2), 0x5410);
      }
    }
  }

  // Needs the whole warp.
  DEVICE void end() const {
    if (arguments_.amax == nullptr) return;
    const float2 two = unpack(amaxes_);
    // Magnitudes sort as their bits do.
    const u32 amax = __reduce_max_sync(~0u, __float_as_uint(fmaxf(two.x, two.y)));
    if (lane_id() != 0) return;
    if (amax > *static_cast<volatile u32 *>(arguments_.amax)) atomicMax(arguments_.amax, amax);
    if (kSwigluCasts && blockIdx.x == 0) *arguments_.scale_inv = __frcp_rn(scale_);
  }

 private:
  DEVICE uint4 *gate_at(u32 row, u32 vector) const {
    return arguments_.gate_up + (2 * row * arguments_.vectors + vector);
  }

  DEVICE static float sigmoid(float x) {
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
    return result;
  }

  // Of gate, and of up.
  DEVICE static float2 gradients(float gate, float up, float incoming) {
    const float s = sigmoid(gate);
    return {incoming * s * fmaf(gate, 1.0f - s, 1.0f) * up, incoming * (gate * s)};
  }

  // The amax is that of the rounded values, and passes over NaNs.
  DEVICE u32 round(float low, float high) {
    const u32 pair = pack(low, high), magnitudes = pair & 0x7fff7fff;
    if (D_TYPE == FP16) asm("max.f16x2 %0, %0, %1;" : "+r"(amaxes_) : "r"(magnitudes));
    if (D_TYPE == BF16) asm("max.bf16x2 %0, %0, %1;" : "+r"(amaxes_) : "r"(magnitudes));
    return pair;
  }

  DEVICE uint2 cast(uint4 vector) const {
    u16 pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 two = unpack((&vector.x)[i]);
#define CAST(type)                                \
  asm("cvt.rn.satfinite." type ".f32 %0, %1, %2;" \
      : "=h"(pairs[i])                            \
      : "f"(two.y * scale_), "f"(two.x * scale_))
      if constexpr (SWIGLU_TYPE == E4M3) CAST("e4m3x2");
      if constexpr (SWIGLU_TYPE == E5M2) CAST("e5m2x2");
    }
    return {pairs[0] | u32{pairs[1]} << 16, pairs[2] | u32{pairs[3]} << 16};
  }

  const SwigluArguments &arguments_;
  const float scale_;
  u32 amaxes_ = 0;
};
