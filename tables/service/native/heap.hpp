// A client's buffers: blocks of one growable segment, which the server maps too. For one thread at a time.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shm/native/mapping.hpp"
#include "shm/native/thread.hpp"

namespace rt::service {

class Heap {
 public:
  struct Range {
    size_t offset, bytes;
  };

  explicit Heap(std::shared_ptr<Mapping> mapping) : mapping_(std::move(mapping)) {}

  // Sets aside the lowest range that fits. It is released by give_back(), and can be used after locate().
  Range take(size_t bytes);
  void give_back(Range range);

  // Whether the range still lacks pages. Adding them takes a while, and other threads may use the heap meanwhile.
  bool needs_pages(Range range) const;
  void add_pages(Range range);
  std::byte* locate(Range range);

  // Where some memory lies in the segment, if it does.
  std::optional<size_t> offset_of(const void* address, size_t bytes) const;

 private:
  static constexpr size_t kEndless = size_t{1} << 62;

  std::shared_ptr<Mapping> mapping_;
  std::map<size_t, size_t> free_{{0, kEndless}};  // from offset to end
  std::vector<std::span<std::byte>> views_;       // a mapping moves as it grows, and earlier blocks stay behind
  size_t backed_ = 0;                             // every byte below this has a page
  const uint32_t born_ = fork_count();
};

}  // namespace rt::service
