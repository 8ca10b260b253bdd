#include "channel.h"

#include <unistd.h>

#include <cmath>
#include <iostream>
#include <stdexcept>
#include <string_view>

namespace bench {
namespace {

std::string hex(unsigned char byte) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  return {kDigits[byte / 16], kDigits[byte % 16]};
}

std::string json_number(double value) {
  return std::isfinite(value) ? std::to_string(value) : "null";
}

}  // namespace

Reply &Reply::json(const char *key, const std::string &json) {
  fields_ += (fields_.empty() ? "\"" : ",\"") + std::string(key) + "\":" + json;
  return *this;
}

Reply &Reply::text(const char *key, const char *value) {
  if (value == nullptr) return *this;
  std::string quoted = "\"";
  for (const char c : std::string_view(value)) {
    const auto byte = static_cast<unsigned char>(c);
    quoted += byte < ' ' || c == '"' || c == '\\' ? "\\u00" + hex(byte) : std::string(1, c);
  }
  return json(key, quoted + "\"");
}

Reply &Reply::count(const char *key, size_t value) { return json(key, std::to_string(value)); }

Reply &Reply::number(const char *key, double value) { return json(key, json_number(value)); }

Reply &Reply::numbers(const char *key, const std::vector<double> &values) {
  std::string list;
  for (const double value : values) list += (list.empty() ? "" : ",") + json_number(value);
  return json(key, "[" + list + "]");
}

Channel::Channel() : replies_(fdopen(dup(STDOUT_FILENO), "w")) {
  if (replies_ == nullptr || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) {
    throw std::runtime_error("cannot take over stdout");
  }
  // TE's kernels report a timeout on stdout, and that must be out before the worker is killed.
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
}

void Channel::send(const Reply &reply) {
  if (std::fputs(reply.line().c_str(), replies_) < 0 || std::fflush(replies_) != 0) {
    throw std::runtime_error("te-overlap bench has gone");
  }
}

void Channel::allgather(void *all, size_t all_bytes, const void *mine, size_t bytes) {
  std::string line;
  for (size_t i = 0; i < bytes; i++) line += hex(static_cast<const unsigned char *>(mine)[i]);
  send(Reply().text("gather", line.c_str()));
  if (!std::getline(std::cin, line) || (all_bytes > 0 && line.empty())) {
    throw std::runtime_error("an all-gather got no answer");
  }
  for (size_t i = 0; i < all_bytes; i++) {
    static_cast<unsigned char *>(all)[i] =
        static_cast<unsigned char>(std::stoi(line.substr(2 * i % line.size(), 2), nullptr, 16));
  }
}

}  // namespace bench
