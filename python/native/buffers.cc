// runtime/step/shared_buffers.h for Python. Whoever declares the buffers keeps their memory alive.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/process_session.h"
#include "runtime/step/shared_buffers.h"

namespace poseidon::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

/// A buffer's name, form and bytes, and the GPU that it is on.
using BufferDeclaration = std::tuple<std::string, std::string, PlacedArray, std::optional<int>>;

/// A forked child may evaluate a model on the host, for which nothing waits.
struct WithoutGilUnlessForked {
  WithoutGilUnlessForked() {
    if (is_sessions_process()) without_gil.emplace();
  }
  std::optional<WithoutGil> without_gil;
};

void declare_buffers(SharedBuffers& self, const std::vector<BufferDeclaration>& declarations) {
  std::vector<SharedBuffers::Entry> entries;
  entries.reserve(declarations.size());
  for (const auto& [name, form, array, gpu] : declarations) {
    const Tensor bytes = view_of(array, gpu ? StreamHandle(0) : std::nullopt);
    entries.push_back({name, form, {static_cast<std::byte*>(bytes.data), bytes.size_bytes()}, gpu});
  }
  self.declare(std::move(entries));
}

void keep_buffers(SharedBuffers& self, int root) {
  self.start_keeping(root);
  self.finish_keeping();
}

auto fingerprints_of(const SharedBuffers& self) {
  std::map<std::string, std::pair<std::string, std::uint64_t>> result;
  for (const auto& [name, form, checksum] : self.fingerprints()) result[name] = {form, checksum};
  return result;
}

}  // namespace

void bind_buffers(nb::module_& module) {
  const auto sum = [](SharedBuffers& self, StreamHandle stream) { self.sum(stream_at(stream)); };
  const auto take_kept = [](SharedBuffers& self, StreamHandle stream) { return self.take_kept(stream_at(stream)); };
  nb::class_<SharedBuffers>(module, "SharedBuffers")
      .def("declare", &declare_buffers, "declarations"_a, nb::call_guard<WithoutGilUnlessForked>())
      .def("sum", sum, "stream"_a.none(), MayWait())
      .def("keep", &keep_buffers, "root"_a, MayWait())
      .def("kept", &SharedBuffers::kept)
      .def("take_kept", take_kept, "stream"_a.none(), nb::call_guard<WithoutGilUnlessForked>())
      .def("fingerprints", &fingerprints_of)
      .def("checksum", &SharedBuffers::checksum);
}

}  // namespace poseidon::python
