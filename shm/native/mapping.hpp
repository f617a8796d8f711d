// This process's view of a segment's payload. Any thread may use it, and nothing here takes a lock.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace rt {

class Mapping {
 public:
  // Maps nothing yet: grow() or cover() does. The payload starts `offset` bytes into the file; `fd` is duplicated.
  Mapping(int fd, size_t offset, bool writable, bool growable);
  ~Mapping();
  Mapping(const Mapping&) = delete;

  // Zeroed memory for this process's own threads.
  static std::shared_ptr<Mapping> unnamed(size_t bytes, bool growable = false);

  // Reserves the first `bytes` of the payload, so that touching them cannot give SIGBUS, and returns its start.
  // Several processes may grow one segment at once. Tell others of the new size only after this returns.
  std::byte* grow(size_t bytes) { return bytes <= size() ? data() : extend(bytes, true); }

  // Returns a start of the payload from which `bytes`, already reserved by someone, can be reached.
  // The address can change as the segment grows, but earlier ones stay valid for what they covered.
  std::byte* cover(size_t bytes) { return bytes <= size() ? data() : extend(bytes, false); }

  // Pair view-made, with the exchange in view_of().
  std::byte* data() const { return view_.load(std::memory_order_acquire)->start + offset_; }
  // Pair range-covered, with the exchange in extend(): data() then reaches this far.
  size_t size() const { return covered_.load(std::memory_order_acquire); }
  bool writable() const { return writable_; }

  template <class T>
  T* as(size_t offset = 0) const {
    return reinterpret_cast<T*>(data() + offset);
  }

 private:
  struct View {
    std::byte* start;
    size_t length;
    View* older;
  };

  std::byte* extend(size_t bytes, bool reserving);
  std::byte* view_of(size_t file_bytes);
  void reserve(std::byte* start, size_t from, size_t to);

  int fd_;  // closed after the first grow() or cover() unless the segment is growable
  const size_t offset_;
  const bool writable_, growable_;
  std::atomic<View*> view_{nullptr};
  std::atomic<size_t> covered_{0};
};

}  // namespace rt
