// Looking up functions that the worker does not link against.
#ifndef TE_OVERLAP_BENCH_SYMBOL_H_
#define TE_OVERLAP_BENCH_SYMBOL_H_

#include <dlfcn.h>

namespace bench {

// The function `name` in `library` (a dlopen handle, RTLD_DEFAULT or RTLD_NEXT), or null.
template <typename Function>
Function *find(void *library, const char *name) {
  return reinterpret_cast<Function *>(dlsym(library, name));
}

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_SYMBOL_H_
