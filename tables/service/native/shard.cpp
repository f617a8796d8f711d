#include "tables/service/native/shard.hpp"

#include <cfloat>
#include <cmath>

#include "shm/native/fault.hpp"

namespace rt::service {
namespace {

// Makes this thread's waits throw once the flag is raised.
struct Stoppable {
  explicit Stoppable(const std::atomic<bool>& flag) { set_stop_flag(&flag); }
  ~Stoppable() { set_stop_flag(nullptr); }
};

// Values between -1 and 1 that depend only on the key and the column.
std::vector<float> fake_rows(std::span<const uint64_t> keys, size_t dim) {
  std::vector<float> rows(keys.size() * dim);
  float* value = rows.data();
  for (const uint64_t key : keys) {
    const uint32_t seed = (key + 1) * 0x9e3779b97f4a7c15 >> 32;
    for (uint32_t column = 0; column < dim; ++column) {
      *value++ = static_cast<int32_t>((seed + column) * (seed | 0x85ebca6b) | 1) * 0x1p-31f;
    }
  }
  return rows;
}

}  // namespace

Shard::Shard(std::shared_ptr<Mapping> queue, std::shared_ptr<Roster> roster, std::shared_ptr<Directories> known)
    : orders_(std::move(queue), 0, std::move(roster), kOrdersPerShard, sizeof(Order)), known_(std::move(known)) {}

Shard::Need Shard::serve() {
  const Stoppable stoppable(stopping_);
  for (;; end_order({})) {
    if (!holding_) take_order();
    if (!(session_ = known_->sessions.find(order_.client))) return Need::kSession;
    if (!session_->wait_for(order_.after)) continue;
    if (order_.operation == Operation::kBarrier) return Need::kBarrier;
    if (!(claimed_ = session_->claim(order_.ticket))) continue;
    const std::shared_ptr<Handles> table = known_->tables.find(order_.table);
    if (!table) return Need::kTable;
    execute(*table);
  }
}

void Shard::take_order() {
  Deadline deadline = Deadline::never();
  const auto ready = [&] {
    // Relaxed: the flag guards no data.
    if (stopping_.load(std::memory_order_relaxed)) throw Fault("stopped");
    return orders_.try_get(1, received_);
  };
  wait_until(orders_.filled(), ready, deadline);
  order_ = received_.as<Order>(0);  // a private copy, so what is checked is what is used
  holding_ = true;
}

void Shard::execute(const Handles& handles) {
  const Table& table = order_.operation == Operation::kGet ? *handles.reader : *handles.writer;
  const size_t count = order_.count, row_bytes = table.dim * sizeof(float);
  const uint64_t* const keys = session_->view<uint64_t>(order_.keys, count, "keys");
  Part part = Part::rows(table, keys, count, nullptr);
  part.ids.is_signed = true;  // for the error about a negative id
  if (order_.operation == Operation::kFakePut) {
    std::vector<float> values = fake_rows({keys, count}, table.dim);
    part.array = values.data();
    return put(part);
  }
  if (order_.rows_bytes % row_bytes || order_.rows_bytes / row_bytes != count) {
    throw Fault("bad_order", {{"what", "number of rows"}});
  }
  part.array = session_->view<float>(order_.rows, count * table.dim, "rows");
  switch (order_.operation) {
    case Operation::kGet:
      lookup({&part, 1});
      return handles.writer->store->count_lookups(count);
    case Operation::kPut:
      return put(part);
    case Operation::kUpdate:
      if (order_.lr < 0 || order_.lr > FLT_MAX) throw Fault("bad_order", {{"what", "lr"}});
      return update({&part, 1}, std::isnan(order_.lr) ? std::nullopt : std::optional(order_.lr));
    default:
      throw Fault("bad_order", {{"what", "operation"}});
  }
}

void Shard::conclude(std::string_view failure) {
  const Stoppable stoppable(stopping_);
  end_order(failure);
}

void Shard::end_order(std::string_view failure) {
  if (session_) {
    session_->wait_for(order_.number);
    if (claimed_ || (!failure.empty() && session_->claim(order_.ticket))) session_->finish(order_.ticket, failure);
    session_->pass();
  }
  session_.reset();
  holding_ = claimed_ = false;
  concluded_.fetch_add(1, std::memory_order_relaxed);
}

void Shard::stop() {
  stopping_.store(true, std::memory_order_relaxed);
  orders_.filled().ring();
}

}  // namespace rt::service
