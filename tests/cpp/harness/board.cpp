#include "harness/board.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <stdexcept>
#include <system_error>

namespace te_overlap::test {

// Messages from one rank to another. Two are enough: a rank sends its third only after it has the
// peer's second, which the peer sends after reading the first.
struct Lane {
  struct Message {
    size_t size;
    std::array<char, 16384> bytes;
  };
  sem_t ready;
  unsigned sent;
  unsigned received;
  std::array<Message, 2> messages;
};

namespace {

bool wait_briefly(sem_t &semaphore) {
  constexpr long kSecond = 1'000'000'000;
  timespec until{};
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_nsec += kSecond / 50;
  until.tv_sec += until.tv_nsec / kSecond;
  until.tv_nsec %= kSecond;
  return sem_timedwait(&semaphore, &until) == 0;
}

}  // namespace

struct Board::Shared {
  std::array<Seat, kMaxRanks> seats;
  std::array<std::array<Lane, kMaxRanks>, kMaxRanks> lanes;
};

void check_os(bool succeeded, const char *call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

Board::Board() : file_(memfd_create("test-board", MFD_CLOEXEC)) {
  check_os(file_ >= 0 && ftruncate(file_, sizeof(Shared)) == 0, "memfd_create");
  map();
  for (Seat &seat : shared_->seats) sem_init(&seat.wake, 1, 0);
  for (auto &lanes : shared_->lanes) {
    for (Lane &lane : lanes) sem_init(&lane.ready, 1, 0);
  }
}

Board::Board(const std::string &path) : file_(open(path.c_str(), O_RDWR | O_CLOEXEC)) {
  check_os(file_ >= 0, path.c_str());
  map();
}

Board::~Board() {
  munmap(shared_, sizeof(Shared));
  close(file_);
}

void Board::map() {
  void *memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  check_os(memory != MAP_FAILED, "mmap");
  shared_ = static_cast<Shared *>(memory);
}

std::string Board::path() const {
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_);
}

Seat &Board::seat(int rank) const { return shared_->seats.at(rank); }

void Board::all_gather(int self, const std::vector<int> &members, const void *mine, size_t bytes,
                       void *all) const {
  for (const int peer : members) {
    Lane &lane = shared_->lanes.at(self).at(peer);
    Lane::Message &message = lane.messages.at(lane.sent++ % 2);
    if (bytes > message.bytes.size()) throw std::length_error("the test's all-gather is too small");
    message.size = bytes;
    std::copy_n(static_cast<const char *>(mine), bytes, message.bytes.begin());
    sem_post(&lane.ready);
  }
  auto *next = static_cast<char *>(all);
  for (const int peer : members) {
    Lane &lane = shared_->lanes.at(peer).at(self);
    // `gone` is read before the wait, so that a peer's last message is not missed.
    for (bool gone = seat(peer).gone; !wait_briefly(lane.ready); gone = seat(peer).gone) {
      if (gone) throw std::runtime_error("the test's all-gather lost rank " + std::to_string(peer));
    }
    const Lane::Message &message = lane.messages.at(lane.received++ % 2);
    if (message.size != bytes) throw std::logic_error("ranks are in different collectives");
    next = std::copy_n(message.bytes.begin(), bytes, next);
  }
}

}  // namespace te_overlap::test
