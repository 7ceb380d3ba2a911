// runtime/updates/ for Python. Tensors come as their addresses, since there may be thousands, several times a step.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/process_session.h"
#include "runtime/step/adapter.h"
#include "runtime/updates/exchange.h"

namespace poseidon::python {
namespace {

/// One for each tensor. With 0, a call passes that tensor by.
using Addresses = std::vector<std::uintptr_t>;
/// A name, a type, a shape and an address.
using TensorDeclaration = std::tuple<std::string, std::string, Shape, std::uintptr_t>;

std::vector<void*> places_at(const Addresses& addresses) {
  std::vector<void*> places;
  for (const std::uintptr_t address : addresses) places.push_back(reinterpret_cast<void*>(address));
  return places;
}

template <void (UpdateExchange::*method)(std::size_t, void*)>
void for_each_tensor(UpdateExchange& exchange, const Addresses& addresses) {
  for (std::size_t index = 0; void* const place : places_at(addresses)) {
    if (place != nullptr) (exchange.*method)(index, place);
    ++index;
  }
}

void note_updates(UpdateExchange& exchange, const Addresses& addresses, const std::vector<double>& forgettings) {
  for (std::size_t index = 0; void* const place : places_at(addresses)) {
    if (place != nullptr) exchange.note_update(index, place, forgettings.at(index));
    ++index;
  }
}

UpdateExchange* exchange_updates(Session& session, const std::vector<TensorDeclaration>& declarations) {
  std::vector<std::pair<std::string, Tensor>> tensors;
  for (const auto& [name, dtype, shape, address] : declarations) {
    tensors.emplace_back(name, Tensor(reinterpret_cast<void*>(address), dtype_named(dtype), shape));
  }
  return new UpdateExchange(Adapter::share_job(session), tensors);
}

}  // namespace

void bind_updates(nanobind::module_& module, nanobind::class_<Session>& session) {
  const auto end_step = [](UpdateExchange& self, const Addresses& addresses, std::int64_t samples) {
    return self.end_step(places_at(addresses), samples);
  };
  const auto finish = [](UpdateExchange& self, const Addresses& addresses) { self.finish(places_at(addresses)); };
  nanobind::class_<UpdateExchange>(module, "UpdateExchange")
      .def("note_writes", &for_each_tensor<&UpdateExchange::note_writes>, MayWait())
      .def("note_updates", &note_updates, MayWait())
      .def("write", &for_each_tensor<&UpdateExchange::write>, MayWait())
      .def("show", &for_each_tensor<&UpdateExchange::show>, MayWait())
      .def("end_step", end_step, MayWait())
      .def("set_samples", &UpdateExchange::set_samples)
      .def_prop_ro("may_settle", &UpdateExchange::may_settle)
      .def("send", &UpdateExchange::send, MayWait())
      .def("finish", finish, MayWait())
      .def("bytes_sent", &UpdateExchange::bytes_sent);
  session.def("exchange_updates", &exchange_updates, MayWait());
}

}  // namespace poseidon::python
