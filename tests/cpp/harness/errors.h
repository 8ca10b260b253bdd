// Expectations about error messages.
#ifndef TE_OVERLAP_TESTS_HARNESS_ERRORS_H_
#define TE_OVERLAP_TESTS_HARNESS_ERRORS_H_

#include <gtest/gtest.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace te_overlap::test {

using Words = std::vector<std::string>;

// The message of the std::runtime_error that `action` throws. Empty if it throws nothing.
inline std::string error_of(const std::function<void()> &action) {
  try {
    action();
  } catch (const std::runtime_error &error) {
    return error.what();
  }
  return {};
}

inline testing::AssertionResult mentions(const std::string &error, const Words &words) {
  if (error.empty()) return testing::AssertionFailure() << "there was no error";
  for (const std::string &word : words) {
    if (error.find(word) == std::string::npos) {
      return testing::AssertionFailure() << "no \"" << word << "\" in: " << error;
    }
  }
  return testing::AssertionSuccess();
}

inline size_t occurrences(const std::string &text, const std::string &word) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find(word, at)) != std::string::npos; ++at) ++count;
  return count;
}

inline testing::AssertionResult refused(const std::function<void()> &action, const Words &words) {
  return mentions(error_of(action), words);
}

}  // namespace te_overlap::test

#endif  // TE_OVERLAP_TESTS_HARNESS_ERRORS_H_
