// The optimizers' rules, applied to every row of a private matrix.
#pragma once

#include <cstddef>

#include "shm/native/isa.hpp"
#include "tables/native/rules.hpp"

namespace rt {

struct DenseStep {
  int rule;  // its place in RT_RULES
  const double* constants;
  rules::Limits limits;
  double lr, number;
  size_t rows, width;
  float* weights;
  const float* grads;
  float* slots;  // one number a row, or else each slot of the whole matrix in turn
};

RT_PER_ISA(void step_dense(const DenseStep& work);)

}  // namespace rt
