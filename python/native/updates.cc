// runtime/updates/ for Python. Tensors come as their addresses, since there may be thousands, several times a step.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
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

/// An address for each tensor, and the stream that has last used those on a GPU. With 0, a call passes a tensor by.
using Addresses = std::pair<std::vector<std::uintptr_t>, StreamHandle>;
/// A name, a type and a shape.
using TensorDeclaration = std::tuple<std::string, std::string, Shape>;

std::vector<UpdateExchange::Place> places_at(UpdateExchange& exchange, const Addresses& addresses) {
  if (addresses.second) exchange.follow(stream_at(addresses.second));
  std::vector<UpdateExchange::Place> places;
  for (std::size_t index = 0; const std::uintptr_t address : addresses.first) {
    if (address != 0) places.push_back({index, reinterpret_cast<void*>(address)});
    ++index;
  }
  return places;
}

template <auto method>
auto at_addresses(UpdateExchange& exchange, const Addresses& addresses) {
  return (exchange.*method)(places_at(exchange, addresses));
}

/// For each tensor, the two numbers of an `Adaptation`.
void note_updates(UpdateExchange& exchange, const Addresses& addresses,
                  const std::vector<std::pair<double, double>>& adaptations) {
  const std::vector<UpdateExchange::Place> places = places_at(exchange, addresses);
  std::vector<Adaptation> wanted;
  for (const UpdateExchange::Place place : places) {
    wanted.push_back({adaptations.at(place.member).first, adaptations.at(place.member).second});
  }
  exchange.note_updates(places, wanted);
}

UpdateExchange* exchange_updates(Session& session, const std::vector<TensorDeclaration>& declarations,
                                 const Addresses& addresses, std::optional<int> gpu) {
  std::vector<std::pair<std::string, Tensor>> tensors;
  for (const auto& [name, dtype, shape] : declarations) {
    void* const data = reinterpret_cast<void*>(addresses.first.at(tensors.size()));
    tensors.emplace_back(name, Tensor(data, dtype_named(dtype), shape));
  }
  const auto place = gpu ? std::optional(Gpu{.index = *gpu, .stream = stream_at(addresses.second)}) : std::nullopt;
  return new UpdateExchange(Adapter::share_job(session), tensors, place);
}

}  // namespace

void bind_updates(nanobind::module_& module, nanobind::class_<Session>& session) {
  using nanobind::arg;
  const auto end_step = [](UpdateExchange& self, const Addresses& addresses, std::int64_t samples) {
    return self.end_step(places_at(self, addresses), samples);
  };
  nanobind::class_<UpdateExchange>(module, "UpdateExchange")
      .def("note_writes", &at_addresses<&UpdateExchange::note_writes>, MayWait())
      .def("note_updates", &note_updates, MayWait())
      .def("write", &at_addresses<&UpdateExchange::write>, MayWait())
      .def("show", &at_addresses<&UpdateExchange::show>, MayWait())
      .def("end_step", end_step, MayWait())
      .def("set_samples", &UpdateExchange::set_samples)
      .def_prop_ro("may_settle", &UpdateExchange::may_settle)
      .def("send", &UpdateExchange::send, MayWait())
      .def("finish", &at_addresses<&UpdateExchange::finish>, MayWait())
      .def("bytes_sent", &UpdateExchange::bytes_sent);
  session.def("exchange_updates", &exchange_updates, arg("tensors"), arg("addresses"), arg("gpu").none(), MayWait());
}

}  // namespace poseidon::python
