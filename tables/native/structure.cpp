#include "tables/native/structure.hpp"

#include "shm/native/fault.hpp"
#include "tables/native/portable.hpp"

namespace rt {
namespace {

constexpr uint64_t kMostRows = uint64_t{1} << 31;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr uint64_t kEvictionSample = 1 << 15;  // eviction is exact in a store of at most this many rows
constexpr uint64_t kVictimShare = 16;          // the lowest 1/16 of a sample is evicted before the next is drawn
constexpr uint64_t kShortestLog = 1024;

}  // namespace

void throw_stuck_writer(const Store& store) {
  throw Fault("stuck_writer", {{"table", store.name}, {"seconds", kWriterTimeout}});
}

uint64_t wait_for_row(Store& store, const std::atomic<uint64_t>& word) {
  uint64_t seen = 0;
  // Pair row-committed, with the stores that unlock a row.
  const auto unlocked = [&] { return !((seen = word.load(std::memory_order_acquire)) & Word::kHolder); };
  // Unlocking a row rings no bell, which would cost every writer a fence. The end of its writer's call does.
  Deadline deadline(kWriterTimeout);
  const Patience patience{.spins = 256, .yield_ns = 1'000'000};
  if (!wait_until(store.control().seat_freed, unlocked, deadline, [&] { store.repair(); }, patience)) {
    throw_stuck_writer(store);
  }
  return seen;
}

Structure::Structure(Store& store) : store_(store), control_(store.control()) {
  Deadline deadline(kWriterTimeout);
  const OwnedLock::Outcome outcome = control_.structure.lock(store.roster(), deadline);
  if (outcome == OwnedLock::kBusy) throw_stuck_writer(store);
  control_.unsettled |= outcome == OwnedLock::kInherited;
  try {
    rows_ = store.rows();
  } catch (...) {
    control_.structure.unlock();
    throw;
  }
  if (!control_.unsettled) return;
  if (rows_.hashed) recover();
  control_.unsettled = false;
}

void Structure::recover() {
  rows_.index.erase_if([&](uint64_t row) { return row >= used() || !is_live(row); });
  control_.free_rows = 0;
  uint64_t count = 0;
  for (uint64_t row = used(); row--;) {
    if (is_live(row)) {
      ++count;
    } else {
      release(row);
    }
  }
  control_.live.store(count, std::memory_order_relaxed);
  forget_history();  // the record may lack the last removal
}

uint64_t Structure::limit() const { return store_.shape.max_rows ? store_.shape.max_rows : kMostRows; }

void Structure::require_room(uint64_t count) const {
  if (store_.shape.evicts() || live() + count <= limit()) return;
  throw Fault("table_full", {{"table", store_.name}, {"rows", live()}, {"new", count}, {"limit", limit()}});
}

void Structure::reserve(uint64_t count) {
  const uint64_t needed = std::min(live() + count, limit());
  if (needed > rows_.capacity) {
    const Layout& layout = store_.layout;
    const size_t least = layout.bytes(needed);
    // End just past a huge page: reserving a whole one at once is much quicker than reserving most of it.
    const size_t bytes = least < kHugePage / 2 ? least + least / 4 : round_up(least, kHugePage) + layout.head_stride;
    const uint64_t capacity = std::min((bytes - layout.heads) / layout.head_stride, limit());
    store_.main_->grow(layout.bytes(capacity));
    // Pair grown, with Store::rows().
    control_.capacity.store(capacity, std::memory_order_release);
    rows_ = store_.rows();
  }
  if (needed > rows_.index.room()) grow_index(needed);
}

// The memory is zeroed, for none is ever handed out twice.
size_t Structure::allocate_side(size_t bytes) {
  const size_t offset = std::max(control_.side_bytes, kCacheLine);
  store_.side_->grow(offset + bytes);
  control_.side_bytes = offset + bytes;
  std::atomic_signal_fence(std::memory_order_seq_cst);  // before the first write there, in case we die
  return offset;
}

// Readers may be in the old index for any time, so it stays. All the old ones together are smaller than the new one.
void Structure::grow_index(uint64_t rows) {
  constexpr uint64_t kAhead = 16;
  const int log_buckets = std::max<int>(2, std::bit_width((rows - 1) / Index::kRowsPerBucket));
  const size_t offset = allocate_side(Index::bytes(log_buckets));
  Index index(store_.side_->data() + offset, log_buckets);
  const auto hash_of = [&](uint64_t row) { return Index::hash(rows_.key(row).load(std::memory_order_relaxed)); };
  for (uint64_t row = 0, end = used(); row < end; ++row) {
    if (row + 2 * kAhead < end) __builtin_prefetch(rows_.head(row + 2 * kAhead));
    if (row + kAhead < end) __builtin_prefetch(index.home(hash_of(row + kAhead)), true);
    if (is_live(row)) index.insert(hash_of(row), row);
  }
  // Pair grown, with Store::rows().
  control_.index.store(Index::place(offset, log_buckets), std::memory_order_release);
  rows_ = store_.rows();
}

uint64_t Structure::claim(uint64_t key, uint64_t clock) {
  if (live() >= limit()) {
    require_room(1);
    evict(clock);
  }
  uint64_t row = control_.free_rows - 1;
  if (row != kNoRow) {
    if (row >= rows_.capacity) throw Fault("damaged_table", {{"table", store_.name}});
    control_.free_rows = rows_.key(row).load(std::memory_order_relaxed);
  } else {
    row = used();
    if (row >= rows_.capacity || row >= rows_.index.room()) reserve(1);
    control_.used.store(row + 1, std::memory_order_release);
  }
  rows_.key(row).store(key, std::memory_order_relaxed);
  if (store_.shape.evicts()) rows_.score(row).store(0, std::memory_order_relaxed);
  rows_.index.insert(Index::hash(key), row);
  return row;
}

void Structure::commit(uint64_t row, uint64_t marks) {
  // Pair row-committed, with Rows::read() and Writer::lock().
  rows_.word(row).store(Word::next(rows_.word(row).load(std::memory_order_relaxed), marks), std::memory_order_release);
  control_.live.store(live() + 1, std::memory_order_relaxed);
}

void Structure::release(uint64_t row) {
  rows_.key(row).store(control_.free_rows, std::memory_order_relaxed);
  control_.free_rows = row + 1;
}

bool Structure::try_remove(uint64_t row, uint64_t word) {
  const uint64_t key = rows_.key(row).load(std::memory_order_relaxed);
  if (!rows_.word(row).compare_exchange_strong(word, Word::next(word, 0), std::memory_order_acq_rel)) return false;
  // Pair word-first, with Rows::unchanged().
  std::atomic_thread_fence(std::memory_order_release);
  rows_.index.erase(Index::hash(key), row);
  release(row);
  control_.live.store(live() - 1, std::memory_order_relaxed);
  record_removal(key);
  return true;
}

void Structure::remove(uint64_t row) {
  while (!try_remove(row, wait_for_row(store_, rows_.word(row)))) {
  }
}

void Structure::evict(uint64_t clock) {
  std::vector<Store::Victim>& victims = store_.victims_;
  // Scores only rise, so old victims still come first, except that new keys may have been written less often.
  if (store_.victims_clock_ != clock && !victims.empty() &&
      Score::writes(store_.shape.eviction, victims.back().score) > Score::kOneWrite) {
    victims.clear();
  }
  for (;;) {
    if (victims.empty()) choose_victims(clock);
    const Store::Victim victim = victims.back();
    victims.pop_back();
    if (!victims.empty()) prefetch<true>(rows_.head(victims.back().row), rows_.head_stride);
    const uint64_t word = wait_for_row(store_, rows_.word(victim.row));
    if (rows_.holds(victim.row, word, victim.key) &&
        rows_.score(victim.row).load(std::memory_order_relaxed) == victim.score && try_remove(victim.row, word)) {
      return;
    }
  }
}

// The store is full, so every row is live.
void Structure::choose_victims(uint64_t clock) {
  const uint64_t rows = used(), step = (rows + kEvictionSample - 1) / kEvictionSample;
  std::vector<Store::Victim> sample;
  sample.reserve(rows / step + 1);
  for (uint64_t row = scramble(control_.removals) % step; row < rows; row += step) {
    if (row + 16 * step < rows) __builtin_prefetch(&rows_.score(row + 16 * step));
    sample.push_back(
        {0, rows_.key(row).load(std::memory_order_relaxed), row, rows_.score(row).load(std::memory_order_relaxed)});
  }
  const Eviction eviction = store_.shape.eviction;
  std::atomic_thread_fence(std::memory_order_acquire);  // read the clock after the scores, so that none is ahead of it
  const uint64_t now = control_.clock.load(std::memory_order_relaxed);
  for (Store::Victim& victim : sample) victim.rank = Score::rank(eviction, victim.score, now);
  auto end = std::partition(sample.begin(), sample.end(), [&](const Store::Victim& victim) {
    return Score::age(eviction, victim.score, clock) != 0;
  });
  if (end == sample.begin()) end = sample.end();
  const auto cut = sample.begin() + std::min<size_t>(end - sample.begin(), sample.size() / kVictimShare + 1);
  std::nth_element(sample.begin(), cut, end);
  std::sort(sample.begin(), cut, std::greater());
  store_.victims_.assign(sample.begin(), cut);
  store_.victims_clock_ = clock;
}

std::span<uint64_t> Structure::log() const {
  if (!control_.log) return {};
  const size_t offset = Index::offset(control_.log),
               length = size_t{1} << std::min(Index::log_buckets(control_.log), 32);
  return {reinterpret_cast<uint64_t*>(store_.side_->cover(offset + length * sizeof(uint64_t)) + offset), length};
}

// The record grows until it can hold half the rows. After more removals than that, a delta would save little.
void Structure::record_removal(uint64_t key) {
  const uint64_t position = control_.removals++;
  if (control_.epoch.load(std::memory_order_relaxed) <= control_.oldest_epoch) {
    control_.oldest_removal = position + 1;  // no usable cursor exists
    return;
  }
  std::span<uint64_t> ring = log();
  if (position - control_.oldest_removal == ring.size()) {
    if (ring.size() >= std::max(kShortestLog, used() / 2)) {
      ++control_.oldest_removal;
    } else {
      const size_t length = std::max(kShortestLog, 2 * ring.size());
      try {
        control_.log = Index::place(allocate_side(length * sizeof(uint64_t)), std::countr_zero(length));
      } catch (...) {
        forget_history();
        throw;
      }
      const std::span<uint64_t> old = std::exchange(ring, log());
      for (uint64_t at = control_.oldest_removal; at < position; ++at) ring[at % length] = old[at % old.size()];
    }
  }
  ring[position & (ring.size() - 1)] = key;
}

void Structure::forget_history() {
  control_.oldest_epoch = control_.epoch.load(std::memory_order_relaxed);
  control_.oldest_removal = control_.removals;
}

bool Structure::removed_since(Cursor cursor, std::vector<uint64_t>& keys) const {
  const std::span<uint64_t> ring = log();
  if (cursor.epoch <= control_.oldest_epoch || cursor.epoch > control_.epoch.load(std::memory_order_relaxed) ||
      cursor.removals < control_.oldest_removal || control_.removals - cursor.removals > ring.size()) {
    return false;
  }
  for (uint64_t at = cursor.removals; at < control_.removals; ++at) keys.push_back(ring[at % ring.size()]);
  return true;
}

}  // namespace rt
