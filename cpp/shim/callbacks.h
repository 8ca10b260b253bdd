// What Rust calls in C++. The bridge's build includes this, so it needs neither TE nor CUDA.
//
// No exception may pass through Rust. A callback keeps what it has caught and returns its text, and
// the caller rethrows it once Rust has returned.
#ifndef TE_OVERLAP_SHIM_CALLBACKS_H_
#define TE_OVERLAP_SHIM_CALLBACKS_H_

#include <cstdint>
#include <cstring>
#include <exception>
#include <stdexcept>
#include <string>

#include "rust/cxx.h"

namespace te_overlap {

struct GemmArguments;
struct KernelArguments;

// A text that need not be UTF-8.
inline rust::Slice<const uint8_t> bytes_of(const char *text) {
  return {reinterpret_cast<const uint8_t *>(text), std::strlen(text)};
}

// Calls into Rust, and turns its error into the exception that TE's callers expect.
template <typename Work>
auto call_rust(const char *function, Work &&work, const std::exception_ptr &caught = nullptr) {
  try {
    return work();
  } catch (const rust::Error &error) {
    if (caught) std::rethrow_exception(caught);
    throw std::runtime_error(std::string("te-overlap: ") + function + ": " + error.what());
  }
}

// As call_rust, for a C function. Returns null, or the error's text until the thread's next error.
template <typename Work>
const char *reason_for_failure(const char *function, Work &&work) {
  try {
    call_rust(function, work);
    return nullptr;
  } catch (const std::exception &error) {
    thread_local std::string reason;
    reason = error.what();
    return reason.c_str();
  }
}

// As call_rust, for a call that `half`'s ranks make together. Rust counts the calls that it
// refuses, and here hears of those that end while their arguments are read.
template <typename Half, typename Work>
void call_together(const Half &half, const char *function, Work &&work,
                   const std::exception_ptr &caught = nullptr) {
  const auto counting = [&] {
    try {
      work();
    } catch (const rust::Error &) {
      throw;
    } catch (const std::exception &error) {
      half.count_refused(bytes_of(error.what()));
      throw;
    }
  };
  call_rust(function, counting, caught);
}

class Callback {
 public:
  Callback() = default;
  Callback(const Callback &) = delete;
  Callback &operator=(const Callback &) = delete;
  virtual ~Callback() = default;

  [[nodiscard]] const std::exception_ptr &caught() const { return caught_; }

 protected:
  template <typename Work>
  rust::String catching(Work &&work) const {
    try {
      work();
      return {};
    } catch (const std::exception &error) {
      caught_ = std::current_exception();
      return rust::String::lossy(std::string("a callback threw: ") + error.what());
    } catch (...) {
      caught_ = std::current_exception();
      return "a callback threw";
    }
  }

 private:
  mutable std::exception_ptr caught_;
};

class AllGatherCallback : public Callback {
 public:
  // Over the whole job if `world`, and otherwise over the caller's node.
  virtual rust::String all_gather(rust::Slice<uint8_t> mine, rust::Slice<uint8_t> all,
                                  bool world) = 0;
};

class GemmCallback : public Callback {
 public:
  // Queues one of a call's GEMMs on at most `sms` SMs.
  [[nodiscard]] virtual rust::String multiply(const GemmArguments &gemm, size_t sms,
                                              size_t stream) const = 0;
};

class KernelCallback : public Callback {
 public:
  // Queues one of TE's norms, activations or casts.
  [[nodiscard]] virtual rust::String launch(const KernelArguments &kernel, size_t stream) const = 0;
};

}  // namespace te_overlap

#endif  // TE_OVERLAP_SHIM_CALLBACKS_H_
