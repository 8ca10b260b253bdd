// One tensor over many calls with no host synchronisation between them.
//
// Calls use one address, as a graph needs. What each call is to find there is uploaded beforehand
// and copied in on the stream; what it leaves is copied out on the stream and checked afterwards.
#ifndef TE_OVERLAP_TESTS_HARNESS_OPERAND_H_
#define TE_OVERLAP_TESTS_HARNESS_OPERAND_H_

#include <cstdint>
#include <functional>
#include <string>

#include "harness/device.h"
#include "harness/numbers.h"

namespace te_overlap::test {

class Operand {
 public:
  using Source = std::function<Values(int call)>;

  struct Spec {
    std::string name;
    DType type = kBf16;
    size_t rows = 1;
    size_t width = 1;
    Source given = {};
    bool constant = false;  // `given` is the same for every call.
    Source expected = {};
    bool approximate = false;
    char *address = nullptr;  // Someone else's memory. By default the operand has its own.
    // The rows form `blocks` blocks, and the device holds each block `repeat` times in a row.
    size_t blocks = 1;
    size_t repeat = 1;
  };

  // How one call's output differs from the reference.
  struct Verdict {
    size_t wrong = 0;  // Elements that look valid and are not, or writes past the end.
    size_t nan = 0;
    std::string first_wrong;
    std::string first_nan;
  };

  Operand(Spec spec, int calls);

  [[nodiscard]] const std::string &name() const { return spec_.name; }
  [[nodiscard]] char *data() const { return spec_.address; }
  [[nodiscard]] size_t bytes() const { return block_bytes() * spec_.blocks * spec_.repeat; }
  [[nodiscard]] bool is_output() const { return static_cast<bool>(spec_.expected); }

  void feed(int call) const;
  void collect(int call) const;

  // Synchronises. Folds the output's bits into `digest`.
  Verdict judge(int call, uint64_t &digest) const;

  // Whether no call has written to this output.
  [[nodiscard]] bool untouched() const;

 private:
  [[nodiscard]] size_t block_bytes() const;
  void upload(char *to, const Values &values) const;
  void compare(const Bytes &block, size_t position, const Values &expected, Verdict &verdict) const;

  Spec spec_;
  Memory own_{nullptr, nullptr};
  Memory inputs_{nullptr, nullptr};
  Memory outputs_{nullptr, nullptr};
};

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_OPERAND_H_
