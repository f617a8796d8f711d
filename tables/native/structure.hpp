// The right to change which keys a store holds, which one thread on the host has at a time. Readers and the writers of
// existing rows go on meanwhile.
//
// A row's word is the truth. It goes live after the index names it, and dies before the index forgets it, so whoever
// inherits the lock from a dead holder can rebuild the rest from the rows.
#pragma once

#include "tables/native/store.hpp"

namespace rt {

inline constexpr double kWriterTimeout = 600;
[[noreturn]] void throw_stuck_writer(const Store& store);

// Waits until a row is unlocked, rolling it back if its writer is dead, and returns its word.
uint64_t wait_for_row(Store& store, const std::atomic<uint64_t>& word);

// An LRU score is the clock at the last write. An LFU score is a count of writes, above 16 bits of that clock.
struct Score {
  static constexpr uint32_t kOneWrite = 1 << 16;

  static uint32_t clock_bits(Eviction eviction) { return eviction == Eviction::kLru ? UINT32_MAX : kOneWrite - 1; }
  static uint32_t writes(Eviction eviction, uint32_t score) { return score & ~clock_bits(eviction); }
  static uint32_t age(Eviction eviction, uint32_t score, uint64_t clock) {
    return (clock - score) & clock_bits(eviction);
  }

  static uint32_t after_write(Eviction eviction, uint32_t score, uint64_t clock) {
    const uint32_t more = std::max(writes(eviction, score), writes(eviction, score + kOneWrite));
    return more | (clock & clock_bits(eviction));
  }

  // The lowest goes first. `clock` is no earlier than the score.
  static uint32_t rank(Eviction eviction, uint32_t score, uint64_t clock) {
    return writes(eviction, score) | (clock_bits(eviction) - age(eviction, score, clock));
  }
};

class Structure {
 public:
  explicit Structure(Store& store);
  ~Structure() { control_.structure.unlock(); }
  Structure(const Structure&) = delete;

  // Complete for as long as this lives. reserve() and claim() refresh it.
  const Rows& rows() const { return rows_; }

  // Throws if `count` more keys would pass max_rows in a store that does not evict.
  void require_room(uint64_t count) const;
  // Makes memory ready for `count` more keys, or as many as the store may hold.
  void reserve(uint64_t count);
  // A row for an absent key, to be filled and then committed. A full store evicts, sparing rows written at `clock`.
  uint64_t claim(uint64_t key, uint64_t clock);
  void commit(uint64_t row, uint64_t marks);
  // Returns false if the row's word is no longer `word`.
  bool try_remove(uint64_t row, uint64_t word);
  void remove(uint64_t row);
  // Makes every earlier cursor useless, so that removals need no record.
  void forget_history();
  bool removed_since(Cursor cursor, std::vector<uint64_t>& keys) const;

 private:
  uint64_t limit() const;
  uint64_t live() const { return control_.live.load(std::memory_order_relaxed); }
  uint64_t used() const { return control_.used.load(std::memory_order_relaxed); }
  bool is_live(uint64_t row) const { return rows_.word(row).load(std::memory_order_relaxed) & Word::kLive; }
  size_t allocate_side(size_t bytes);
  void grow_index(uint64_t rows);
  void recover();
  void release(uint64_t row);
  void evict(uint64_t clock);
  void choose_victims(uint64_t clock);
  std::span<uint64_t> log() const;
  void record_removal(uint64_t key);

  Store& store_;
  Control& control_;
  Rows rows_;
};

}  // namespace rt
