#include "shm/native/wait.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

#include "shm/native/fault.hpp"

namespace rt {
namespace {

constexpr int64_t kSecondNs = 1'000'000'000;
constexpr double kLongestWaitSeconds = 4e9;  // still fits in 63 bits of nanoseconds
constexpr int64_t kLostSliceNs = 500'000, kLongestAbstinenceNs = 64'000'000;

void (*signal_check)() = nullptr;
thread_local const std::atomic<bool>* stop_flag = nullptr;
thread_local int64_t no_offer_before = 0, abstinence_ns = 0;

}  // namespace

int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecondNs + time.tv_nsec;
}

int64_t Deadline::remaining_ns() {
  if (seconds_ <= 0) return 0;
  const int64_t now = now_ns();
  if (end_ns_ == 0) end_ns_ = now + static_cast<int64_t>(std::min(seconds_, kLongestWaitSeconds) * kSecondNs);
  return end_ns_ - now;
}

// Both calls use the shared futex form: the private one wakes nobody in another process.
void Doorbell::sleep(uint32_t ticket, int64_t nanoseconds) {
  const timespec limit{nanoseconds / kSecondNs, nanoseconds % kSecondNs};
  syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &limit, nullptr, 0);
}

void Doorbell::wake() {
  // Relaxed: the word only decides who sleeps. If the exchange fails, another ringer has done this.
  uint32_t word = word_.load(std::memory_order_relaxed);
  if ((word & 1) && word_.compare_exchange_strong(word, word + 1, std::memory_order_relaxed)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

bool offer_core() {
  const int64_t start = now_ns();
  if (start < no_offer_before) return false;
  sched_yield();
  const int64_t end = now_ns(), lost = end - start;
  if (lost >= kLostSliceNs) {
    // One loss may be chance. If they recur, back off until finding out again costs little.
    const bool recurs = start - no_offer_before < std::max(abstinence_ns, lost);
    abstinence_ns = std::min(recurs ? std::max(2 * abstinence_ns, lost) : kLostSliceNs, kLongestAbstinenceNs);
    no_offer_before = end + abstinence_ns;
  }
  return true;
}

void check_stop_flag() {
  // Relaxed: the flag guards no data.
  if (stop_flag && stop_flag->load(std::memory_order_relaxed)) throw Fault("stopped");
}

void check_interrupt() {
  check_stop_flag();
  if (!stop_flag && signal_check && gettid() == getpid()) signal_check();
}

void set_signal_check(void (*check)()) { signal_check = check; }
void set_stop_flag(const std::atomic<bool>* flag) { stop_flag = flag; }

}  // namespace rt
