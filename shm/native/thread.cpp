#include "shm/native/thread.hpp"

#include <cerrno>
#include <csignal>

#include "shm/native/fault.hpp"

namespace rt {

std::atomic<uint32_t> detail::forks{0};

[[maybe_unused]] static const int counts_forks = pthread_atfork(nullptr, nullptr, [] { ++detail::forks; });

Thread::Thread(const char* name, std::function<void()> body) : body_(std::move(body)) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto run = [](void* self) -> void* {
    static_cast<Thread*>(self)->body_();
    return nullptr;
  };
  const int code = pthread_create(&handle_, nullptr, run, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (code != 0) {
    errno = code;
    throw_errno("pthread_create");
  }
  pthread_setname_np(handle_, name);
}

Thread::~Thread() {
  if (born_ == fork_count()) pthread_join(handle_, nullptr);
}

}  // namespace rt
