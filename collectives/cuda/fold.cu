// The reduction of every collective: the counterpart of fold() in collectives/native/reduce.hpp.
#include "shm/cuda/common.cuh"

constexpr int kMostRanks = 64;
enum Op { kSum, kMean, kMax, kMin, kProd };

// Combines `partial`, if there is one, and then the sources in order. The result goes unrounded to `next_partial` if
// there is one, and otherwise finished to every target. A target may be one of the sources.
struct Fold {
  int64_t count;
  int64_t packs;  // of 16 bytes, at the start; 0 unless every address is aligned for them
  int32_t op, ranks, source_count, target_count;
  const void* partial;
  void* next_partial;
  const void* sources[kMostRanks];
  void* targets[kMostRanks];
};

// How an element is stored, and how it is combined. Integers wrap around, as in NumPy.
template <class T, class Wrapping = T>
struct Plain {
  using Item = T;
  using Wide = T;
  using Arithmetic = Wrapping;
  static RT_INLINE T widen(T item) { return item; }
  static RT_INLINE T narrow(T wide) { return wide; }
};

template <bool kBrain>
struct Short {
  using Item = uint16_t;
  using Wide = float;
  using Arithmetic = float;
  static RT_INLINE float widen(uint16_t item) { return kBrain ? bfloat_to_float(item) : half_to_float(item); }
  static RT_INLINE uint16_t narrow(float wide) { return kBrain ? float_to_bfloat(wide) : float_to_half(wide); }
};

template <class Format, class Wide>
RT_INLINE Wide combine(int op, Wide a, Wide b) {
  using Arithmetic = typename Format::Arithmetic;
  if (op <= kMean) return Wide(Arithmetic(a) + Arithmetic(b));
  if (op == kProd) return Wide(Arithmetic(a) * Arithmetic(b));
  return a != a || (op == kMax ? a > b : a < b) ? a : b;  // a NaN wins
}

template <class Format, int kCount>
RT_INLINE void fold_pack(const Fold& work, int64_t index) {
  using Items = Pack<typename Format::Item, kCount>;
  using Wides = Pack<typename Format::Wide, kCount>;
  Wides total = {};
  if (work.partial) total = static_cast<const Wides*>(work.partial)[index];
  for (int source = 0; source < work.source_count; ++source) {
    const Items items = static_cast<const Items*>(work.sources[source])[index];
    const bool first = source == 0 && !work.partial;
    for (int k = 0; k < kCount; ++k) {
      const auto value = Format::widen(items.of[k]);
      total.of[k] = first ? value : combine<Format>(work.op, total.of[k], value);
    }
  }
  if (work.next_partial) {
    static_cast<Wides*>(work.next_partial)[index] = total;
    return;
  }
  if (work.op == kMean) {
    for (int k = 0; k < kCount; ++k) total.of[k] /= work.ranks;
  }
  Items result;
  for (int k = 0; k < kCount; ++k) result.of[k] = Format::narrow(total.of[k]);
  for (int target = 0; target < work.target_count; ++target) static_cast<Items*>(work.targets[target])[index] = result;
}

template <class Format>
RT_INLINE void fold(const Fold& work) {
  constexpr int kCount = 16 / sizeof(typename Format::Item);
  for (int64_t pack = thread_index(); pack < work.packs; pack += thread_count()) fold_pack<Format, kCount>(work, pack);
  for (int64_t item = work.packs * kCount + thread_index(); item < work.count; item += thread_count()) {
    fold_pack<Format, 1>(work, item);
  }
}

RT_KERNEL fold_float16(const __grid_constant__ Fold work) { fold<Short<false>>(work); }
RT_KERNEL fold_bfloat16(const __grid_constant__ Fold work) { fold<Short<true>>(work); }
RT_KERNEL fold_float32(const __grid_constant__ Fold work) { fold<Plain<float>>(work); }
RT_KERNEL fold_float64(const __grid_constant__ Fold work) { fold<Plain<double>>(work); }
RT_KERNEL fold_int32(const __grid_constant__ Fold work) { fold<Plain<int32_t, uint32_t>>(work); }
RT_KERNEL fold_int64(const __grid_constant__ Fold work) { fold<Plain<int64_t, uint64_t>>(work); }
