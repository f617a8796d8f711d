#include "shm/native/isa.hpp"

#include <algorithm>
#include <atomic>

namespace rt {

Isa best_isa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return Isa::kBaseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

// Relaxed throughout: every choice gives the same results.
static std::atomic<Isa> active{best_isa()};

Isa active_isa() { return active.load(std::memory_order_relaxed); }
void set_isa(Isa isa) { active.store(std::min(isa, best_isa()), std::memory_order_relaxed); }

}  // namespace rt
