// TE 2.21's wheel does not load without this function, which cuBLAS 13.1 lacks. Only grouped GEMMs
// call it. This goes into the project's test and benchmark programs, never into the library.
#include <cstdio>
#include <cstdlib>

extern "C" [[gnu::weak]] int cublasLtGroupedMatrixLayoutInit_internal() {
  std::fputs("grouped GEMMs are not available in this program\n", stderr);
  std::abort();
}
