#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <poseidon/checkpoint.h>

#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/process_session.h"
#include "runtime/step/adapter.h"

namespace poseidon::python {
namespace {

using NamedArrays = std::map<std::string, ConstArray>;
using Texts = std::map<std::string, std::string>;

NamedTensors views_of(const NamedArrays& arrays) {
  NamedTensors tensors;
  for (const auto& [name, array] : arrays) tensors[name] = view_of(array);
  return tensors;
}

nanobind::dict copies_of(const NamedTensors& tensors) {
  nanobind::dict copies;
  for (const auto& [name, tensor] : tensors) {
    copies[nanobind::cast(name)] = nanobind::bytearray(tensor.data, tensor.size_bytes());
  }
  return copies;
}

std::optional<Checkpoint> resume(CheckpointFolder& folder, const NamedArrays& model,
                                 const std::set<std::string>& buffers) {
  return folder.resume(views_of(model), buffers);
}

template <void (CheckpointFolder::*method)(const Checkpoint&, Writing)>
void save(CheckpointFolder& folder, std::int64_t step, const NamedArrays& model, const NamedArrays& state,
          const Texts& notes, bool waits) {
  (folder.*method)({step, views_of(model), views_of(state), notes}, waits ? Writing::at_once : Writing::in_background);
}

template <class Part>
nanobind::class_<Part> bind_part(nanobind::module_& module, const char* name) {
  return nanobind::class_<Part>(module, name)
      .def("model", [](const Part& part) { return copies_of(part.model); })
      .def("state", [](const Part& part) { return copies_of(part.state); })
      .def_ro("notes", &Part::notes);
}

}  // namespace

void bind_checkpoints(nanobind::module_& module) {
  using namespace nanobind::literals;
  const nanobind::exception<SaveFailed> save_failed(module, "SaveFailed", module.attr("Error"));
  bind_part<Checkpoint::Difference>(module, "Difference");
  bind_part<Checkpoint>(module, "Saved")
      .def_ro("step", &Checkpoint::step)
      .def_ro("is_own", &Checkpoint::is_own)
      .def_ro("differences", &Checkpoint::differences);
  nanobind::class_<CheckpointFolder>(module, "CheckpointFolder")
      .def(nanobind::init<Session&, std::string, Texts, std::int64_t>(), "session"_a, "path"_a, "facts"_a, "keep"_a)
      .def("resume", &resume, "model"_a.noconvert(), "buffers"_a, MayWait())
      .def("save", &save<&CheckpointFolder::save>, "step"_a, "model"_a.noconvert(), "state"_a.noconvert(), "notes"_a,
           "waits"_a, MayWait())
      .def("save_together", &save<&CheckpointFolder::save_together>, "step"_a, "model"_a.noconvert(),
           "state"_a.noconvert(), "notes"_a, "waits"_a, MayWait())
      .def("reserve", &CheckpointFolder::reserve, "size_bytes"_a, MayWait())
      .def("wait", &CheckpointFolder::wait, MayWait());
  module.def("declare_resumable", &Adapter::declare_resumable);
  module.def("note_saved", &Adapter::note_saved, "step"_a);
  module.def("stop_can_wait", &Adapter::stop_can_wait);
  module.def("forbid_resize", &Adapter::forbid_resize, "cause"_a);
}

}  // namespace poseidon::python
