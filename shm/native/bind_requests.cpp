#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "shm/native/bindings.hpp"
#include "shm/native/lane.hpp"

using namespace rt;

RT_BINDINGS(module) {
  const nb::call_guard<WithoutGil> without_gil;

  nb::class_<Ledger>(module, "Ledger")
      .def(nb::init<std::shared_ptr<Mapping>, size_t, std::shared_ptr<Roster>, size_t>())
      .def_static("bytes", Ledger::bytes)
      .def("slot_of", &Ledger::slot_of)
      .def("open", &Ledger::open)
      .def("withdraw", &Ledger::withdraw)
      .def("withdrawn", &Ledger::withdrawn)
      .def("collect", &Ledger::collect)
      .def("close", &Ledger::close)
      .def("collected", &Ledger::collected)
      .def("depend_on", &Ledger::depend_on)
      .def("executor_gone", &Ledger::executor_gone)
      .def(
          "wait_beyond",
          [](Ledger& self, uint64_t collected, double seconds) {
            Deadline deadline(seconds);
            return self.wait_beyond(collected, deadline);
          },
          without_gil);

  nb::class_<Lane>(module, "Lane")
      .def(nb::init<size_t>())
      .def_prop_ro("ledger", &Lane::ledger)
      .def("post", &Lane::post, without_gil)
      .def("conclude", &Lane::conclude)
      .def("stop", &Lane::stop, without_gil);
}
