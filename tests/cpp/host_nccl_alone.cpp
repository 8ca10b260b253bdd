// What host_nccl.cpp needs of the harness, for a library that other programs' tests load.
#include <cerrno>
#include <system_error>

#include "harness/board.h"
#include "harness/device.h"

bool te_overlap::test::on_gpu() { return false; }

void te_overlap::test::check_os(bool succeeded, const char *call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}
