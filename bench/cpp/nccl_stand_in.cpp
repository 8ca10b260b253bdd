// te-overlap looks up NCCL's functions in the process, and so finds these three ahead of NCCL's
// own.
#include "nccl_stand_in.h"

#include <dlfcn.h>

namespace bench {

struct Place {
  int rank;
  int ranks;
};

void *made_up_communicator(int rank, int ranks) {
  dlopen("libnccl.so.2", RTLD_LAZY | RTLD_GLOBAL);  // for the rest, which are never called
  static Place place;
  place = {rank, ranks};
  return &place;
}

extern "C" int ncclCommUserRank(const Place *place, int *rank) {
  *rank = place->rank;
  return 0;
}

extern "C" int ncclCommCount(const Place *place, int *ranks) {
  *ranks = place->ranks;
  return 0;
}

extern "C" int ncclCommGetAsyncError(const Place * /*place*/, int *error) {
  *error = 0;
  return 0;
}

}  // namespace bench
