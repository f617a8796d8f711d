// The one exception of the native code. It carries facts; Python words them (shm/errors.py).
#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace rt {

struct Fact {
  template <std::signed_integral T>
  Fact(const char* key, T number) : key(key), value(int64_t{number}) {}
  template <std::unsigned_integral T>
  Fact(const char* key, T number) : key(key), value(uint64_t{number}) {}
  Fact(const char* key, double number) : key(key), value(number) {}
  Fact(const char* key, std::string text) : key(key), value(std::move(text)) {}
  Fact(const char* key, std::vector<int64_t> numbers) : key(key), value(std::move(numbers)) {}

  const char* key;
  std::variant<int64_t, uint64_t, double, std::string, std::vector<int64_t>> value;
};

// `throw Fault("peer_died", {{"rank", 3}})` raises what the function under `@explains("peer_died")` returns for rank=3.
struct Fault : std::exception {
  explicit Fault(const char* name, std::initializer_list<Fact> facts = {});
  ~Fault() override;
  const char* what() const noexcept override { return name; }

  const char* name;
  std::vector<Fact> facts;
};

// Throws the fault of a failed system call, from errno.
[[noreturn]] void throw_errno(const char* call);

}  // namespace rt
