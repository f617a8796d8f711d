#include "shm/native/roster.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "shm/native/fault.hpp"
#include "shm/native/thread.hpp"
#include "shm/native/wait.hpp"

namespace rt {
namespace {

// Held across fork, so that a child finds every seat's descriptor listed. Never destroyed: threads outlive main().
std::mutex& enrolment = *new std::mutex;
std::set<Roster*>& enrolled = *new std::set<Roster*>;

// A lock belongs to an open, and a duplicate or a mapping would share it.
int open_again(int fd, int mode) {
  const int again = open(("/proc/self/fd/" + std::to_string(fd)).c_str(), mode | O_CLOEXEC);
  if (again < 0) throw_errno("open");
  return again;
}

struct flock seat_lock(uint32_t seat) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = Roster::kFirstSeatByte + seat;
  lock.l_len = 1;
  return lock;
}

}  // namespace

// The two witnesses of one occupied seat.
class Roster::Presence {
 public:
  Presence(Seat& seat, int locked_fd) : locked_fd(locked_fd), seat_(seat) {
    thread_.emplace("rt-alive", [this] { keep_watch(); });
    sleep_until(kWatching);
  }

  ~Presence() {
    advance(kLeaving);
    thread_.reset();
    close(locked_fd);
  }

  const int locked_fd;

 private:
  enum Stage { kStarting, kWatching, kLeaving };

  void keep_watch() {
    // Nobody ever tries to lock the word, which is what makes robust futexes unsafe across pid namespaces.
    entry_.next = &head_.list;
    head_ = {{&entry_}, reinterpret_cast<char*>(&seat_.alarm) - reinterpret_cast<char*>(&entry_), nullptr};
    const bool watched = syscall(SYS_set_robust_list, &head_, sizeof head_) == 0;
    // Pair seated, with alive().
    seat_.alarm.store(watched ? gettid() : kNoAlarm, std::memory_order_release);
    advance(kWatching);
    sleep_until(kLeaving);
    // Pair left, with gone().
    seat_.alarm.store(FUTEX_OWNER_DIED, std::memory_order_release);
  }

  void advance(Stage stage) {
    // Pair stage-reached, with sleep_until().
    stage_.store(stage, std::memory_order_release);
    bell_.ring();
  }

  void sleep_until(Stage stage) {
    constexpr int64_t kDayNs = 86'400'000'000'000;
    for (;;) {
      const uint32_t ticket = bell_.arm();
      // Pair stage-reached, with advance().
      if (stage_.load(std::memory_order_acquire) >= stage) return;
      bell_.sleep(ticket, kDayNs);
    }
  }

  Seat& seat_;
  robust_list_head head_;
  robust_list entry_;
  std::atomic<Stage> stage_{kStarting};
  Doorbell bell_;
  std::optional<Thread> thread_;
};

Roster::Roster(std::shared_ptr<Mapping> seats, int fd)
    : mapping_(std::move(seats)),
      seats_(reinterpret_cast<Seat*>(mapping_->cover(kBytes))),
      probe_fd_(open_again(fd, O_RDONLY)) {
  [[maybe_unused]] static const int hooked =
      pthread_atfork([] { enrolment.lock(); }, [] { enrolment.unlock(); }, forget_in_child);
}

Roster::~Roster() {
  const std::lock_guard guard(enrolment);
  enrolled.erase(this);
  presence_.reset();
  close(probe_fd_);
}

MemberId Roster::enrol() {
  if (!mapping_->writable()) throw Fault("readonly_job");
  const std::lock_guard guard(enrolment);
  if (presence_) return self_.load(std::memory_order_relaxed);  // the mutex orders it
  const int fd = open_again(probe_fd_, O_RDWR);
  try {
    for (uint32_t index = 0; index < kSeats; ++index) {
      const MemberId last = occupant(index);
      struct flock lock = seat_lock(index);
      if ((last && alive(last)) || fcntl(fd, F_OFD_SETLK, &lock) != 0) continue;
      MemberId id = (occupant(index) / kSeats + 1) * kSeats + index;
      if (id < kSeats) id += kSeats;
      // Pair succeeded, with gone(). Read the alarm first, to pass on what its last owner wrote before leaving.
      seats_[index].alarm.load(std::memory_order_acquire);
      seats_[index].member.store(id, std::memory_order_release);
      seats_[index].pid.store(getpid(), std::memory_order_relaxed);
      presence_ = std::make_unique<Presence>(seats_[index], fd);
      enrolled.insert(this);
      // Pair enrolled, with self().
      self_.store(id, std::memory_order_release);
      return id;
    }
    throw Fault("job_full", {{"limit", kSeats}});
  } catch (...) {
    close(fd);
    throw;
  }
}

bool Roster::gone(MemberId id) const {
  // Pair left, with Presence: alive() has acquired the alarm.
  if (alive(id)) return false;
  // Pair succeeded, with enrol(): a successor held the lock, so this member had lost it.
  return seats_[id % kSeats].member.load(std::memory_order_acquire) != id || !seat_locked(id % kSeats);
}

bool Roster::seat_locked(uint32_t seat) const {
  struct flock lock = seat_lock(seat);
  if (fcntl(probe_fd_, F_OFD_GETLK, &lock) != 0) throw_errno("fcntl");
  return lock.l_type != F_UNLCK;
}

// A child's copy of the descriptor would keep its parent's seat locked after the parent's death.
void Roster::forget_in_child() {
  for (Roster* roster : enrolled) {
    close(roster->presence_.release()->locked_fd);  // its destructor would give up the parent's seat
    roster->self_.store(0, std::memory_order_relaxed);
  }
  enrolled.clear();
  enrolment.unlock();
}

}  // namespace rt
