// Which processes of a job are alive. No answer rests on a pid, so pid namespaces and reused pids do not matter.
//
// A member has a seat with two witnesses. The alarm is a word on the robust futex list of a thread that does nothing
// else, which the kernel marks the moment that the process dies. The proof is a lock on one byte of the job's file,
// which the kernel drops only after the process's last thread has gone. A stopped process keeps both.
#pragma once

#include <linux/futex.h>

#include <atomic>
#include <cstdint>
#include <memory>

#include "shm/native/mapping.hpp"

namespace rt {

using MemberId = uint32_t;  // a seat and its count of occupants; never 0

class Roster {
 public:
  static constexpr uint32_t kSeats = 4096;
  static constexpr int kFirstSeatByte = 16;  // lower bytes of the file are locked by shm/job.py

  struct Seat {
    std::atomic<uint32_t> alarm;
    std::atomic<MemberId> member;
    std::atomic<int32_t> pid;  // only for showing to people
    uint32_t unused;
  };
  static constexpr size_t kBytes = kSeats * sizeof(Seat);

  // `fd` is the file under `seats`. Over a read-only mapping the roster can watch, but has no self().
  Roster(std::shared_ptr<Mapping> seats, int fd);
  ~Roster();
  Roster(const Roster&) = delete;

  // This process's id. It takes a seat at the first call, and a new one in a forked child.
  MemberId self() {
    // Pair enrolled, with the store in enrol(): peers that we give the id to find it alive.
    const MemberId id = self_.load(std::memory_order_acquire);
    return id ? id : enrol();
  }

  // False within a millisecond of death. Enough to stop waiting, but its other threads may still be writing.
  bool alive(MemberId id) const {
    const Seat& seat = seats_[id % kSeats];
    // Pair seated, with the store of `alarm` in Presence: a successor's alarm comes with the successor's id.
    const uint32_t alarm = seat.alarm.load(std::memory_order_acquire);
    if (seat.member.load(std::memory_order_relaxed) != id || (alarm & FUTEX_OWNER_DIED)) return false;
    return alarm != kNoAlarm || seat_locked(id % kSeats);
  }

  // True once the member can never write again, so what it held may be repaired or reused.
  bool gone(MemberId id) const;

  int pid(MemberId id) const { return seats_[id % kSeats].pid.load(std::memory_order_relaxed); }
  MemberId occupant(uint32_t seat) const { return seats_[seat % kSeats].member.load(std::memory_order_relaxed); }

 private:
  class Presence;
  static constexpr uint32_t kNoAlarm = 0;  // emulators have no robust futexes, so the lock alone answers there

  MemberId enrol();
  bool seat_locked(uint32_t seat) const;
  static void forget_in_child();

  std::shared_ptr<Mapping> mapping_;
  Seat* const seats_;
  int probe_fd_;
  std::atomic<MemberId> self_{0};
  std::unique_ptr<Presence> presence_;
};

}  // namespace rt
