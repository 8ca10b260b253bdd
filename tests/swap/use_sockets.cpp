// Calls the functions of ipcsocket.h as TE's Userbuffers does, from real processes, and then
// wrongly.
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "common/comm_gemm_overlap/userbuffers/ipcsocket.h"

namespace {

constexpr int kRanks = 4;

void expect(bool holds, const char *condition, int line) {
  if (holds) return;
  std::fprintf(stderr, "use_sockets.cpp:%d: expected %s\n", line, condition);
  std::_Exit(1);
}
#define EXPECT(condition) expect(condition, #condition, __LINE__)

// Each rank gives every other a file that says who made it, and for which buffer.
void run_rank(int rank, uint64_t group, pthread_barrier_t *barrier) {
  for (int buffer = 0; buffer < 20; ++buffer) {
    const int mine = memfd_create("buffer", 0);
    const int label = buffer * kRanks + rank;
    EXPECT(write(mine, &label, sizeof label) == sizeof label);

    volatile uint32_t abort = 0;
    IpcSocketHandle handle{};
    EXPECT(ipcSocketInit(&handle, rank, group, &abort) == ipcSocketSuccess);
    for (int step = 1; step < kRanks; ++step) {
      pthread_barrier_wait(barrier);
      int theirs = -1;
      int found = -1;
      EXPECT(ipcSocketSendFd(&handle, mine, (rank + step) % kRanks, group) == ipcSocketSuccess);
      EXPECT(ipcSocketRecvFd(&handle, &theirs) == ipcSocketSuccess);
      EXPECT(pread(theirs, &found, sizeof found, 0) == sizeof found);
      EXPECT(found == buffer * kRanks + (rank + kRanks - step) % kRanks);
      close(theirs);
    }
    EXPECT(ipcSocketClose(&handle) == ipcSocketSuccess);
    close(mine);
  }
}

void descriptors_go_round(uint64_t group) {
  void *shared = mmap(nullptr, sizeof(pthread_barrier_t), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto *barrier = static_cast<pthread_barrier_t *>(shared);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(barrier, &attributes, kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    if (fork() != 0) continue;
    alarm(120);  // A rank that fails leaves the others at the barrier.
    run_rank(rank, group, barrier);
    std::_Exit(0);
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    int status = -1;
    EXPECT(wait(&status) > 0 && status == 0);
  }
}

void failures_are_reported(uint64_t group) {
  volatile uint32_t abort = 1;
  IpcSocketHandle handle{};
  IpcSocketHandle second{};
  EXPECT(ipcSocketInit(nullptr, 0, group, nullptr) == ipcSocketInvalidArgument);
  EXPECT(ipcSocketInit(&handle, -1, group, nullptr) == ipcSocketInvalidArgument);
  EXPECT(ipcSocketInit(&handle, 0, group, &abort) == ipcSocketSuccess);
  EXPECT(ipcSocketInit(&second, 0, group, nullptr) == ipcSocketSystemError);
  EXPECT(ipcSocketClose(&second) == ipcSocketSuccess);

  int fd = -1;
  int listening = 0;
  socklen_t size = sizeof listening;
  EXPECT(ipcSocketGetFd(&handle, &fd) == ipcSocketSuccess);
  EXPECT(getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) == 0 && listening == 1);

  EXPECT(ipcSocketSendFd(&handle, -1, 0, group) == ipcSocketInvalidArgument);
  EXPECT(ipcSocketSendFd(&handle, STDERR_FILENO, 1, group) == ipcSocketRemoteError);
  EXPECT(std::strstr(ipcSocketGetErrorString(ipcSocketRemoteError), "peer") != nullptr);
  EXPECT(ipcSocketRecvFd(&handle, nullptr) == ipcSocketInvalidArgument);
  EXPECT(ipcSocketRecvFd(&handle, &fd) == ipcSocketInternalError && fd == -1);

  EXPECT(ipcSocketClose(&handle) == ipcSocketSuccess);
  EXPECT(ipcSocketClose(&handle) == ipcSocketSuccess);
  EXPECT(ipcSocketRecvFd(&handle, &fd) == ipcSocketInvalidArgument);
}

}  // namespace

int main() {
  const auto group = static_cast<uint64_t>(getpid());
  descriptors_go_round(group);
  failures_are_reported(group);
}
