#include "harness/operand.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <string_view>
#include <utility>

namespace te_overlap::test {
namespace {

// Bytes after an output that must stay unwritten.
constexpr size_t kGuard = 256;

Bytes download(const char *from, size_t size) {
  Bytes bytes(size);
  copy(bytes.data(), from, size);
  synchronize();
  return bytes;
}

bool unwritten(const char *from, size_t size) {
  return download(from, size) == Bytes(size, kUnwritten);
}

// Wide enough for GELU: GPUs approximate tanh, and may round before and after it.
bool is_close(double got, double expected) {
  return std::abs(got - expected) <= 0.06 + 0.02 * std::abs(expected);
}

}  // namespace

Operand::Operand(Spec spec, int calls) : spec_(std::move(spec)) {
  if (spec_.address == nullptr) {
    own_ = allocate(bytes() + (is_output() ? kGuard : 0));
    spec_.address = own_.get();
  }
  if (is_output() && calls > 1) outputs_ = allocate(bytes() * calls);
  if (!spec_.given) return;
  if (spec_.constant || calls == 1) {
    upload(data(), spec_.given(0));
    return;
  }
  inputs_ = allocate(bytes() * calls);
  for (int call = 0; call < calls; ++call)
    upload(inputs_.get() + call * bytes(), spec_.given(call));
}

size_t Operand::block_bytes() const {
  return spec_.rows / spec_.blocks * spec_.width * size_of(spec_.type);
}

void Operand::upload(char *to, const Values &values) const {
  // CUDA has read pageable memory by the time an asynchronous copy from it returns.
  const Bytes encoded = encode(spec_.type, values);
  if (spec_.repeat == 1) {
    copy(to, encoded.data(), bytes());
    return;
  }
  const size_t run = block_bytes() * spec_.repeat;
  for (size_t block = 0; block < spec_.blocks; ++block, to += run) {
    copy(to, &encoded.at(block * block_bytes()), block_bytes());
    for (size_t done = block_bytes(); done < run; done *= 2) {
      copy(to + done, to, std::min(done, run - done));
    }
  }
}

void Operand::feed(int call) const {
  if (inputs_) copy(data(), inputs_.get() + call * bytes(), bytes());
}

void Operand::collect(int call) const {
  if (outputs_) copy(outputs_.get() + call * bytes(), data(), bytes());
}

void Operand::compare(const Bytes &block, size_t position, const Values &expected,
                      Verdict &verdict) const {
  const size_t count = expected.size() / spec_.blocks;
  const Values got = decode(spec_.type, block.data(), count);
  const double *right = &expected.at(position / spec_.repeat * count);
  for (size_t i = 0; i < count; ++i) {
    if (got[i] == right[i] || (spec_.approximate && is_close(got[i], right[i]))) continue;
    const bool nan = std::isnan(got[i]);
    if (++(nan ? verdict.nan : verdict.wrong) > 1) continue;
    const size_t element = position * count + i;
    std::ostringstream text;
    text.precision(9);
    text << spec_.name << '[' << element / spec_.width << ", " << element % spec_.width
         << "]: expected " << right[i] << ", got " << got[i];
    (nan ? verdict.first_nan : verdict.first_wrong) = text.str();
  }
}

Operand::Verdict Operand::judge(int call, uint64_t &digest) const {
  Verdict verdict;
  const char *from = outputs_ ? outputs_.get() + call * bytes() : data();
  const Values expected = spec_.expected(call);
  // One download serves all blocks unless they are repeated, when there would be gigabytes.
  const Bytes whole = spec_.repeat == 1 ? download(from, bytes()) : Bytes();
  Bytes previous;
  for (size_t position = 0; position < spec_.blocks * spec_.repeat; ++position) {
    const size_t offset = position * block_bytes();
    Bytes block = whole.empty() ? download(from + offset, block_bytes())
                                : Bytes(&whole[offset], &whole[offset] + block_bytes());
    if (position % spec_.repeat != 0 && block == previous) continue;
    compare(block, position, expected, verdict);
    digest = digest * 31 + std::hash<std::string_view>()({block.data(), block.size()});
    previous = std::move(block);
    if (spec_.repeat > 1 && verdict.wrong + verdict.nan > 0) break;
  }
  if (own_ && !unwritten(data() + bytes(), kGuard) && ++verdict.wrong == 1) {
    verdict.first_wrong = spec_.name + ": written past its end";
  }
  return verdict;
}

bool Operand::untouched() const { return !own_ || spec_.given || unwritten(data(), bytes()); }

}  // namespace te_overlap::test
