// What te-overlap adds to Transformer Engine's interface.
//
// The names start with nvte_ because TE's version script exports nothing else when te-overlap is
// linked into TE's own library. Look them up with dlsym to learn whether te-overlap is loaded.
#ifndef TE_OVERLAP_TE_OVERLAP_H_
#define TE_OVERLAP_TE_OVERLAP_H_

#include <stdint.h>  // NOLINT(modernize-deprecated-headers): this is a C header

#ifdef __cplusplus
extern "C" {
#endif

// te-overlap's version, such as "0.1.0".
const char *nvte_overlap_version(void);

// Null if this library fits the TE in the process. Otherwise the reason and the remedy, which every
// constructor then throws.
const char *nvte_overlap_mismatch(void);

// How many overlapped operations te-overlap has queued in this process.
uint64_t nvte_overlap_calls(void);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TE_OVERLAP_TE_OVERLAP_H_
