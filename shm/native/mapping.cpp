#include "shm/native/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "shm/native/fault.hpp"
#include "shm/native/wait.hpp"

namespace rt {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kReserveStep = 16 * kHugePage;  // between looks at Ctrl-C
constexpr size_t kGrowthHeadroom = 8;            // address space is free, and each new view has to be faulted in
constexpr int kCollapse = 25;                    // MADV_COLLAPSE, which older headers lack

size_t huge_floor(size_t bytes) { return bytes / kHugePage * kHugePage; }
size_t huge_ceil(size_t bytes) { return huge_floor(bytes + kHugePage - 1); }

struct stat status_of(int fd) {
  struct stat status;
  if (fstat(fd, &status) != 0) throw_errno("fstat");
  return status;
}

// A huge page can only be mapped at an address that is aligned like its offset in the file.
std::byte* map_aligned(int fd, size_t length, bool writable) {
  void* area = mmap(nullptr, length + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (area == MAP_FAILED) throw_errno("mmap");
  const size_t lead = huge_ceil(reinterpret_cast<uintptr_t>(area)) - reinterpret_cast<uintptr_t>(area);
  std::byte* start = static_cast<std::byte*>(area) + lead;
  if (lead) munmap(area, lead);
  munmap(start + length, kHugePage - lead);
  if (mmap(start, length, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    munmap(start, length);
    throw_errno("mmap");
  }
  return start;
}

// Optional, so failure is ignored. It works even where shmem_enabled is "never".
void use_huge_pages(std::byte* start, size_t from, size_t to) {
  if (huge_floor(to) > huge_floor(from))
    madvise(start + huge_floor(from), huge_floor(to) - huge_floor(from), kCollapse);
}

bool allocate(int fd, size_t from, size_t to) {
  while (fallocate(fd, 0, from, to - from) != 0) {
    if (errno == ENOSPC || errno == ENOMEM) return false;
    if (errno != EINTR) throw_errno("fallocate");
  }
  return true;
}

size_t free_bytes(int fd) {
  struct statvfs space;
  if (fstatvfs(fd, &space) != 0) throw_errno("fstatvfs");
  return space.f_blocks ? space.f_bavail * space.f_frsize : SIZE_MAX;  // no blocks: mounted without a limit
}

}  // namespace

Mapping::Mapping(int fd, size_t offset, bool writable, bool growable)
    : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)), offset_(offset), writable_(writable), growable_(growable) {
  if (fd_ < 0) throw_errno("dup");
}

std::shared_ptr<Mapping> Mapping::unnamed(size_t bytes, bool growable) {
  const int fd = memfd_create("ringtable", MFD_CLOEXEC);
  if (fd < 0) throw_errno("memfd_create");
  const std::unique_ptr<const int, void (*)(const int*)> closer(&fd, [](const int* open) { close(*open); });
  auto mapping = std::make_shared<Mapping>(fd, 0, true, growable);
  mapping->grow(bytes);
  return mapping;
}

Mapping::~Mapping() {
  for (View* view = view_.load(); view;) {
    munmap(view->start, view->length);
    delete std::exchange(view, view->older);
  }
  if (fd_ >= 0) close(fd_);
}

std::byte* Mapping::extend(size_t bytes, bool reserving) {
  size_t covered = size();
  const size_t from = covered ? offset_ + covered : 0, to = offset_ + bytes;
  if (fd_ < 0 || to < bytes) throw Fault("short_segment", {{"needed", bytes}, {"size", covered}});
  if (reserving) {
    const size_t held = status_of(fd_).st_blocks * 512, needed = to - std::min(held, to), free = free_bytes(fd_);
    if (needed > free) throw Fault("out_of_shared_memory", {{"needed", needed}, {"free", free}});
    reserve(view_of(to), from, to);
  } else {
    const size_t file_bytes = status_of(fd_).st_size;
    if (file_bytes < to) throw Fault("short_segment", {{"needed", to}, {"size", file_bytes}});
    use_huge_pages(view_of(to), from, to);
  }
  if (!growable_) close(std::exchange(fd_, -1));
  // Pair range-covered, with size().
  while (covered < bytes && !covered_.compare_exchange_weak(covered, bytes, std::memory_order_acq_rel)) {
  }
  return data();
}

std::byte* Mapping::view_of(size_t file_bytes) {
  View* current = view_.load(std::memory_order_acquire);
  while (!current || current->length < file_bytes) {
    const size_t length = huge_ceil(file_bytes) * (growable_ ? kGrowthHeadroom : 1);
    View* larger = new View{map_aligned(fd_, length, writable_), length, current};
    // Pair view-made, with data().
    if (view_.compare_exchange_strong(current, larger, std::memory_order_acq_rel)) {
      if (current) {
        madvise(current->start, current->length, MADV_DONTNEED);  // drops its page tables, not the shared pages
        use_huge_pages(larger->start, 0, offset_ + size());
      }
      return larger->start;
    }
    munmap(larger->start, length);
    delete larger;
  }
  return current->start;
}

void Mapping::reserve(std::byte* start, size_t from, size_t to) {
  for (size_t step = from; step < to;) {
    const size_t end = std::min(huge_floor(step) + kReserveStep, to);
    // Collapsing an extent that has one page fills its holes: much quicker than making small pages and copying them.
    bool room = true;
    for (size_t edge = huge_floor(step) + kHugePage; room && edge <= end; edge += kHugePage) {
      room = allocate(fd_, edge - 1, edge);
    }
    if (room) use_huge_pages(start, step, end);
    if (!room || !allocate(fd_, step, end)) {
      throw Fault("out_of_shared_memory", {{"needed", to - from}, {"free", free_bytes(fd_) + (step - from)}});
    }
    step = end;
    if (step < to) check_interrupt();
  }
}

}  // namespace rt
