// The ring: a reduce-scatter and then an allgather, in which a rank only ever hears from its left neighbour.
//
// The array goes round in laps of one piece per rank. At hop h of a lap, rank r handles piece r - h - 1. In the first
// `size` hops it adds its own values to its neighbour's partial result, and in the rest it passes a finished piece on.
// A rank has four slots for what it passes on, so it can be three hops ahead of its reader.
#include <algorithm>
#include <vector>

#include "collectives/native/algorithms.hpp"

namespace rt::collectives {

void ring_allreduce(Communicator& group, const Strided& in, const Strided& out, Reduction reduction) {
  const int rank = group.rank(), size = group.size(), left = (rank + size - 1) % size;
  const size_t item = item_bytes(reduction.dtype), count = in.bytes() / item;
  const size_t piece = group.slot_bytes() / partial_bytes(reduction.dtype);
  std::vector<std::byte> spare(in.contiguous() ? 0 : piece * item);

  for (size_t first = 0; first < count; first += piece * size) {
    const size_t lap = std::min(piece * size, count - first);
    for (int hop = 0; hop < 2 * size - 1; ++hop) {
      const size_t index = (rank + 2 * size - hop - 1) % size;
      const size_t begin = first + lap * index / size, end = first + lap * (index + 1) / size;
      const size_t offset = begin * item, bytes = (end - begin) * item;

      group.begin_hop();
      const std::byte* received = group.last_slot(left);
      std::byte* slot = group.next_slot();
      if (hop < size) {
        const std::byte* own = in.view(offset, bytes, spare.data());
        const bool finishes = hop == size - 1;
        fold({.dtype = reduction.dtype,
              .op = reduction.op,
              .ranks = size,
              .count = end - begin,
              .sources = &own,
              .source_count = 1,
              .targets = &slot,
              .target_count = 1,
              .partial = hop == 0 ? nullptr : received,
              .next_partial = finishes ? nullptr : slot});
        if (finishes) out.write(offset, bytes, slot);
      } else {
        if (hop < 2 * size - 2) std::memcpy(slot, received, bytes);
        out.write(offset, bytes, received);
      }
      group.end_hop();
    }
  }
  group.step();  // the next call must not reuse slots that are still being read
}

}  // namespace rt::collectives
