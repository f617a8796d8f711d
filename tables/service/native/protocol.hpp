// What a client and the server share.
//
// A client has two segments: its buffers, and its desk, which holds a ledger and the errors of its requests. Each
// shard of the server has a queue of orders. A client numbers its orders, and they finish in that sequence on whichever
// shards they run. An order waits only for orders that were queued before it, so shards cannot deadlock.
#pragma once

#include "shm/native/ledger.hpp"

namespace rt::service {

enum class Operation : uint32_t { kGet, kPut, kUpdate, kFakePut, kBarrier };

// Places are offsets into the client's buffers.
struct Order {
  uint64_t client;
  Ticket ticket;
  uint64_t number;            // how many orders the client sent before it
  uint64_t after;             // how many of them must finish before it starts
  uint64_t table;             // its segment's token
  uint64_t name, name_bytes;  // of the table or the barrier
  uint64_t keys, count;       // for a barrier, count is the number of parties
  uint64_t rows, rows_bytes;
  double lr;  // NaN: the optimizer's own
  Operation operation;
  uint32_t unused;
};

// Written before the ticket is finished, and so ordered by the ledger. It counts only for the ticket that it names.
struct Failure {
  Ticket ticket;
  uint32_t length;
  char text[1012];
};

inline constexpr size_t kSlots = 256;
inline constexpr size_t kLedgerOffset = kSlots * sizeof(Failure);
inline constexpr size_t kOrdersPerShard = 1024;

inline size_t desk_bytes() { return kLedgerOffset + Ledger::bytes(kSlots); }
inline size_t shard_bytes() { return Queue::bytes(kOrdersPerShard, sizeof(Order)); }

}  // namespace rt::service
