#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "shm/native/bindings.hpp"
#include "tables/native/rules.hpp"

using namespace rt;
using namespace nb::literals;

namespace {

using Matrix = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Slots = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// `slots` holds one number a row, or else each slot of the whole matrix in turn.
template <class Rule>
void step_matrix(const Rule shared, const rules::Limits limits, const Matrix& weights, const Matrix& grads,
                 const Slots& slots) {
  const size_t rows = weights.shape(0), width = weights.shape(1), count = rows * width;
  if (grads.size() != count || slots.size() != (Rule::kRowwise ? rows : Rule::kSlots * count)) {
    throw nb::value_error("the gradients and slots do not match the weights");
  }
  float *w = weights.data(), *g = grads.data(), *all_slots = slots.data();
  const WithoutGil unlocked;
  for (size_t row = 0; row < rows; ++row) {
    const size_t begin = row * width, end = begin + width;
    Rule rule = shared;
    if constexpr (Rule::kRowwise) {
      double squares = 0;
      for (size_t i = begin; i < end; ++i) squares += limits.clipped(g[i]) * limits.clipped(g[i]);
      rule.begin_row(squares / width, all_slots[row]);
    }
    for (size_t i = begin; i < end; ++i) {
      float weight = w[i], state[Rule::kSlots + 1];
      for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot] = all_slots[slot * count + i];
      limits.step(rule, weight, limits.clipped(g[i]), state);
      for (int slot = 0; slot < Rule::kSlots; ++slot) all_slots[slot * count + i] = state[slot];
      w[i] = weight;
    }
  }
}

void step_dense(std::string_view rule, const std::vector<double>& constants, std::array<float, 5> bounds, double lr,
                double number, Matrix weights, Matrix grads, Slots slots) {
  const rules::Limits limits{bounds[0], bounds[1], bounds[2], bounds[3], bounds[4]};
#define RT_STEP_IF_NAMED(Rule) \
  if (rule == #Rule) return step_matrix(rules::Rule(constants.data(), lr, number), limits, weights, grads, slots);
  RT_RULES(RT_STEP_IF_NAMED)
  throw nb::value_error("no rule has that name");
}

}  // namespace

RT_BINDINGS(module) {
  module.def("step_dense", step_dense, "rule"_a, "constants"_a, "limits"_a, "lr"_a, "number"_a, "weights"_a.noconvert(),
             "grads"_a.noconvert(), "slots"_a.noconvert());
}
