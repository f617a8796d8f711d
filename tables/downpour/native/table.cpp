#include "tables/downpour/native/downpour.hpp"

namespace rt::downpour {

void Table::pull(std::span<const uint64_t> keys, float* out) const {
  const size_t bytes = store->shape.weight_bytes;
  store->read(keys.data(), keys.size(), [=](size_t i, const std::byte* weights, const std::byte*) {
    std::byte* target = reinterpret_cast<std::byte*>(out) + i * bytes;
    if (weights) {
      std::memcpy(target, weights, bytes);
    } else {
      std::memset(target, 0, bytes);
    }
  });
  if (store->writable()) store->count_lookups(keys.size());
}

void push(std::span<const Push> pushes) {
  struct Part {
    const Push* push;
    Store* store;
    std::vector<uint64_t> guesses = {};
    std::optional<Writer> writer = {};

    void apply() {
      push->table->apply(*writer, push->keys, guesses.data(), push->records);
      store->count_updates(push->keys.size());
      store->control().version.fetch_add(1, std::memory_order_relaxed);  // guards nothing
      writer.reset();
    }
  };
  std::vector<Store*> stores;
  std::vector<Part> sparse, dense;
  for (const Push& push : pushes) {
    stores.push_back(push.table->store.get());
    (stores.back()->shape.hashed() ? sparse : dense).push_back({&push, stores.back()});
  }
  {
    const Gate gate(stores);
    // First find room in every table, so that a full one leaves the others unchanged.
    for (Part& part : sparse) {
      part.guesses.resize(part.push->keys.size());
      locate(*part.store, part.push->keys, part.guesses.data(), Absent::kInsert);
    }
    for (Part& part : dense) {
      part.writer.emplace(*part.store, Entry::kAtOnce);
      part.apply();
    }
    // A large dense table admits one gate at a time, so leave it early. These seats keep a save waiting instead.
    for (Part& part : sparse) part.writer.emplace(*part.store, Entry::kAtOnce);
  }
  for (Part& part : sparse) part.apply();
}

}  // namespace rt::downpour
