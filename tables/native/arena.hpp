// Scratch memory for one call. A thread keeps it for its next call, for fresh pages cost more than the work done there.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "tables/native/layout.hpp"

namespace rt {

class Arena {
 public:
  Arena() {
    if (spare().empty()) return;
    block_ = std::move(spare().back());
    spare().pop_back();
  }

  ~Arena() {
    if (!full_.empty()) block_ = {nullptr, wanted_ + wanted_ / 4};  // one block for all of it, next time
    if (block_.bytes <= kMostKept && spare().size() < kMostSpare) spare().push_back(std::move(block_));
  }

  Arena(const Arena&) = delete;

  // Not initialised. It starts on a cache line and fills whole ones.
  template <class T>
  T* take(size_t count) {
    const size_t bytes = round_up(std::max<size_t>(count, 1) * sizeof(T), kCacheLine);
    if (block_.start && used_ + bytes > block_.bytes) full_.push_back(std::exchange(block_, {}));
    if (!block_.start) {
      block_.bytes = round_up(std::max({block_.bytes, bytes, wanted_, kLeast}), kCacheLine);
      block_.start.reset(static_cast<std::byte*>(std::aligned_alloc(kCacheLine, block_.bytes)));
      if (!block_.start) throw std::bad_alloc();
      used_ = 0;
    }
    wanted_ += bytes;
    return reinterpret_cast<T*>(block_.start.get() + std::exchange(used_, used_ + bytes));
  }

  template <class T>
  T* zeros(size_t count) {
    return static_cast<T*>(std::memset(take<T>(count), 0, count * sizeof(T)));
  }

 private:
  static constexpr size_t kLeast = 16 << 10, kMostKept = 16 << 20, kMostSpare = 4;

  struct Free {
    void operator()(std::byte* start) const { std::free(start); }
  };
  struct Block {
    std::unique_ptr<std::byte, Free> start;
    size_t bytes = 0;
  };

  static std::vector<Block>& spare() {
    thread_local std::vector<Block> blocks;
    return blocks;
  }

  Block block_;
  std::vector<Block> full_;
  size_t used_ = 0, wanted_ = 0;
};

}  // namespace rt
