// The functions of TE's ipcsocket.h, over rust/ipcsocket-c.
#include "common/comm_gemm_overlap/userbuffers/ipcsocket.h"

#include <cstdint>

extern "C" {
ipcSocketResult_t te_overlap_mailbox_open(int rank, uint64_t group, int *socket);
ipcSocketResult_t te_overlap_mailbox_close(int socket);
ipcSocketResult_t te_overlap_mailbox_send(int descriptor, int peer, uint64_t group,
                                          volatile uint32_t *abort);
ipcSocketResult_t te_overlap_mailbox_receive(int socket, volatile uint32_t *abort, int *descriptor);
}

static_assert(sizeof(ipcSocketResult_t) == sizeof(int) && ipcSocketSuccess == 0 &&
                  ipcSocketSystemError == 2 && ipcSocketInternalError == 3 &&
                  ipcSocketInvalidArgument == 4 && ipcSocketRemoteError == 6,
              "Status in rust/ipcsocket-c must match TE's ipcSocketResult_t");

const char *ipcSocketGetErrorString(ipcSocketResult_t res) {
  switch (res) {
    case ipcSocketSuccess:
      return "no error";
    case ipcSocketSystemError:
      return "a system call failed";
    case ipcSocketInternalError:
      return "aborted, or an internal error";
    case ipcSocketInvalidArgument:
      return "an argument is invalid";
    case ipcSocketRemoteError:
      return "the peer is gone, late or not to be trusted";
    default:
      return "a result that te-overlap does not give";
  }
}

ipcSocketResult_t ipcSocketInit(IpcSocketHandle *handle, int rank, uint64_t hash,
                                volatile uint32_t *abortFlag) {
  if (handle == nullptr) return ipcSocketInvalidArgument;
  *handle = {};
  handle->fd = -1;
  handle->abortFlag = abortFlag;
  return te_overlap_mailbox_open(rank, hash, &handle->fd);
}

ipcSocketResult_t ipcSocketClose(IpcSocketHandle *handle) {
  if (handle == nullptr) return ipcSocketInvalidArgument;
  const int socket = handle->fd;
  handle->fd = -1;
  return socket < 0 ? ipcSocketSuccess : te_overlap_mailbox_close(socket);
}

ipcSocketResult_t ipcSocketGetFd(IpcSocketHandle *handle, int *fd) {
  if (handle == nullptr || fd == nullptr) return ipcSocketInvalidArgument;
  *fd = handle->fd;
  return ipcSocketSuccess;
}

ipcSocketResult_t ipcSocketRecvFd(IpcSocketHandle *handle, int *fd) {
  if (handle == nullptr || fd == nullptr) return ipcSocketInvalidArgument;
  // After a failure TE still imports and closes this number, so it must name no file.
  *fd = -1;
  return te_overlap_mailbox_receive(handle->fd, handle->abortFlag, fd);
}

ipcSocketResult_t ipcSocketSendFd(IpcSocketHandle *handle, const int fd, int rank, uint64_t hash) {
  if (handle == nullptr) return ipcSocketInvalidArgument;
  return te_overlap_mailbox_send(fd, rank, hash, handle->abortFlag);
}
