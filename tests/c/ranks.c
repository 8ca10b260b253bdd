#include "ranks.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <te_overlap/matmul.h>
#include <unistd.h>

enum { kDeadlineSeconds = 60, kBoardBytes = 1 << 20 };

struct Board {
  pthread_barrier_t barrier;
  char records[kBoardBytes];
};

int all_gather(void *user, const void *mine, void *all, size_t bytes) {
  const Rank *rank = user;
  if (bytes * rank->ranks > kBoardBytes) return 1;
  memcpy(rank->board->records + bytes * rank->rank, mine, bytes);
  pthread_barrier_wait(&rank->board->barrier);
  memcpy(all, rank->board->records, bytes * rank->ranks);
  pthread_barrier_wait(&rank->board->barrier);
  return 0;
}

bool on_ranks(const char *name, int ranks, void (*test)(Rank *rank)) {
  struct Board *board =
      mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(board != MAP_FAILED);
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board->barrier, &shared, ranks);
  for (int number = 0; number < ranks; number++) {
    const pid_t child = fork();
    EXPECT(child >= 0);
    if (child > 0) continue;
    alarm(kDeadlineSeconds);
    test(&(Rank){number, ranks, board});
    exit(EXIT_SUCCESS);
  }
  bool passed = true;
  for (int status = 0; wait(&status) > 0;) passed = passed && status == 0;
  munmap(board, sizeof(*board));
  printf("%s on %d: %s\n", name, ranks, passed ? "passed" : "FAILED");
  fflush(stdout);
  return passed;
}

void fail(const char *file, int line, const char *condition) {
  fprintf(stderr, "%s:%d: expected %s. The last error: %s\n", file, line, condition,
          nvte_overlap_last_error());
  _exit(EXIT_FAILURE);
}
