#include "tables/service/native/channel.hpp"

#include <algorithm>

#include "shm/native/fault.hpp"

namespace rt::service {

Channel::Channel(uint64_t client, std::shared_ptr<Mapping> desk, const std::vector<std::shared_ptr<Mapping>>& shards,
                 std::shared_ptr<Roster> roster, MemberId server)
    : client_(client), ledger_(desk, kLedgerOffset, roster, kSlots), failures_(desk->as<Failure>()) {
  ledger_.depend_on(server);
  for (const auto& shard : shards) {
    shards_.push_back(std::make_unique<Queue>(shard, 0, roster, kOrdersPerShard, sizeof(Order)));
  }
}

bool Channel::try_send(Order order) {
  // Gets run side by side. Anything else runs alone, after all that came before it.
  const bool reads = order.operation == Operation::kGet;
  order.client = client_;
  order.number = sent_;
  order.after = reads ? sent_through_write_ : sent_;

  // Another shard is woken only for a get that can overlap the one before it, and only if this one is backed up.
  size_t turn = turn_;
  if (reads && order.after < sent_ && shards_.size() > 1 && shards_[turn]->size() > 0)
    turn = (turn + 1) % shards_.size();
  const std::string_view item(reinterpret_cast<const char*>(&order), sizeof order);
  if (!shards_[turn]->try_put({&item, 1})) {
    full_.store(shards_[turn].get(), std::memory_order_relaxed);  // a hint
    return false;
  }
  turn_ = turn;
  ++sent_;
  if (!reads) sent_through_write_ = sent_;
  return true;
}

void Channel::wait_for_room() {
  Queue& shard = *full_.load(std::memory_order_relaxed);
  Deadline deadline(kSliceNs * 1e-9);
  sched_yield();  // there may be room, but no free rack
  wait_until(shard.drained(), [&] { return shard.size() < kOrdersPerShard; }, deadline);
}

void Channel::conclude(Ticket ticket) const {
  const Failure& failure = failures_[ledger_.slot_of(ticket)];
  if (failure.ticket != ticket) return;
  const std::string text(failure.text, std::min<size_t>(failure.length, sizeof failure.text));
  throw Fault("request_failed", {{"text", text}});
}

}  // namespace rt::service
