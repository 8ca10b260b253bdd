// The worker's line to `te-overlap bench`: requests on stdin, one JSON object a line on stdout.
#ifndef TE_OVERLAP_BENCH_CHANNEL_H_
#define TE_OVERLAP_BENCH_CHANNEL_H_

#include <cstddef>
#include <cstdio>
#include <string>
#include <vector>

namespace bench {

// A JSON object.
class Reply {
 public:
  // A null `value` leaves the key out.
  Reply &text(const char *key, const char *value);
  Reply &count(const char *key, size_t value);
  Reply &number(const char *key, double value);
  Reply &numbers(const char *key, const std::vector<double> &values);
  Reply &json(const char *key, const std::string &json);

  [[nodiscard]] std::string line() const { return "{" + fields_ + "}\n"; }

 private:
  std::string fields_;
};

class Channel {
 public:
  // Takes stdout for replies, and sends whatever libraries print there to stderr.
  Channel();

  void send(const Reply &reply);

  // Gathers `bytes` from every worker of the team, in rank order, through the parent process. A
  // lone worker, which stands for all ranks, gets its own bytes back once for each of them.
  void allgather(void *all, size_t all_bytes, const void *mine, size_t bytes);

  void barrier() { allgather(nullptr, 0, nullptr, 0); }

 private:
  FILE *replies_;
};

}  // namespace bench

#endif  // TE_OVERLAP_BENCH_CHANNEL_H_
