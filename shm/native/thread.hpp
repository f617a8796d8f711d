// Background threads, and forks, which leave them behind.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <functional>

namespace rt {

namespace detail {
extern std::atomic<uint32_t> forks;
}

// Differs in a forked child from what it was in the parent.
inline uint32_t fork_count() { return detail::forks.load(std::memory_order_relaxed); }

// A thread that takes no signals, so that they reach Python's main thread. Its destructor joins it, except in a
// forked child, where the thread does not exist.
class Thread {
 public:
  Thread(const char* name, std::function<void()> body);
  ~Thread();
  Thread(const Thread&) = delete;

 private:
  std::function<void()> body_;
  const uint32_t born_ = fork_count();
  pthread_t handle_;
};

}  // namespace rt
