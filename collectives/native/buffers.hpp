// Recognises arrays that lie in a group's buffers. The caller serialises access.
#pragma once

#include <map>

#include "collectives/native/algorithms.hpp"

namespace rt::collectives {

class Buffers {
 public:
  // This rank's part starts at `part`. The id is the same on all ranks, and is not 0.
  void add(uint64_t id, uintptr_t part, size_t pitch) { parts_[part] = {id, pitch}; }
  void remove(uintptr_t part) { parts_.erase(part); }

  Operand operand(const Strided& array) const {
    const auto address = reinterpret_cast<uintptr_t>(array.data());
    const auto found = parts_.lower_bound(address);
    if (found == parts_.end() || !array.contiguous()) return {array};
    const size_t offset = address - found->first;
    if (offset + array.bytes() > found->second.pitch) return {array};
    return {array, {found->second.id, offset}, found->second.pitch};
  }

 private:
  struct Part {
    uint64_t id;
    size_t pitch;
  };

  std::map<uintptr_t, Part, std::greater<>> parts_;
};

}  // namespace rt::collectives
