#include "collectives/native/strided.hpp"

#include <algorithm>

namespace rt::collectives {

Strided::Strided(void* data, size_t item_bytes, std::span<const intptr_t> shape, const intptr_t* strides)
    : data_(static_cast<std::byte*>(data)),
      bytes_(item_bytes),
      run_bytes_(item_bytes),
      shape_(shape.data()),
      strides_(strides) {
  for (const intptr_t length : shape) bytes_ *= length;
  if (bytes_ == 0) return;
  for (axes_ = shape.size(); axes_ > 0; --axes_) {
    if (shape[axes_ - 1] != 1 && strides[axes_ - 1] != static_cast<intptr_t>(run_bytes_)) break;
    run_bytes_ *= shape[axes_ - 1];
  }
}

// Calls copy(address in the array, bytes done so far, length) for each contiguous run of the range.
template <class Copy>
void Strided::for_each_run(size_t offset, size_t bytes, Copy copy) const {
  const size_t run_bytes = run_bytes_, runs_per_line = shape_[axes_ - 1];
  const intptr_t stride = strides_[axes_ - 1];
  for (size_t done = 0; done < bytes;) {
    const size_t run = (offset + done) / run_bytes, skipped = (offset + done) % run_bytes;
    std::byte* address = data_;
    for (size_t axis = axes_, rest = run; axis-- > 0; rest /= shape_[axis]) {
      address += static_cast<intptr_t>(rest % shape_[axis]) * strides_[axis];
    }
    if (skipped != 0 || bytes - done < run_bytes) {
      const size_t length = std::min(run_bytes - skipped, bytes - done);
      copy(address + skipped, done, length);
      done += length;
      continue;
    }
    const intptr_t runs = std::min(runs_per_line - run % runs_per_line, (bytes - done) / run_bytes);
    const auto copy_line = [&](size_t length) {
      for (intptr_t i = 0; i < runs; ++i) copy(address + i * stride, done + i * length, length);
    };
    // A constant length turns each copy into one move.
    if (run_bytes == 2) {
      copy_line(2);
    } else if (run_bytes == 4) {
      copy_line(4);
    } else if (run_bytes == 8) {
      copy_line(8);
    } else {
      copy_line(run_bytes);
    }
    done += runs * run_bytes;
  }
}

void Strided::gather(size_t offset, size_t bytes, std::byte* to) const {
  for_each_run(offset, bytes,
               [to](std::byte* run, size_t done, size_t length) { std::memcpy(to + done, run, length); });
}

void Strided::scatter(size_t offset, size_t bytes, const std::byte* from) const {
  for_each_run(offset, bytes,
               [from](std::byte* run, size_t done, size_t length) { std::memcpy(run, from + done, length); });
}

}  // namespace rt::collectives
