// Names an operation in Nsight's timeline, where NVTX's header was there to build with.
#ifndef TE_OVERLAP_SHIM_RANGE_H_
#define TE_OVERLAP_SHIM_RANGE_H_

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define TE_OVERLAP_NVTX
#endif

namespace te_overlap {

#ifdef TE_OVERLAP_NVTX
class Range {
 public:
  explicit Range(const char *name) {
    nvtxEventAttributes_t attributes{};
    attributes.version = NVTX_VERSION;
    attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
    attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
    attributes.message.ascii = name;
    nvtxDomainRangePushEx(domain(), &attributes);
  }
  Range(const Range &) = delete;
  Range &operator=(const Range &) = delete;
  ~Range() { nvtxDomainRangePop(domain()); }

 private:
  static nvtxDomainHandle_t domain() {
    static auto *const handle = nvtxDomainCreateA("te-overlap");
    return handle;
  }
};
#else
struct Range {
  explicit Range(const char * /*name*/) {}
};
#endif

}  // namespace te_overlap

#endif  // TE_OVERLAP_SHIM_RANGE_H_
