// poseidon._native: the C++ API for the package's own use. The build generates its stub.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <poseidon/poseidon.h>
#include <xxhash.h>

#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/process_session.h"
#include "runtime/progress/liveness.h"
#include "runtime/step/adapter.h"

namespace poseidon::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

std::vector<std::uint64_t> gpu_checksums(Session& session, const std::vector<ConstPlacedArray>& arrays, int gpu,
                                         StreamHandle stream) {
  std::vector<ConstTensor> tensors;
  for (const ConstPlacedArray& array : arrays) tensors.push_back(view_of(array, stream));
  return Adapter::checksums(session, {.index = gpu, .stream = stream_at(stream)}, tensors);
}

void empty_torchs_cache() noexcept {
  const nb::gil_scoped_acquire acquire;
  try {
    nb::module_::import_("torch.cuda").attr("empty_cache")();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("torch.cuda.empty_cache");
  }
}

void open_gpus(Session& session, int gpu) {
  Adapter::open_gpus(session, {.index = gpu});
  close_before_cuda_ends(session);
}

std::vector<std::string> allgather_text(Session& session, const std::string& call, const std::string& text) {
  std::vector<std::string> texts;
  for (const ByteString& bytes : Adapter::allgather(session, call, bytes_of(text))) texts.emplace_back(text_of(bytes));
  return texts;
}

void bind_collectives(nb::class_<Session>& session) {
  const auto allreduce = [](Session& self, const Array& values, Reduction how) {
    self.allreduce(view_of(values), how);
  };
  const auto broadcast = [](Session& self, const Array& values, int root) { self.broadcast(view_of(values), root); };
  const auto allgather = [](Session& self, const ConstArray& mine, const Array& all) {
    self.allgather(view_of(mine), view_of(all));
  };
  session.def("allreduce", allreduce, "values"_a.noconvert(), "reduction"_a, MayWait())
      .def("broadcast", broadcast, "values"_a.noconvert(), "root"_a, MayWait())
      .def("allgather", allgather, "mine"_a.noconvert(), "everyones"_a.noconvert(), MayWait())
      .def("allgather_text", &allgather_text, MayWait())
      .def("require_equal", &Session::require_equal, MayWait())
      .def("barrier", &Session::barrier, MayWait());
}

void bind_session(nb::module_& module) {
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::sum)
      .value("mean", Reduction::mean)
      .value("min", Reduction::min)
      .value("max", Reduction::max);
  nb::class_<Session> session(module, "Session");
  session.def_prop_ro("is_server", &Session::is_server)
      .def_prop_ro("rank", &Session::rank)
      .def_prop_ro("size", &Session::size)
      .def_prop_ro("local_rank", &Session::local_rank)
      .def_prop_ro("local_size", &Session::local_size)
      .def_prop_ro("server_count", &Session::server_count)
      .def_prop_ro("is_asynchronous", &Session::is_asynchronous)
      .def_prop_ro("compresses", &Session::compresses)
      .def_prop_ro("compression", &Session::compression)
      .def_prop_ro("exchanges_updates", &Session::exchanges_updates)
      .def_prop_ro("should_stop", &Session::should_stop)
      .def_prop_ro("is_traced", &Adapter::is_traced)
      .def_prop_ro("forces_factors", &Adapter::forces_factors)
      .def("worker_name", &Adapter::worker_name, "worker"_a)
      .def("open_gpus", &open_gpus, "gpu"_a, MayWait())
      .def("gpu_checksums", &gpu_checksums, "arrays"_a.noconvert(), "gpu"_a, "stream"_a.none(), MayWait())
      .def("allow_late_finish", &Adapter::allow_late_finish)
      .def("fail", &Adapter::fail, MayWait())
      .def("close", [](Session& self) {
        if (uses_mpi4py()) Adapter::share_mpi();
        const WithoutGil without_gil;
        self.close();
      });
  bind_collectives(session);
  bind_buffers(module);
  bind_replica(module, session);
  bind_store(module, session);
  bind_updates(module, session);
  module.def("open_session", &open_session, "settings"_a, nb::rv_policy::reference);
  module.def("empty_torchs_cache_when_full", [] { Adapter::when_gpu_is_full(empty_torchs_cache); });
  module.def("watch_ctrl_c", &watch_ctrl_c);
  module.def("intercept_stop_signal", &Adapter::intercept_stop_signal, "signal"_a);
  module.def("stop_answering_signals", &stop_answering_signals);
}

std::uint64_t checksum(const ConstArray& values) { return XXH3_64bits(values.data(), values.nbytes()); }

}  // namespace
}  // namespace poseidon::python

NB_MODULE(_native, module) {
  using namespace poseidon::python;
  nb::set_leak_warnings(false);  // Autograd's hooks can keep a model until after the interpreter has ended.
  module.attr("version") = POSEIDON_VERSION;
  const nb::exception<poseidon::Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<poseidon::JobFailed> job_failed(module, "JobFailed", error);
  const nb::exception<poseidon::WorkerFinished> worker_finished(module, "WorkerFinished", job_failed);
  bind_session(module);
  bind_checkpoints(module);
  nb::register_exception_translator(raise_interrupt);  // The last one is asked first.
  module.def("checksum", &checksum, "values"_a.noconvert(), nb::call_guard<nb::gil_scoped_release>());
}
