#pragma once

#include <functional>

namespace rt {

// Work for a Lane. It runs without the GIL, so it captures raw pointers and shared_ptrs, never nb::objects.
struct Task {
  std::function<void()> run;
};

}  // namespace rt
