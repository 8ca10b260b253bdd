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

// Objects start and stop NVML, which is quick only while someone else holds it.
inline void hold_nvml() {
  void *nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  auto *init = nvml == nullptr ? nullptr : find<int()>(nvml, "nvmlInit_v2");
  if (init != nullptr) init();
}

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_SYMBOL_H_
