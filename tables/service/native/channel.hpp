// A client's end of its connection. For one thread at a time, except wait_for_room().
#pragma once

#include "tables/service/native/protocol.hpp"

namespace rt::service {

class Channel {
 public:
  // `shards` are the queues that this client uses, starting with the one that it prefers.
  Channel(uint64_t client, std::shared_ptr<Mapping> desk, const std::vector<std::shared_ptr<Mapping>>& shards,
          std::shared_ptr<Roster> roster, MemberId server);

  Ledger& ledger() { return ledger_; }

  // Numbers the order and queues it. False if its shard is full.
  bool try_send(Order order);
  // Returns after a short time at most.
  void wait_for_room();
  // Throws the failure of a finished ticket.
  void conclude(Ticket ticket) const;

 private:
  const uint64_t client_;
  Ledger ledger_;
  const Failure* const failures_;
  std::vector<std::unique_ptr<Queue>> shards_;
  uint64_t sent_ = 0, sent_through_write_ = 0;
  size_t turn_ = 0;
  std::atomic<Queue*> full_{nullptr};
};

}  // namespace rt::service
