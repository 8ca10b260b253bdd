// The three interfaces through which C and C++ programs make an overlapped call.
#ifndef TE_OVERLAP_BENCH_INTERFACES_H_
#define TE_OVERLAP_BENCH_INTERFACES_H_

#include "channel.h"
#include "operands.h"
#include "stopwatch.h"

namespace bench {

// What is given to the constructor of one of TE's classes, under the names of `ub_cfgs`.
struct Options {
  Suite method = Suite::kRing;
  int num_sm = 0;
  int cga_size = 0;
  bool set_sm_margin = false;
  int num_splits = 0;
  bool aggregate = false;
};

// An object, context or group.
struct Overlap {
  // Queues the operation on the operands that it was opened for. It owns what has been constructed.
  Work call;
  // The buffer, which only TE's classes show.
  const TensorWrapper *buffer = nullptr;
};

// One of TE's classes, constructed and called as by TE's PyTorch modules.
Overlap open_class(Operands &operands, int rank, const Options &options, Channel &channel);

// A context of TE's comm_gemm.h, and a group of te_overlap/matmul.h. Both need modelled peers.
Overlap open_comm_gemm(Operands &operands, int rank);
Overlap open_c(Operands &operands, int rank);

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_INTERFACES_H_
