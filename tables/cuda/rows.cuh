// A table in GPU memory, and how one warp changes one of its rows.
//
// One process writes at a time, under a lock on the host, and in a kernel each row belongs to one warp. The warp copies
// the row to an undo record, names the record in the row's word, changes the row and clears the word. So at any instant
// a whole version of every row can be found, by a reader or by whoever cleans up after a killed writer.
#pragma once

#include "shm/cuda/common.cuh"
#include "tables/native/first_values.hpp"

enum Element { kFloat32, kFloat16, kBFloat16 };

// A word is an epoch, a count of changes, and 1 + the undo record that holds the row or else 0.
constexpr uint64_t kHolder = 0xffff, kTick = kHolder + 1;
constexpr int kEpochShift = 36;

struct Table {
  char *weights, *slots;
  uint64_t* words;
  char* undos;  // each record: the row's number, padding, weights, padding, slots
  int64_t rows, dim, weight_bytes, slot_bytes, undo_bytes, undo_slots;
  int32_t element, undo_count;

  RT_INLINE char* weights_of(int64_t row) const { return weights + row * weight_bytes; }
  RT_INLINE float* slots_of(int64_t row) const { return reinterpret_cast<float*>(slots + row * slot_bytes); }
  RT_INLINE volatile uint64_t& word(int64_t row) const { return words[row]; }
  RT_INLINE int64_t& undone_row(int record) const { return *reinterpret_cast<int64_t*>(undos + record * undo_bytes); }
  RT_INLINE char* old_weights(int record) const { return undos + record * undo_bytes + 16; }
  RT_INLINE char* old_slots(int record) const { return undos + record * undo_bytes + undo_slots; }
};

RT_INLINE int lane_index() { return threadIdx.x % kWarp; }
RT_INLINE int64_t warp_index() { return thread_index() / kWarp; }
RT_INLINE int64_t warp_count() { return thread_count() / kWarp; }

template <int kCount>
using Floats = Pack<float, kCount>;

template <int kCount>
RT_INLINE Floats<kCount> load_floats(const float* from) {
  return *reinterpret_cast<const Floats<kCount>*>(from);
}

template <int kCount>
RT_INLINE void store_floats(float* to, Floats<kCount> values) {
  *reinterpret_cast<Floats<kCount>*>(to) = values;
}

template <int kCount>
RT_INLINE Floats<kCount> load_weights(int element, const char* row, int64_t column) {
  if (element == kFloat32) return load_floats<kCount>(reinterpret_cast<const float*>(row) + column);
  const auto bits = *reinterpret_cast<const Pack<uint16_t, kCount>*>(row + 2 * column);
  Floats<kCount> values;
  for (int k = 0; k < kCount; ++k) {
    values.of[k] = element == kFloat16 ? half_to_float(bits.of[k]) : bfloat_to_float(bits.of[k]);
  }
  return values;
}

// Rounds to nearest.
template <int kCount>
RT_INLINE void store_weights(int element, char* row, int64_t column, Floats<kCount> values) {
  if (element == kFloat32) return store_floats(reinterpret_cast<float*>(row) + column, values);
  Pack<uint16_t, kCount> bits;
  for (int k = 0; k < kCount; ++k) {
    bits.of[k] = element == kFloat16 ? float_to_half(values.of[k]) : float_to_bfloat(values.of[k]);
  }
  *reinterpret_cast<Pack<uint16_t, kCount>*>(row + 2 * column) = bits;
}

// `bytes` is a multiple of 4. If it is one of 16, so are both addresses.
RT_INLINE void copy_as_warp(void* to, const void* from, int64_t bytes) {
  if (bytes % 16 == 0) {
    using Wide = Pack<uint32_t, 4>;
    for (int64_t i = lane_index(); i < bytes / 16; i += kWarp)
      static_cast<Wide*>(to)[i] = static_cast<const Wide*>(from)[i];
    return;
  }
  for (int64_t i = lane_index(); i < bytes / 4; i += kWarp) {
    static_cast<uint32_t*>(to)[i] = static_cast<const uint32_t*>(from)[i];
  }
}

// What the warp has written so far becomes visible before anything that it writes later.
RT_INLINE void publish() {
  __threadfence();
  __syncwarp();
}

RT_INLINE uint64_t next_word(uint64_t word, uint64_t epoch) {
  return epoch << kEpochShift | ((word + kTick) & ((uint64_t{1} << kEpochShift) - kTick));
}

// All the lanes of a warp make these calls together. The grid has at most undo_count / 2 warps.
class RowWriter {
 public:
  RT_INLINE RowWriter(const Table& table, uint64_t epoch) : table_(table), epoch_(epoch), record_(2 * warp_index()) {}

  RT_INLINE void open(int64_t row) {
    if (lane_index() == 0) word_ = table_.word(row), table_.undone_row(record_) = row;
    copy_as_warp(table_.old_weights(record_), table_.weights_of(row), table_.weight_bytes);
    copy_as_warp(table_.old_slots(record_), table_.slots_of(row), table_.slot_bytes);
    publish();  // pair undo-saved, with read_rows()
    if (lane_index() == 0) table_.word(row) = word_ | (record_ + 1);
    publish();  // pair word-first, with read_rows()
  }

  RT_INLINE void close(int64_t row) {
    publish();  // pair row-committed, with read_rows()
    if (lane_index() == 0) table_.word(row) = next_word(word_, epoch_);
    record_ ^= 1;  // the next open() publishes that word before this record is used again
  }

 private:
  const Table& table_;
  const uint64_t epoch_;
  int record_;
  uint64_t word_ = 0;
};
