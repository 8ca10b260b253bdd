// matmul.h on the host device. Elements are -1, 0 and 1, so every result is exact in every type.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <te_overlap/matmul.h>
#include <te_overlap/te_overlap.h>
#include <unistd.h>

#include "ranks.h"

typedef enum Operation { kGather, kGatherAndKeep, kScatter, kAllReduce } Operation;

typedef struct Case {
  Operation operation;
  int64_t n, k, m;
  NVTEOverlapType a_type, b_type, d_type;
  NVTEOverlapLayout b_layout;
} Case;

// One rank's matrices for a case.
typedef struct Call {
  NVTEOverlapMatrix a, b, d, gathered;
} Call;

static const Case kSmall = {kGatherAndKeep,
                            6,
                            16,
                            16,
                            kNVTEOverlapBFloat16,
                            kNVTEOverlapBFloat16,
                            kNVTEOverlapBFloat16,
                            kNVTEOverlapColumnMajor};
static const float kAScale = 2, kBScale = 0.25F;

static bool is_fp8(NVTEOverlapType type) { return type >= kNVTEOverlapFloat8E4M3; }

static bool gathers(const Case *c) { return c->operation <= kGatherAndKeep; }

static size_t size_of(NVTEOverlapType type) {
  if (type == kNVTEOverlapFloat32) return 4;
  return is_fp8(type) ? 1 : 2;
}

// The bits of a normal number, or 0, that `type` holds exactly.
static uint32_t bits_of(float value, NVTEOverlapType type) {
  static const int kExponentBits[] = {0, 8, 5, 8, 4, 5};
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  if (value == 0) return 0;
  const int width = 8 * (int)size_of(type);
  const int fraction = width - 1 - kExponentBits[type];
  const uint32_t exponent = ((bits >> 23) & 0xff) - 127 + (1U << (kExponentBits[type] - 1)) - 1;
  return (bits >> 31) << (width - 1) | exponent << fraction | (bits & 0x7fffff) >> (23 - fraction);
}

static char *element(const NVTEOverlapMatrix *matrix, int64_t row, int64_t col) {
  const int64_t index =
      matrix->layout == kNVTEOverlapRowMajor ? row * matrix->cols + col : col * matrix->rows + row;
  return (char *)matrix->data + index * size_of(matrix->type);
}

static bool holds(const NVTEOverlapMatrix *matrix, int64_t row, int64_t col, float value) {
  const size_t size = size_of(matrix->type);
  uint32_t bits = 0;
  memcpy(&bits, element(matrix, row, col), size);
  const uint32_t minus_zero = 1U << (8 * size - 1);
  return (bits == minus_zero ? 0 : bits) == bits_of(value, matrix->type);
}

// An element of the `seed`th matrix.
static float drawn(int seed, int64_t row, int64_t col) {
  const uint64_t mixed = (seed * 7919ULL + row * 104729ULL + col + 1) * 0x9e3779b97f4a7c15ULL;
  return (float)(((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9ULL >> 40) % 3) - 1;
}

// The ranks of an all-gather have parts of one `a`.
static int a_seed(const Case *c, int rank, int round) {
  return 100 * round + (gathers(c) ? 0 : rank);
}

static int b_seed(int rank, int round) { return 100 * round + 50 + rank; }

static int64_t first_row(int64_t n, int rank, int ranks) {
  const int64_t first = (n + ranks - 1) / ranks * rank;
  return first < n ? first : n;
}

static NVTEOverlapMatrix new_matrix(int64_t rows, int64_t cols, NVTEOverlapType type) {
  const size_t bytes = rows * cols * size_of(type);
  void *data = bytes == 0 ? NULL : memset(malloc(bytes), 0xff, bytes);
  return (NVTEOverlapMatrix){.data = data, .rows = rows, .cols = cols, .type = type};
}

static void fill(const NVTEOverlapMatrix *matrix, int seed, int64_t first) {
  for (int64_t row = 0; row < matrix->rows; row++) {
    for (int64_t col = 0; col < matrix->cols; col++) {
      const uint32_t bits = bits_of(drawn(seed, first + row, col), matrix->type);
      memcpy(element(matrix, row, col), &bits, size_of(matrix->type));
    }
  }
}

static Call new_call(const Case *c, const Rank *rank, int round) {
  const int64_t first = first_row(c->n, rank->rank, rank->ranks);
  const int64_t share = first_row(c->n, rank->rank + 1, rank->ranks) - first;
  Call call = {new_matrix(gathers(c) ? share : c->n, c->k, c->a_type),
               new_matrix(c->k, c->m, c->b_type),
               new_matrix(c->operation == kScatter ? share : c->n, c->m, c->d_type),
               new_matrix(c->n, c->k, c->a_type)};
  call.b.layout = c->b_layout;
  if (is_fp8(c->a_type)) {
    call.a.scale = &kAScale;
    call.b.scale = &kBScale;
  }
  fill(&call.a, a_seed(c, rank->rank, round), gathers(c) ? first : 0);
  fill(&call.b, b_seed(rank->rank, round), 0);
  return call;
}

static void free_call(const Call *call) {
  free(call->a.data);
  free(call->b.data);
  free(call->d.data);
  free(call->gathered.data);
}

static NVTEOverlapStatus run(NVTEOverlapGroup *group, Operation operation, const Call *call) {
  const NVTEOverlapMatrix *gathered = operation == kGatherAndKeep ? &call->gathered : NULL;
  switch (operation) {
    case kScatter:
      return nvte_overlap_matmul_reduce_scatter(group, &call->a, &call->b, &call->d, NULL);
    case kAllReduce:
      return nvte_overlap_matmul_all_reduce(group, &call->a, &call->b, &call->d, NULL);
    default:
      return nvte_overlap_all_gather_matmul(group, &call->a, &call->b, &call->d, gathered, NULL);
  }
}

static float expected(const Case *c, const Rank *rank, int round, int64_t row, int64_t col) {
  float sum = 0;
  for (int other = 0; other < rank->ranks; other++) {
    if (gathers(c) && other != rank->rank) continue;
    for (int64_t i = 0; i < c->k; i++) {
      sum += drawn(a_seed(c, other, round), row, i) * drawn(b_seed(other, round), i, col);
    }
  }
  return is_fp8(c->a_type) ? sum * kAScale * kBScale : sum;
}

static void expect_exact(const Call *call, const Case *c, const Rank *rank, int round) {
  const int64_t first = c->operation == kScatter ? first_row(c->n, rank->rank, rank->ranks) : 0;
  for (int64_t row = 0; row < call->d.rows; row++) {
    for (int64_t col = 0; col < c->m; col++) {
      EXPECT(holds(&call->d, row, col, expected(c, rank, round, first + row, col)));
    }
    for (int64_t col = 0; col < c->k && c->operation == kGatherAndKeep; col++) {
      EXPECT(holds(&call->gathered, row, col, drawn(a_seed(c, 0, round), row, col)));
    }
  }
}

// Runs a case on data that differs in each `round`, and checks every element.
static void check(NVTEOverlapGroup *group, const Case *c, const Rank *rank, int round) {
  const Call call = new_call(c, rank, round);
  const uint64_t before = nvte_overlap_calls();
  EXPECT(run(group, c->operation, &call) == kNVTEOverlapSuccess);
  EXPECT(nvte_overlap_calls() == before + 1);
  expect_exact(&call, c, rank, round);
  free_call(&call);
}

static NVTEOverlapGroup *new_group(Rank *rank) {
  NVTEOverlapGroup *group = NULL;
  EXPECT(nvte_overlap_group_create(&group, rank->rank, rank->ranks, kNVTEOverlapHost, all_gather,
                                   rank) == kNVTEOverlapSuccess);
  return group;
}

static bool says(const char *words) { return strstr(nvte_overlap_last_error(), words) != NULL; }

static void every_operation_type_and_length(Rank *rank) {
  EXPECT(dlsym(dlopen(NULL, RTLD_LAZY), "nvte_create_tensor") == NULL);
  static const NVTEOverlapType kTypes[][3] = {
      {kNVTEOverlapBFloat16, kNVTEOverlapBFloat16, kNVTEOverlapBFloat16},
      {kNVTEOverlapFloat16, kNVTEOverlapFloat16, kNVTEOverlapFloat16},
      {kNVTEOverlapFloat32, kNVTEOverlapFloat32, kNVTEOverlapFloat32},
      {kNVTEOverlapBFloat16, kNVTEOverlapBFloat16, kNVTEOverlapFloat32},
      {kNVTEOverlapFloat8E4M3, kNVTEOverlapFloat8E4M3, kNVTEOverlapBFloat16},
      {kNVTEOverlapFloat8E5M2, kNVTEOverlapFloat8E4M3, kNVTEOverlapFloat16}};
  // Some ranks have fewer rows than others, or none.
  static const int64_t kLengths[] = {48, 1, 5, 13};
  NVTEOverlapGroup *group = new_group(rank);
  int round = 0;
  for (size_t t = 0; t < sizeof(kTypes) / sizeof(*kTypes); t++) {
    for (Operation operation = kGather; operation <= kAllReduce; operation++) {
      for (size_t l = 0; l < sizeof(kLengths) / sizeof(*kLengths); l++) {
        Case c = {operation,    kLengths[l],  32,           48,
                  kTypes[t][0], kTypes[t][1], kTypes[t][2], kNVTEOverlapColumnMajor};
        check(group, &c, rank, round++);
        if (is_fp8(c.a_type)) continue;
        c.b_layout = kNVTEOverlapRowMajor;
        c.k = 7;
        check(group, &c, rank, round++);
      }
    }
  }
  EXPECT(nvte_overlap_group_check(group) == kNVTEOverlapSuccess);
  nvte_overlap_group_destroy(group);
}

// Powers of two, of which neighbours differ.
static float row_scale(int64_t row) { return (float)(1 << row % 3) / 2; }

static float *new_row_scales(int64_t first, int64_t count) {
  float *scales = calloc(count + 1, sizeof(float));
  for (int64_t i = 0; i < count; i++) scales[i] = row_scale(first + i);
  return scales;
}

static void check_with_row_scales(NVTEOverlapGroup *group, const Case *c, const Rank *rank,
                                  bool has_bias) {
  const int64_t first = first_row(c->n, rank->rank, rank->ranks);
  Call call = new_call(c, rank, 0);
  float *const scales[] = {new_row_scales(gathers(c) ? first : 0, call.a.rows),
                           new_row_scales(1, c->m), new_row_scales(1, c->n)};
  call.a.scale = scales[0], call.b.scale = scales[1], call.gathered.scale = scales[2];
  const NVTEOverlapMatrix bias = new_matrix(1, c->m, c->d_type);
  fill(&bias, 7, 0);
  const bool keeps = c->operation == kGatherAndKeep;
  const NVTEOverlapCollective collective = gathers(c)                 ? kNVTEOverlapAllGather
                                           : c->operation == kScatter ? kNVTEOverlapReduceScatter
                                                                      : kNVTEOverlapAllReduce;
  const unsigned flags = kNVTEOverlapRowScales | (has_bias ? kNVTEOverlapFastAccumulation : 0);
  EXPECT(nvte_overlap_matmul(group, collective, &call.a, &call.b, &call.d,
                             keeps ? &call.gathered : NULL, has_bias ? &bias : NULL, flags,
                             NULL) == kNVTEOverlapSuccess);
  for (int64_t row = 0; row < call.d.rows; row++) {
    const int64_t at = c->operation == kScatter ? first + row : row;
    for (int64_t col = 0; col < c->m; col++) {
      const float sum = expected(c, rank, 0, at, col) / (kAScale * kBScale);
      const float added = has_bias ? drawn(7, 0, col) : 0;
      EXPECT(holds(&call.d, row, col, sum * row_scale(at) * row_scale(col + 1) + added));
    }
    EXPECT(!keeps || scales[2][row] == row_scale(row));
  }
  for (int i = 0; i < 3; i++) free(scales[i]);
  free(bias.data);
  free_call(&call);
}

static void row_scales_and_a_bias(Rank *rank) {
  static const int64_t kShares[] = {1, 6, 132};
  NVTEOverlapGroup *group = new_group(rank);
  Case c = kSmall;
  c.a_type = c.b_type = kNVTEOverlapFloat8E4M3, c.d_type = kNVTEOverlapFloat16;
  for (c.operation = kGather; c.operation <= kAllReduce; c.operation++) {
    for (int i = 0; i < 6; i++) {
      c.n = kShares[i / 2] * rank->ranks + (i == 2 && !gathers(&c) ? 1 : 0);
      check_with_row_scales(group, &c, rank, i % 2);
    }
  }
  nvte_overlap_group_destroy(group);
}

static void the_same_in_the_fused_gemm(Rank *rank) {
  setenv("TE_OVERLAP_GEMM", "fused", 1);
  row_scales_and_a_bias(rank);
}

static void the_same_in_many_pieces(Rank *rank) {
  setenv("TE_OVERLAP_CUTS", "finest", 1);
  every_operation_type_and_length(rank);
  row_scales_and_a_bias(rank);
}

static void the_same_on_the_neighbour_ring(Rank *rank) {
  setenv("TE_OVERLAP_ALL_GATHER", "ring", 1);
  every_operation_type_and_length(rank);
  row_scales_and_a_bias(rank);
}

static void a_group_grows(Rank *rank) {
  NVTEOverlapGroup *group = new_group(rank);
  Case c = kSmall;
  for (c.operation = kGatherAndKeep; c.operation <= kScatter; c.operation++) {
    for (c.n = 1000; c.n <= 100000; c.n *= 10) check(group, &c, rank, (int)c.n);
  }
  nvte_overlap_group_destroy(group);
}

typedef struct Checker {
  Rank *rank;
  NVTEOverlapGroup *group;
  int checks;
} Checker;

static int checking_all_gather(void *user, const void *mine, void *all, size_t bytes) {
  Checker *checker = user;
  if (checker->group != NULL) {
    EXPECT(nvte_overlap_group_check(checker->group) == kNVTEOverlapSuccess);
    checker->checks++;
  }
  return all_gather(checker->rank, mine, all, bytes);
}

static void a_group_can_be_checked_while_it_grows(Rank *rank) {
  Checker checker = {.rank = rank};
  EXPECT(nvte_overlap_group_create(&checker.group, rank->rank, rank->ranks, kNVTEOverlapHost,
                                   checking_all_gather, &checker) == kNVTEOverlapSuccess);
  Case c = kSmall;
  c.operation = kScatter;
  check(checker.group, &c, rank, 0);
  EXPECT(checker.checks > 0);
  nvte_overlap_group_destroy(checker.group);
}

// `change` spoils a copy of `good`, which is called `call`.
#define EXPECT_REFUSAL(change, words)                                 \
  do {                                                                \
    Call call = good;                                                 \
    change;                                                           \
    EXPECT(run(group, kGatherAndKeep, &call) == kNVTEOverlapInvalid); \
    EXPECT(says(words));                                              \
  } while (0)

static void bad_input_is_refused_and_the_group_goes_on(Rank *rank) {
  NVTEOverlapGroup *group = new_group(rank);
  Call good = new_call(&kSmall, rank, 0);
  EXPECT_REFUSAL(call.a.type = 0, "a has the unknown type 0");
  EXPECT_REFUSAL(call.b.layout = 2, "b has the unknown layout 2");
  EXPECT_REFUSAL(call.d.rows = -6, "d has the negative size -6");
  EXPECT_REFUSAL(call.d.rows = 0, "must be [0, 16] on rank");
  EXPECT_REFUSAL(call.a.cols = 8, "cannot be multiplied");
  EXPECT_REFUSAL(call.a.rows = 6, "must be [3, 16] on rank");
  EXPECT_REFUSAL(call.d.cols = 8, "d is [6, 8] bf16, and must be [6, 16]");
  EXPECT_REFUSAL(call.gathered.rows = 3, "gathered is [3, 16] bf16, and must be [6, 16]");
  EXPECT_REFUSAL(call.b.cols = call.d.cols = INT64_MAX, "no size may be over");
  EXPECT_REFUSAL(call.b.type = kNVTEOverlapFloat16, "must have one type");
  EXPECT_REFUSAL(call.d.type = kNVTEOverlapFloat16, "must be fp32 or have the type of a");
  EXPECT_REFUSAL(call.gathered.type = kNVTEOverlapFloat16, "must be bf16 like a");
  EXPECT_REFUSAL(call.a.layout = kNVTEOverlapColumnMajor, "a must be row-major");
  EXPECT_REFUSAL(call.a.data = NULL, ": a has elements, and its data is null");
  EXPECT_REFUSAL(call.b.data = NULL, ": b has elements, and its data is null");
  EXPECT_REFUSAL(call.d.data = (char *)call.d.data + 1, "must be a multiple of 2");
  EXPECT_REFUSAL(call.gathered.data = (char *)call.gathered.data + 1, "a multiple of 2");
  EXPECT_REFUSAL((call.b.cols = call.d.cols = 0, call.b.type = kNVTEOverlapFloat16), "one type");
  EXPECT_REFUSAL(call.a.scale = &kAScale, "a has a scale");
  EXPECT_REFUSAL(call.d.data = call.b.data, "d overlaps b");
  EXPECT_REFUSAL(call.a.data = call.gathered.data, "gathered overlaps a");
  EXPECT(nvte_overlap_matmul_all_reduce(group, &good.a, NULL, &good.d, NULL) ==
         kNVTEOverlapInvalid);
  EXPECT(says("te-overlap: nvte_overlap_matmul_all_reduce: b is null"));
  EXPECT(nvte_overlap_all_gather_matmul(group, &good.a, &good.b, &good.d, NULL, &good) ==
         kNVTEOverlapInvalid);
  EXPECT(says("the stream must be null"));
  EXPECT(run(NULL, kGather, &good) == kNVTEOverlapInvalid && says("group is null"));
  EXPECT(*(uint16_t *)good.d.data == 0xffff && nvte_overlap_calls() == 0);
  free_call(&good);

  Case fp8 = kSmall;
  fp8.a_type = fp8.b_type = kNVTEOverlapFloat8E5M2;
  good = new_call(&fp8, rank, 0);
  EXPECT_REFUSAL((void)call, "at most one may be");
  good.b.type = kNVTEOverlapFloat8E4M3;
  EXPECT_REFUSAL(call.b.scale = NULL, "needs the address of its scale");
  EXPECT_REFUSAL(call.b.layout = kNVTEOverlapRowMajor, "must be column-major");
  EXPECT_REFUSAL(call.b.cols = call.d.cols = 8, "multiples of 16");
  EXPECT_REFUSAL(call.a.data = (char *)call.a.data + 8, "must be a multiple of 16");
  EXPECT_REFUSAL(call.d.type = kNVTEOverlapFloat8E4M3, "must be bf16, fp16 or fp32");
  free_call(&good);

  check(group, &kSmall, rank, 1);
  nvte_overlap_group_destroy(group);
}

// `change` spoils `call`, `bias`, `flags` or `collective`.
#define EXPECT_OPTION_REFUSAL(change, words)                                                 \
  do {                                                                                       \
    Call call = good;                                                                        \
    NVTEOverlapMatrix bias = good_bias;                                                      \
    unsigned flags = kNVTEOverlapRowScales;                                                  \
    NVTEOverlapCollective collective = kNVTEOverlapAllGather;                                \
    change;                                                                                  \
    EXPECT(nvte_overlap_matmul(group, collective, &call.a, &call.b, &call.d, &call.gathered, \
                               &bias, flags, NULL) == kNVTEOverlapInvalid &&                 \
           says(words));                                                                     \
  } while (0)

static void bad_options_are_refused(Rank *rank) {
  NVTEOverlapGroup *group = new_group(rank);
  Case c = kSmall;
  c.a_type = c.b_type = kNVTEOverlapFloat8E4M3;
  // It has room for each change of type.
  c.d_type = kNVTEOverlapFloat32;
  Call good = new_call(&c, rank, 0);
  float *const scales = new_row_scales(0, 32);
  good.a.scale = good.b.scale = scales, good.d.type = c.d_type = kNVTEOverlapFloat16;
  const NVTEOverlapMatrix good_bias = new_matrix(1, c.m, c.d_type);
  EXPECT_OPTION_REFUSAL(collective = 0, "no collective number 0");
  EXPECT_OPTION_REFUSAL(flags = 5, "the unknown bits 0x4");
  EXPECT_OPTION_REFUSAL(collective = kNVTEOverlapAllReduce, "gathered must be null");
  EXPECT_OPTION_REFUSAL(bias.cols = 8, "bias is [1, 8] fp16, and must be [1, 16] fp16");
  EXPECT_OPTION_REFUSAL(bias.type = call.d.type = kNVTEOverlapFloat32, "only one of 16 bits");
  EXPECT_OPTION_REFUSAL(bias.data = NULL, "bias has elements, and its data is null");
  EXPECT_OPTION_REFUSAL(bias.data = call.d.data, "d overlaps bias");
  EXPECT_OPTION_REFUSAL(call.a.scale = NULL, "a is [3, 16] e4m3, and needs its scales");
  EXPECT_OPTION_REFUSAL(call.b.scale = scales + 1, "its scales at a multiple of 16");
  EXPECT_OPTION_REFUSAL(call.gathered.scale = scales + 12, "gathered overlaps b");
  EXPECT_OPTION_REFUSAL((flags = 0, call.gathered.scale = scales + 16), "gathered has a scale");
  EXPECT_OPTION_REFUSAL(call.a.type = call.b.type = call.gathered.type = c.d_type, "need FP8");
  EXPECT_OPTION_REFUSAL((call.d.rows = call.gathered.rows = 5, call.a.rows -= rank->rank),
                        "needs the same number of rows");
  EXPECT(nvte_overlap_calls() == 0);
  free(scales);
  free(good_bias.data);
  free_call(&good);
  check_with_row_scales(group, &c, rank, true);
  nvte_overlap_group_destroy(group);
}

static int broken_all_gather(void *user, const void *mine, void *all, size_t bytes) {
  (void)user, (void)mine, (void)all, (void)bytes;
  return 7;
}

static void one_ranks_bad_argument_fails_set_up_on_all(Rank *rank) {
  const int r = rank->rank, p = rank->ranks;
  NVTEOverlapGroup *group = (NVTEOverlapGroup *)rank;
  const NVTEOverlapDevice device = r == 1 ? 5 : kNVTEOverlapHost;
  EXPECT(nvte_overlap_group_create(&group, r, p, device, all_gather, rank) ==
         kNVTEOverlapSetUpFailed);
  EXPECT(group == NULL && says("rank 1") && says("there is no device number 5"));
  EXPECT(nvte_overlap_group_create(r == 0 ? NULL : &group, r, p, kNVTEOverlapHost, all_gather,
                                   rank) == kNVTEOverlapSetUpFailed);
  EXPECT(says("group is null"));

  EXPECT(nvte_overlap_group_create(&group, r, p, kNVTEOverlapHost, broken_all_gather, rank) ==
         kNVTEOverlapSystemError);
  EXPECT(says("all_gather returned 7"));
  EXPECT(nvte_overlap_group_create(&group, p, p, kNVTEOverlapHost, all_gather, rank) ==
         kNVTEOverlapInvalid);
  EXPECT(nvte_overlap_group_create(&group, r, 257, kNVTEOverlapHost, all_gather, rank) ==
         kNVTEOverlapInvalid);
  EXPECT(says("the limit is 256"));
  EXPECT(nvte_overlap_group_create(&group, r, p, kNVTEOverlapHost, NULL, rank) ==
         kNVTEOverlapInvalid);
  nvte_overlap_group_destroy(NULL);
}

static void expect_group_failure(NVTEOverlapGroup *group, const Case *c, const Rank *rank,
                                 const char *words) {
  const Call call = new_call(c, rank, 0);
  EXPECT(run(group, c->operation, &call) == kNVTEOverlapGroupFailed);
  EXPECT(says(words));
  EXPECT(nvte_overlap_group_check(group) == kNVTEOverlapGroupFailed);
  free_call(&call);
  nvte_overlap_group_destroy(group);
}

static void a_rank_that_alone_was_refused_is_reported(Rank *rank) {
  NVTEOverlapGroup *group = new_group(rank);
  if (rank->rank == 0) EXPECT(run(group, kGather, &(Call){0}) == kNVTEOverlapInvalid);
  expect_group_failure(group, &kSmall, rank, "different call");
  group = new_group(rank);
  check(group, &kSmall, rank, 1);
  nvte_overlap_group_destroy(group);
}

static void ranks_that_gather_different_widths_are_reported_with_both_shapes(Rank *rank) {
  NVTEOverlapGroup *group = new_group(rank);
  Case c = kSmall;
  check(group, &c, rank, 0);
  c.k += rank->rank;
  expect_group_failure(group, &c, rank, "different call");
  EXPECT(says("all-gather of [6, 16] bf16") && says("all-gather of [6, 17] bf16"));
}

// The weight's other dimension concerns no peer, and may even be empty.
static void each_rank_has_a_weight_of_its_own_size(Rank *rank) {
  static const int64_t kSizes[] = {17, 16, 0};
  NVTEOverlapGroup *group = new_group(rank);
  Case c = kSmall;
  c.m = kSizes[rank->rank];
  check(group, &c, rank, 0);
  for (c.operation = kScatter, c.m = 16; c.operation <= kAllReduce; c.operation++) {
    c.k = kSizes[rank->rank];
    const Call call = new_call(&c, rank, 0);
    EXPECT(run(group, c.operation, &call) == kNVTEOverlapSuccess);
    const int64_t first = c.operation == kScatter ? first_row(c.n, rank->rank, rank->ranks) : 0;
    float sum = 0;
    for (int other = 0; other < rank->ranks; other++) {
      for (int64_t i = 0; i < kSizes[other]; i++) {
        sum += drawn(a_seed(&c, other, 0), first, i) * drawn(b_seed(other, 0), i, 3);
      }
    }
    EXPECT(holds(&call.d, 0, 3, sum));
    free_call(&call);
  }
  nvte_overlap_group_destroy(group);
}

static void a_batch_of_no_rows_does_nothing_and_pairs_with_no_other(Rank *rank) {
  NVTEOverlapGroup *group = new_group(rank);
  Case empty = kSmall;
  empty.n = 0;
  const Call call = new_call(&empty, rank, 0);
  for (Operation operation = kGather; operation <= kAllReduce; operation++) {
    EXPECT(run(group, operation, &call) == kNVTEOverlapSuccess);
  }
  EXPECT(nvte_overlap_calls() == 0);
  check(group, &kSmall, rank, 0);
  if (rank->rank == 0) EXPECT(run(group, kGather, &call) == kNVTEOverlapSuccess);
  free_call(&call);
  expect_group_failure(group, &kSmall, rank, "after 1 refused or empty");
}

// The rank that has no rows multiplies its peers' by its own scale.
static void another_scale_on_a_rank_without_rows_is_reported(Rank *rank) {
  Case c = kSmall;
  c.operation = kGather;
  c.n = rank->ranks - 1;
  c.a_type = c.b_type = kNVTEOverlapFloat8E4M3;
  NVTEOverlapGroup *group = new_group(rank);
  Call call = new_call(&c, rank, 0);
  call.a.scale = NULL;
  EXPECT(run(group, kGather, &call) == kNVTEOverlapInvalid && says("the address of its scale"));
  call.a.scale = call.a.rows == 0 ? &kBScale : &kAScale;
  NVTEOverlapStatus status = run(group, kGather, &call);
  // The ranks with rows agree on the scale, so they may finish before the report comes.
  if (call.a.rows > 0 && status == kNVTEOverlapSuccess) {
    expect_exact(&call, &c, rank, 0);
    status = run(group, kGather, &call);
  }
  EXPECT(status == kNVTEOverlapGroupFailed && says("different values of its scale"));
  free_call(&call);
  nvte_overlap_group_destroy(group);
}

static void a_dead_peer_is_reported(Rank *rank) {
  NVTEOverlapGroup *group = new_group(rank);
  check(group, &kSmall, rank, 0);
  if (rank->rank == 1) _exit(EXIT_SUCCESS);
  expect_group_failure(group, &kSmall, rank, "rank 1 has exited");
}

#define ON_RANKS(ranks, test) (failures += !on_ranks(#test, ranks, test))

int main(void) {
  int failures = 0;
  for (int ranks = 1; ranks <= 4; ranks++) ON_RANKS(ranks, every_operation_type_and_length);
  for (int ranks = 1; ranks <= 2; ranks++) ON_RANKS(ranks, row_scales_and_a_bias);
  ON_RANKS(3, the_same_in_the_fused_gemm);
  ON_RANKS(3, the_same_in_many_pieces);
  ON_RANKS(4, the_same_on_the_neighbour_ring);
  ON_RANKS(2, a_group_grows);
  ON_RANKS(2, a_group_can_be_checked_while_it_grows);
  ON_RANKS(2, bad_input_is_refused_and_the_group_goes_on);
  ON_RANKS(2, bad_options_are_refused);
  ON_RANKS(3, one_ranks_bad_argument_fails_set_up_on_all);
  ON_RANKS(2, a_rank_that_alone_was_refused_is_reported);
  ON_RANKS(2, ranks_that_gather_different_widths_are_reported_with_both_shapes);
  ON_RANKS(3, each_rank_has_a_weight_of_its_own_size);
  ON_RANKS(2, a_batch_of_no_rows_does_nothing_and_pairs_with_no_other);
  ON_RANKS(3, another_scale_on_a_rank_without_rows_is_reported);
  ON_RANKS(2, a_dead_peer_is_reported);
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
