#include "tables/native/dense.hpp"

#include "tables/native/simd.hpp"

namespace rt::RT_ISA {
namespace {

// `work` is a copy, so the compiler knows that the stores leave it alone.
template <class Rule>
void step_matrix(const DenseStep work) {
  const Rule shared(work.constants, work.lr, work.number);
  const size_t total = work.rows * work.width, width = Rule::kRowwise ? work.width : total;
  for (size_t first = 0; first < total; first += width) {
    const auto gradient = [&](size_t at, size_t count)
                              RT_LAMBDA { return work.limits.clipped(Vec::load(work.grads + first + at, count)); };
    Rule rule = shared;
    if constexpr (Rule::kRowwise) {
      Sum16 squares;
      for_vectors(width, [&](size_t at, size_t count) RT_LAMBDA {
        const Vec g = gradient(at, count).first(count);
        squares.add(at, g * g);
      });
      rule.begin_row(squares.total() / width, work.slots[first / width]);
    }
    for_vectors(width, [&](size_t at, size_t count) RT_LAMBDA {
      Vec w = Vec::load(work.weights + first + at, count), state[Rule::kSlots + 1];
      for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot] = Vec::load(work.slots + slot * total + at, count);
      work.limits.step(rule, w, gradient(at, count), state);
      w.store(work.weights + first + at, count);
      for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot].store(work.slots + slot * total + at, count);
    });
  }
}

}  // namespace

void step_dense(const DenseStep& work) {
#define RT_STEP_MATRIX(Rule) step_matrix<rules::Rule>,
  static constexpr void (*by_rule[])(DenseStep) = {RT_RULES(RT_STEP_MATRIX)};
  by_rule[work.rule](work);
}

}  // namespace rt::RT_ISA
