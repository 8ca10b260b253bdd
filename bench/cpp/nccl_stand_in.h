// An NCCL communicator for a rank whose peers are modelled. It only knows its rank and its size.
#ifndef TE_OVERLAP_BENCH_NCCL_STAND_IN_H_
#define TE_OVERLAP_BENCH_NCCL_STAND_IN_H_

namespace bench {

// An ncclComm_t, which lasts until the next is asked for.
void *made_up_communicator(int rank, int ranks);

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_NCCL_STAND_IN_H_
