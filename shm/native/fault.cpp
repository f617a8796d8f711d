#include "shm/native/fault.hpp"

#include <cerrno>

namespace rt {

Fault::Fault(const char* name, std::initializer_list<Fact> facts) : name(name), facts(facts) {}
Fault::~Fault() = default;

void throw_errno(const char* call) {
  const int code = errno;
  throw Fault("system_call", {{"code", code}, {"call", call}});
}

}  // namespace rt
