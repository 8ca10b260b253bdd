// The tensor cores: one warpgroup multiplies 64 rows of a stage by its W.
#pragma once

#include "layout.cuh"

using Accumulators = float[WIDTH / 2];
using MmaSums = float[MMA_WIDTH / 2];

// The descriptors are operands 0 and 1, so an accumulator has the same number at every width.
#define NAMES_128                                                                            \
  "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25," \
  "%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define NAMES_160 NAMES_128 ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"
#define NAMES_192 NAMES_160 ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"
#define NAMES_224 \
  NAMES_192 ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"
#define NAMES_256 \
  NAMES_224 ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"

#define FOUR(use, i) use(sums[i]), use(sums[i + 1]), use(sums[i + 2]), use(sums[i + 3])
#define SIXTEEN(use, i) FOUR(use, i), FOUR(use, i + 4), FOUR(use, i + 8), FOUR(use, i + 12)
#define OPERANDS_128(use) SIXTEEN(use, 0), SIXTEEN(use, 16), SIXTEEN(use, 32), SIXTEEN(use, 48)
#define OPERANDS_160(use) OPERANDS_128(use), SIXTEEN(use, 64)
#define OPERANDS_192(use) OPERANDS_160(use), SIXTEEN(use, 80)
#define OPERANDS_224(use) OPERANDS_192(use), SIXTEEN(use, 96)
#define OPERANDS_256(use) OPERANDS_224(use), SIXTEEN(use, 112)

#define TYPE_2 ".f16"
#define TYPE_3 ".bf16"
#define TYPE_4 ".e4m3"
#define TYPE_5 ".e5m2"
#if X_TYPE == E4M3 || X_TYPE == E5M2
#define SHAPE_K "k32"
#define TRANSPOSED(x, w) ""
#else
#define SHAPE_K "k16"
#define TRANSPOSED(x, w) ", " #x ", " #w
#endif

#define WGMMA_OF(width, x_type, w_type, x_mn, w_mn, adds, use)        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width SHAPE_K     \
               ".f32" TYPE_##x_type TYPE_##w_type " {" NAMES_##width  \
               "}, %0, %1, " adds ", 1, 1" TRANSPOSED(x_mn, w_mn) ";" \
               : "+l"(x), "+l"(w), OPERANDS_##width(use))
#define EXPAND(macro, ...) macro(__VA_ARGS__)
#define WGMMA(adds, use) \
  EXPAND(WGMMA_OF, MMA_WIDTH, X_TYPE, W_TYPE, X_MN_MAJOR, W_MN_MAJOR, adds, use)

// A product that starts the sums only writes them, which leaves their registers free before it.
// One that restarts them does the same in the registers that they had, which ptxas would not reuse.
enum class Product { kStarts, kRestarts, kAdds };

template <Product product>
DEVICE void wgmma(MmaSums &sums, u64 x, u64 w) {
  if constexpr (product == Product::kStarts) {
    WGMMA("0", "=f");
  } else if constexpr (product == Product::kRestarts) {
    WGMMA("0", "+f");
  } else {
    WGMMA("1", "+f");
  }
}

// The descriptors of an input in the stages: the 128-byte swizzle, with 1024 bytes from one group
// of eight rows to the next.
template <bool is_mn_major>
class Descriptors {
 public:
  // `address` is in the first stage. The shuffle keeps ptxas from working this out anew for each k
  // block.
  DEVICE Descriptors(u32 address)
      : first_(__shfl_sync(~0u, (address & 0x3ffff) / 16 | kLeadingBytes / 16 << 16, 0)) {}

  // A `quarter` of a k block is a quarter of each row, or of an MN-major input's rows.
  DEVICE u64 of(u32 stage, u32 quarter, u32 column = 0) const {
    constexpr u32 kQuarterBytes = (is_mn_major ? kSquareBytes : kBlockBytes) / 4;
    const u32 within = (quarter * kQuarterBytes + column * kBlockBytes) / 16;
    return u64{1} << 62 | u64{1024 / 16} << 32 | first_ + stage * (kStageBytes / 16) + within;
  }

 private:
  static constexpr u32 kLeadingBytes = is_mn_major ? kSquareBytes : 16;
  const u32 first_;
};

// What one warpgroup multiplies.
struct Inputs {
  Descriptors<X_MN_MAJOR> x;
  Descriptors<W_MN_MAJOR> w;

  DEVICE Inputs(u32 stages, u32 warpgroup)
      : x(stages + warpgroup * (kXBytes / kMathWarpgroups)), w(stages + kXBytes) {}
};

// Starts the four products of one k block, from `column` of the tile on, as one group.
template <Product product>
DEVICE void multiply_block(MmaSums &sums, const Inputs &inputs, u32 stage, u32 column = 0) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma<product>(sums, inputs.x.of(stage, 0), inputs.w.of(stage, 0, column));
#pragma unroll
  for (int i = 1; i < 4; i++) {
    wgmma<Product::kAdds>(sums, inputs.x.of(stage, i), inputs.w.of(stage, i, column));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `groups` are in flight.
template <int groups>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(groups) : "memory");
}

// Keeps the compiler from reading the sums before the wait that precedes this.
DEVICE void pin(MmaSums &sums) {
#pragma unroll
  for (float &sum : sums) asm volatile("" : "+f"(sum)::"memory");
}
