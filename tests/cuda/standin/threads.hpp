// Runs a CUDA kernel's own source on the CPU. The threads of a block are fibers, and each runs for as long as it can:
// until it ends or waits at a barrier. So a missing barrier gives a wrong result, and a divergent one stops the run.
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

namespace standin {

struct Barrier {
  int arrived;
  unsigned round;
};

struct Fiber {
  ucontext_t context;
  const Barrier* waits_at;
  unsigned round;
  bool ended;
  char stack[32 << 10];
};

static Fiber fibers[1024];
static ucontext_t scheduler;
static Barrier warps[32], block;
static uint64_t offered[1024];
static int threads;
static void (*body)(void**);
static void** arguments;
static long fences_left;
static int fence_signal;

[[noreturn]] static void fail(const char* why) {
  fprintf(stderr, "CUDA stand-in: %s\n", why);
  abort();
}

static void wait(Barrier& barrier, int parties) {
  Fiber& self = fibers[threadIdx.x];
  self.waits_at = &barrier, self.round = barrier.round;
  if (++barrier.arrived == parties) barrier = {0, barrier.round + 1};
  swapcontext(&self.context, &scheduler);
}

static void run_thread() {
  body(arguments);
  fibers[threadIdx.x].ended = true;
}

static void run_block() {
  for (int index = 0; index < threads; ++index) {
    Fiber& fiber = fibers[index];
    if (!fiber.context.uc_link) getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack}, fiber.context.uc_link = &scheduler;
    fiber.waits_at = nullptr, fiber.ended = false;
    makecontext(&fiber.context, run_thread, 0);
  }
  for (int left = threads; left;) {
    bool moved = false;
    for (int index = threads; index--;) {
      Fiber& fiber = fibers[index];
      if (fiber.ended || (fiber.waits_at && fiber.waits_at->round == fiber.round)) continue;
      threadIdx.x = index, moved = true;
      swapcontext(&scheduler, &fiber.context);
      left -= fiber.ended;
    }
    if (!moved) fail("some threads wait at a barrier that the others never reach");
  }
}

template <class... Parameters>
static void call(void (*kernel)(Parameters...), void** values) {
  [&]<size_t... kIndex>(auto) { kernel(*static_cast<Parameters*>(values[kIndex])...); }
  .template operator()<__integer_pack(sizeof...(Parameters))...>(0);
}

template <class T>
constexpr long code_of = sizeof(T);
template <>
constexpr long code_of<double> = -8;

template <class... Parameters>
static const long* signature(void (*)(Parameters...)) {
  static const long codes[] = {code_of<Parameters>..., 0};
  return codes;
}

static void launch(void (*kernel)(void**), unsigned blocks, int block_threads, void** values) {
  body = kernel, arguments = values, threads = block_threads, gridDim.x = blocks;
  for (blockIdx.x = blocks; blockIdx.x--;) run_block();
}

}  // namespace standin

#define STANDIN_EXPORT(kernel)                                                    \
  extern "C" const long* signature_of_##kernel() { return standin::signature(kernel); } \
  extern "C" void launch_##kernel(unsigned blocks, int threads, void** values) {  \
    standin::launch([](void** each) { standin::call(kernel, each); }, blocks, threads, values); \
  }

// Stops or kills this process inside a kernel.
extern "C" void signal_at_fence(long count, int signal) { standin::fences_left = count, standin::fence_signal = signal; }

static void __threadfence() {
  if (--standin::fences_left == 0) raise(standin::fence_signal);
}
static void __syncthreads() { standin::wait(standin::block, standin::threads); }
static void __syncwarp() { standin::wait(standin::warps[threadIdx.x / 32], 32); }

template <class T>
static T __shfl_sync(unsigned mask, T value, int lane) {
  if (~mask) standin::fail("only whole warps may shuffle");
  memcpy(&standin::offered[threadIdx.x], &value, sizeof value);
  __syncwarp();
  memcpy(&value, &standin::offered[threadIdx.x / 32 * 32 + lane % 32], sizeof value);
  __syncwarp();
  return value;
}

template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int flipped) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ flipped);
}

static unsigned __match_any_sync(unsigned mask, unsigned value) {
  if (~mask) standin::fail("only whole warps may vote");
  standin::offered[threadIdx.x] = value;
  __syncwarp();
  unsigned alike = 0;
  for (int lane = 0; lane < 32; ++lane) alike |= unsigned(standin::offered[threadIdx.x / 32 * 32 + lane] == value) << lane;
  __syncwarp();
  return alike;
}

static unsigned __ballot_sync(unsigned mask, bool vote) {
  const unsigned alike = __match_any_sync(mask, vote);
  return vote ? alike : ~alike;
}

template <class T>
static T atomicAdd(T* word, T value) {
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

static unsigned long long atomicMin(unsigned long long* word, unsigned long long value) {
  const unsigned long long old = *word;
  *word = value < old ? value : old;
  return old;
}

static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
static uint16_t float_to_half(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }
