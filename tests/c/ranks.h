// Ranks as processes, with an all-gather through shared memory.
#ifndef TE_OVERLAP_TESTS_C_RANKS_H_
#define TE_OVERLAP_TESTS_C_RANKS_H_

#include <stdbool.h>
#include <stddef.h>

typedef struct Rank {
  int rank;
  int ranks;
  struct Board *board;
} Rank;

// An NVTEOverlapAllGather, whose `user` is the Rank.
int all_gather(void *user, const void *mine, void *all, size_t bytes);

// Runs `test` in so many new processes, prints the outcome, and says whether all have passed.
bool on_ranks(const char *name, int ranks, void (*test)(Rank *rank));

// Ends the rank as a failure.
_Noreturn void fail(const char *file, int line, const char *condition);

#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

#endif  // TE_OVERLAP_TESTS_C_RANKS_H_
