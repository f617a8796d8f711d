// Gathering and pooling rows. `kDim` is the width of a float32 table whose rows fit in registers, or 0 for any table.
#include "tables/native/kernels.hpp"

namespace rt::RT_ISA {
namespace {

// A row of floats, in registers or else in scratch memory that is padded to whole vectors.
template <size_t kDim>
struct Floats {
  Floats(size_t, Arena&) {}
  Vec vectors[kDim / kLanes];
};

template <>
struct Floats<0> {
  Floats(size_t dim, Arena& arena) : vectors(reinterpret_cast<Vec*>(arena.take<float>(dim))) {}
  Vec* vectors;
};

// Reads the float32 rows of a fixed table as they are, which saves fetching their words.
template <size_t kDim>
class DirectReader {
 public:
  DirectReader(const Bags& bags, size_t first, size_t last, Arena&)
      : weights_(bags.table->store->rows().weights),
        keys_(bags.keys),
        dim_(bags.table->dim),
        ahead_(prefetch_distance(bytes())),
        last_(last) {
    for (size_t i = first; i < std::min(first + ahead_, last); ++i) fetch(i);
  }

  // Calls `each(first, count, vector)` along the row of key number `i`.
  template <class Each>
  RT_INLINE void read(size_t i, Each&& each) {
    if (i + ahead_ < last_) fetch(i + ahead_);
    const float* row = reinterpret_cast<const float*>(weights_ + keys_[i] * bytes());
    const OptimisticReads may_meet_a_writer;
    for_vectors<kDim>(dim_, [&](size_t at, size_t count) RT_LAMBDA { each(at, count, Vec::load(row + at, count)); });
  }

 private:
  RT_INLINE size_t bytes() const { return (kDim ? kDim : dim_) * sizeof(float); }
  RT_INLINE void fetch(size_t i) const {
    const std::byte* row = weights_ + keys_[i] * bytes();
    if constexpr (kDim == 0) return prefetch<false>(row, bytes());
    for (size_t line = 0; line < kDim * sizeof(float); line += kCacheLine) __builtin_prefetch(row + line);
  }

  const std::byte* const weights_;
  const uint64_t* const keys_;
  const size_t dim_, ahead_, last_;
};

[[gnu::noinline]] void read_slowly(const Table& table, const Rows& rows, uint64_t key, bool absent, float* to) {
  if (absent || !rows.read_key(key, [&](RowView row) { decode_row(table, row.weights, to); })) {
    first_weights(table, key, to);
  }
}

// Reads whole rows only, of any table.
template <size_t kDim>
class CheckedReader {
 public:
  CheckedReader(const Bags& bags, size_t first, size_t last, Arena& arena)
      : table_(*bags.table),
        whole_(*new (arena.take<Rows>(1)) Rows(table_.store->rows())),
        rows_(whole_),
        keys_(bags.keys),
        numbers_(bags.keys),
        scratch_(arena.take<float>(table_.dim)),
        dim_(table_.dim),
        ahead_(prefetch_distance(rows_.weight_bytes)),
        last_(last) {
    if (rows_.hashed) {
      uint64_t* guesses = arena.take<uint64_t>(last - first);
      rows_.guess(keys_ + first, last - first, guesses);
      numbers_ = guesses - first;
    }
    for (size_t i = first; i < std::min(first + ahead_, last); ++i) fetch(i);
  }

  template <class Each>
  RT_INLINE void read(size_t i, Each&& each) {
    if (i + ahead_ < last_) fetch(i + ahead_);
    if constexpr (kDim == 0) {
      if (!try_copy(i, [&](const std::byte* row) RT_LAMBDA { decode(row); })) read_again(i);
      for_vectors(dim_, [&](size_t at, size_t count) RT_LAMBDA { each(at, count, Vec::load(scratch_ + at)); });
    } else {
      Vec vectors[kDim / kLanes];
      const auto load = [&](const void* row) RT_LAMBDA {
        for_vectors<kDim>(0, [&](size_t at, size_t)
                                 RT_LAMBDA { vectors[at / kLanes] = Vec::load(static_cast<const float*>(row) + at); });
      };
      if (!try_copy(i, load)) [[unlikely]] {
        read_again(i);
        load(scratch_);
      }
      for_vectors<kDim>(0, [&](size_t at, size_t) RT_LAMBDA { each(at, kLanes, vectors[at / kLanes]); });
    }
  }

 private:
  RT_INLINE void decode(const std::byte* row) {
    if (table_.element != Element::kFloat32) return decode_row(table_, row, scratch_);
    for_vectors(dim_, [&](size_t at, size_t count)
                          RT_LAMBDA { Vec::load(row + at * sizeof(float), count).store(scratch_ + at); });
  }

  template <class Copy>
  RT_INLINE bool try_copy(size_t i, Copy&& copy) const {
    const uint64_t row = numbers_[i];
    if (row == kNoRow) return false;
    // Pair row-committed, as in Rows::read().
    const uint64_t word = rows_.word(row).load(std::memory_order_acquire);
    if ((word & Word::kHolder) || (rows_.hashed && !rows_.holds(row, word, keys_[i]))) return false;
    const OptimisticReads checked_below;
    copy(rows_.data(row).weights);
    return rows_.unchanged(row, word);
  }

  RT_INLINE void read_again(size_t i) { read_slowly(table_, whole_, keys_[i], numbers_[i] == kNoRow, scratch_); }

  RT_INLINE void fetch(size_t i) const {
    const uint64_t row = numbers_[i];
    if (row == kNoRow) return;
    __builtin_prefetch(rows_.head(row));
    prefetch<false>(rows_.data(row).weights, kDim ? kDim * sizeof(float) : rows_.weight_bytes);
  }

  const Table& table_;
  const Rows& whole_;  // for calls, so that the address of this reader is never taken and it can stay in registers
  const Rows rows_;
  const uint64_t *const keys_, *numbers_;
  float* const scratch_;
  const size_t dim_, ahead_, last_;
};

template <size_t kDim, template <size_t> class Reader>
void look_up_with(const Bags& shared, size_t first_bag, size_t last_bag) {
  const Bags bags = shared;
  const size_t dim = bags.table->dim;
  Arena arena;
  Reader<kDim> reader(shared, bags.start(first_bag), bags.start(last_bag), arena);
  if (!bags.offsets) {
    for (size_t i = first_bag; i < last_bag; ++i) {
      reader.read(i, [out = bags.row(i)](size_t at, size_t count, Vec row) RT_LAMBDA { row.store(out + at, count); });
    }
    return;
  }
  Floats<kDim> sum(dim, arena);
  for (size_t bag = first_bag; bag < last_bag; ++bag) {
    const size_t first = bags.offsets[bag], last = bags.offsets[bag + 1];
    for_vectors<kDim>(dim, [&](size_t at, size_t) RT_LAMBDA { sum.vectors[at / kLanes] = 0.0f; });
    if (bags.weights) {
      for (size_t i = first; i < last; ++i) {
        const Vec weight = bags.weights[i];
        reader.read(i, [&](size_t at, size_t, Vec row) RT_LAMBDA { sum.vectors[at / kLanes] += weight * row; });
      }
    } else {
      for (size_t i = first; i < last; ++i) {
        reader.read(i, [&](size_t at, size_t, Vec row) RT_LAMBDA { sum.vectors[at / kLanes] += row; });
      }
    }
    const float divisor = bags.divisor(first, last);
    for_vectors<kDim>(dim, [&](size_t at, size_t count) RT_LAMBDA {
      const Vec total = sum.vectors[at / kLanes];
      (divisor == 1 ? total : divisor == 0 ? Vec(0.0f) : total / divisor).store(bags.row(bag) + at, count);
    });
  }
}

template <template <size_t> class Reader>
void look_up_with(const Bags& bags, size_t first_bag, size_t last_bag) {
  switch (bags.table->element == Element::kFloat32 ? bags.table->dim : 0) {
    case 16:
      return look_up_with<16, Reader>(bags, first_bag, last_bag);
    case 32:
      return look_up_with<32, Reader>(bags, first_bag, last_bag);
#ifdef __AVX2__
    case 64:
      return look_up_with<64, Reader>(bags, first_bag, last_bag);
    case 128:
      return look_up_with<128, Reader>(bags, first_bag, last_bag);
#endif
    default:
      return look_up_with<0, Reader>(bags, first_bag, last_bag);
  }
}

}  // namespace

void look_up(const Bags& bags, size_t first_bag, size_t last_bag) {
  const Store& store = *bags.table->store;
  if (store.writable() && !store.shape.hashed() && bags.table->element == Element::kFloat32) {
    look_up_with<DirectReader>(bags, first_bag, last_bag);
  } else {
    look_up_with<CheckedReader>(bags, first_bag, last_bag);
  }
}

}  // namespace rt::RT_ISA
