// A caller's array, read and written as the bytes that it would have in C order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace rt::collectives {

class Strided {
 public:
  Strided(void* data, size_t bytes) : data_(static_cast<std::byte*>(data)), bytes_(bytes) {}
  // Borrows `shape` and `strides`, as it does `data`.
  Strided(void* data, size_t item_bytes, std::span<const intptr_t> shape, const intptr_t* strides);

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  bool contiguous() const { return axes_ == 0; }

  void read(size_t offset, size_t bytes, std::byte* to) const {
    if (bytes == 0) return;
    if (contiguous()) {
      std::memcpy(to, data_ + offset, bytes);
    } else {
      gather(offset, bytes, to);
    }
  }

  void write(size_t offset, size_t bytes, const std::byte* from) const {
    if (bytes == 0) return;
    if (contiguous()) {
      std::memcpy(data_ + offset, from, bytes);
    } else {
      scatter(offset, bytes, from);
    }
  }

  // The bytes where they lie if they are contiguous, or else a copy in `spare`.
  const std::byte* view(size_t offset, size_t bytes, std::byte* spare) const {
    if (contiguous()) return data_ + offset;
    read(offset, bytes, spare);
    return spare;
  }

 private:
  void gather(size_t offset, size_t bytes, std::byte* to) const;
  void scatter(size_t offset, size_t bytes, const std::byte* from) const;
  template <class Copy>
  void for_each_run(size_t offset, size_t bytes, Copy copy) const;

  std::byte* data_;
  size_t bytes_;
  size_t run_bytes_ = 0;  // the trailing axes that are contiguous, taken together
  size_t axes_ = 0;       // the axes before those
  const intptr_t* shape_ = nullptr;
  const intptr_t* strides_ = nullptr;
};

}  // namespace rt::collectives
