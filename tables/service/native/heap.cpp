#include "tables/service/native/heap.hpp"

#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "shm/native/fault.hpp"
#include "shm/native/wait.hpp"

namespace rt::service {
namespace {

constexpr size_t kLargeBlock = size_t{32} << 20;  // returns its pages to the host; smaller ones keep them for reuse
constexpr int kPopulateWrite = 23;                // MADV_POPULATE_WRITE, which older headers lack

uintptr_t page_floor(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) & -uintptr_t(getpagesize());
}

int advise(uintptr_t from, uintptr_t to, int advice) {
  return madvise(reinterpret_cast<void*>(from), to - from, advice);
}

}  // namespace

Heap::Range Heap::take(size_t bytes) {
  bytes = (std::clamp<size_t>(bytes, 1, kEndless) + kCacheLine - 1) / kCacheLine * kCacheLine;
  const auto found = std::ranges::find_if(free_, [&](const auto& gap) { return gap.second - gap.first >= bytes; });
  if (found == free_.end()) throw std::bad_alloc();
  auto gap = free_.extract(found);
  const Range range{gap.key(), bytes};
  if ((gap.key() += bytes) < gap.mapped()) free_.insert(std::move(gap));
  return range;
}

void Heap::give_back(Range range) {
  if (born_ != fork_count()) return;  // the parent still uses it
  size_t end = range.offset + range.bytes;
  if (range.bytes >= kLargeBlock && end <= mapping_->size()) {
    std::byte* const start = mapping_->data();
    const uintptr_t from = page_floor(start + range.offset) + getpagesize();
    // Only where the kernel can also put pages back without the risk of SIGBUS.
    if (advise(from, from, kPopulateWrite) == 0 && advise(from, page_floor(start + end), MADV_REMOVE) == 0) {
      backed_ = std::min(backed_, range.offset);
    }
  }
  if (auto next = free_.extract(end)) end = next.mapped();
  const auto after = free_.lower_bound(range.offset);
  if (after != free_.begin() && std::prev(after)->second == range.offset) {
    std::prev(after)->second = end;
  } else {
    free_.emplace_hint(after, range.offset, end);
  }
}

bool Heap::needs_pages(Range range) const { return range.offset + range.bytes > backed_; }

void Heap::add_pages(Range range) {
  std::byte* const start = mapping_->grow(range.offset + range.bytes) + range.offset;
  const uintptr_t end = reinterpret_cast<uintptr_t>(start + range.bytes);
  struct statvfs space{};
  statvfs("/dev/shm", &space);  // for the error, and now: a failed attempt takes what is free
  if (advise(page_floor(start), end, kPopulateWrite) == 0 || errno == EINVAL) return;
  throw Fault("out_of_shared_memory", {{"needed", range.bytes}, {"free", space.f_bavail * space.f_frsize}});
}

std::byte* Heap::locate(Range range) {
  if (range.offset <= backed_) backed_ = std::max(backed_, range.offset + range.bytes);
  const size_t covered = mapping_->size();  // before the address, which then covers it
  std::byte* const start = mapping_->data();
  if (!views_.empty() && views_.back().data() == start) views_.pop_back();
  views_.emplace_back(start, covered);
  return start + range.offset;
}

std::optional<size_t> Heap::offset_of(const void* address, size_t bytes) const {
  for (const std::span<std::byte> view : views_) {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(view.data());
    if (offset < view.size() && bytes <= view.size() - offset) return offset;
  }
  return std::nullopt;
}

}  // namespace rt::service
