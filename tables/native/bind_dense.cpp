#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "shm/native/bindings.hpp"
#include "tables/native/dense.hpp"
#include "tables/native/table.hpp"

using namespace rt;
using namespace nb::literals;

RT_BINDINGS(module) {
  using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
  module.def(
      "step_dense",
      [](const std::string& rule, const std::vector<double>& constants, std::array<float, 5> limits, double lr,
         double number, size_t rows, Floats weights, Floats grads, Floats slots) {
        const DenseStep work{rule_number(rule),
                             constants.data(),
                             std::bit_cast<rules::Limits>(limits),
                             lr,
                             number,
                             rows,
                             weights.size() / rows,
                             weights.data(),
                             grads.data(),
                             slots.data()};
        const WithoutGil unlocked;
        RT_DISPATCH(step_dense)(work);
      },
      "rule"_a, "constants"_a, "limits"_a, "lr"_a, "number"_a, "rows"_a, "weights"_a.noconvert(), "grads"_a.noconvert(),
      "slots"_a.noconvert());
}
