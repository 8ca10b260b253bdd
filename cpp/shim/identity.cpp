// What this library is, and whether it fits the TE in the process.
#include <dlfcn.h>
#include <te_overlap/te_overlap.h>

#include <stdexcept>
#include <string>

#include "objects.h"

namespace {

#ifdef NVTE_UB_WITH_MPI
constexpr bool kWithMpi = true;
#else
constexpr bool kWithMpi = false;
#endif

#ifdef TE_OVERLAP_LAYOUT_B
[[maybe_unused]] constexpr bool kLayoutB = true;
#else
[[maybe_unused]] constexpr bool kLayoutB = false;
#endif

}  // namespace

// Both layouts give their members the same names, so the wrong library would link and then corrupt
// memory. What else TE's library exports tells them apart.
const char *nvte_overlap_mismatch() {
#ifndef TE_OVERLAP_INSIDE_TE
  using te_overlap::symbol_in_te;
  const auto has = [](const char *symbol) { return symbol_in_te(symbol) != nullptr; };
  if (!has("nvte_create_tensor")) return nullptr;
  if (!has("_ZN18transformer_engine18CommOverlapP2PBase16copy_into_bufferEP11CUstream_stRKNS_"
           "13TensorWrapperEbb")) {
    return "this Transformer Engine has a class layout that te-overlap does not know. Use TE 2.9 "
           "or later";
  }
  if (has("_ZN18transformer_engine15CommOverlapCoreC2EP8ncclCommiiibb") != kLayoutB) {
    return kLayoutB ? "this library has the class layout of TE 2.17 and later, and the TE in the "
                      "process is older. Rebuild te-overlap against it, or use `te-overlap run`"
                    : "this library has the class layout of TE 2.16 and earlier, and the TE in the "
                      "process is newer. Rebuild te-overlap against it, or use `te-overlap run`";
  }
  auto *with_mpi =
      reinterpret_cast<bool (*)()>(symbol_in_te("_ZN18transformer_engine19ubuf_built_with_mpiEv"));
  // A program that is built for MPI may bring its own MPI build of te-overlap to any TE.
  if (!kWithMpi && with_mpi != nullptr && with_mpi()) {
    return "the TE in the process was built with NVTE_UB_WITH_MPI. Rebuild te-overlap with "
           "-DTE_OVERLAP_MPI=ON";
  }
#endif
  return nullptr;
}

void *te_overlap::symbol_in_te(const char *name) {
  Dl_info info{};
  if (dladdr(dlsym(RTLD_DEFAULT, "nvte_create_tensor"), &info) == 0) return nullptr;
  void *te = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (te == nullptr) return nullptr;
  void *symbol = dlsym(te, name);
  dlclose(te);
  return symbol;
}

void te_overlap::require_fit() {
  const char *mismatch = nvte_overlap_mismatch();
  if (mismatch != nullptr) throw std::runtime_error(std::string("te-overlap: ") + mismatch);
}

// TE's initialize_ub asks this before it constructs any object, so the layer is in time for all.
bool transformer_engine::ubuf_built_with_mpi() {
  te_overlap::call_rust("the Python layer", te_overlap::install_layer);
  return kWithMpi;
}
