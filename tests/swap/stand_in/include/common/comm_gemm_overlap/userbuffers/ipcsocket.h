// The interface of TE's socket layer, whose header is in no wheel.
#ifndef TE_OVERLAP_STAND_IN_IPCSOCKET_H_
#define TE_OVERLAP_STAND_IN_IPCSOCKET_H_

#include <array>
#include <cstdint>

enum ipcSocketResult_t {
  ipcSocketSuccess = 0,
  ipcSocketSystemError = 2,
  ipcSocketInternalError = 3,
  ipcSocketInvalidArgument = 4,
  ipcSocketRemoteError = 6,
};

struct IpcSocketHandle {
  int fd;
  std::array<char, 64> socketName;
  volatile uint32_t *abortFlag;
};

const char *ipcSocketGetErrorString(ipcSocketResult_t res);
ipcSocketResult_t ipcSocketInit(IpcSocketHandle *handle, int rank, uint64_t hash,
                                volatile uint32_t *abortFlag);
ipcSocketResult_t ipcSocketClose(IpcSocketHandle *handle);
ipcSocketResult_t ipcSocketGetFd(IpcSocketHandle *handle, int *fd);
ipcSocketResult_t ipcSocketRecvFd(IpcSocketHandle *handle, int *fd);
ipcSocketResult_t ipcSocketSendFd(IpcSocketHandle *handle, int fd, int rank, uint64_t hash);

#endif  // TE_OVERLAP_STAND_IN_IPCSOCKET_H_
