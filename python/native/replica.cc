// runtime/step/ for Python. poseidon/_replica.py derives from `Replica`, and has the methods that are called here.
#include "runtime/step/replica.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/process_session.h"
#include "runtime/step/step.h"

namespace poseidon::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

std::vector<Fingerprint> fingerprints_in(const nb::dict& fingerprints) {
  std::vector<Fingerprint> result;
  for (const auto& [name, fingerprint] : fingerprints) {
    result.push_back(
        {nb::cast<std::string>(name), nb::cast<std::string>(fingerprint[0]), nb::cast<std::uint64_t>(fingerprint[1])});
  }
  return result;
}

/// Keeps each part's memory alive for as long as the runtime uses it.
class BoundReplica final : public Replica {
 public:
  /// A parameter's key, name, type, shape, kind of factors, why it may have none, and whether it stays exact.
  using Declaration = std::tuple<Key, std::string, std::string, Shape, FactorKind, std::string, bool>;
  using FactorArrays = std::vector<std::pair<ConstPlacedArray, ConstPlacedArray>>;

  explicit BoundReplica(Session& session) : Replica(session), session_(session) {}
  ~BoundReplica() override { destroy_without_gil(take_model()); }

  void declare(const std::vector<Declaration>& declarations) {
    std::vector<std::pair<Key, Parameter>> parameters;
    for (const auto& [key, name, dtype, shape, factors, why_no_factors, stays_exact] : declarations) {
      parameters.push_back({key, {name, {nullptr, dtype_named(dtype), shape}, factors, 0, why_no_factors}});
      parameters.back().second.stays_exact = stays_exact;
    }
    set_parameters(parameters);
  }

  void add_input(Key key, const ConstPlacedArray& input, StreamHandle stream) {
    push_input(key, view_of(input, stream), stream_at(stream));
  }

  /// `tensor` lies at `address`, contiguous and in the declared form. It comes that way since DLPack would take longer
  /// than all else that a small parameter needs.
  void add_dense(Key key, nb::object tensor, std::uintptr_t address, bool has_dense, FactorArrays factors,
                 bool allow_tf32, StreamHandle stream) {
    Part part{{form_of(key), has_dense, {}, allow_tf32}};
    part.gradient.buffer.data = reinterpret_cast<void*>(address);
    add_part(std::move(part), {key, std::move(tensor), std::move(factors)}, stream);
  }

  void add_rows(Key key, int sparse_dims, ConstPlacedArray places, ConstPlacedArray values, StreamHandle stream) {
    add_part({{{}, /*has_dense=*/false}, sparse_dims}, {key, {}, {{std::move(places), std::move(values)}}}, stream);
  }

  void copy_rows(Key key, int sparse_dims, const PlacedArray& places, const PlacedArray& values, StreamHandle stream) {
    read_rows(key, sparse_dims, view_of(places, stream), view_of(values, stream), stream_at(stream));
  }

 private:
  struct Memory {
    Key key = 0;
    nb::object tensor;  ///< Owns the buffer.
    FactorArrays factors;
  };

  void add_part(Part part, Memory memory, StreamHandle stream) {
    for (const auto& [x, dy] : memory.factors)
      part.gradient.factors.push_back({view_of(x, stream), view_of(dy, stream)});
    const std::size_t ticket = part.ticket = in_use_.size();
    const Key key = in_use_.emplace_back(std::move(memory)).key;
    const auto leaves = [&] {
      const WithoutGil without_gil;
      return add(key, std::move(part), stream_at(stream));
    };
    if (leaves()) in_use_[ticket].factors.clear();
  }

  [[nodiscard]] nb::list buffers_with(const std::vector<std::size_t>& tickets) const {
    nb::list means;
    for (const std::size_t ticket : tickets) means.append(nb::make_tuple(in_use_[ticket].key, in_use_[ticket].tensor));
    return means;
  }

  template <class Result = void>
  Result call(const char* method, const auto&... arguments) {
    const nb::gil_scoped_acquire acquire;
    const nb::object result = nb::find(this).attr(method)(arguments...);
    if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
  }

  Summary summarise(bool takes_part) override {
    using Fields = std::tuple<std::map<Key, std::uint64_t>, bool, std::int64_t, std::string, StreamHandle>;
    auto [common, starts_step, sample, note, stream] = call<Fields>("summarise", takes_part);
    return {std::move(common), starts_step, sample, std::move(note), stream_at(stream)};
  }
  std::optional<std::string> check(const std::vector<std::string>& notes, const std::vector<int>& trainers) override {
    return call<std::optional<std::string>>("check", notes, trainers);
  }
  void add_parts(const std::vector<Key>& keys, bool are_common) override { call("add_parts", keys, are_common); }
  std::optional<int> gpu_of(const std::vector<Key>& keys) override {
    return gpu_ = call<std::optional<int>>("gpu_of", keys);
  }
  void follow_plan(const Schemes& schemes) override {
    if (gpu_) close_before_cuda_ends(session_);
    call("follow_plan", schemes);
  }
  void receive_rows(Key key, int sparse_dims, std::int64_t count) override {
    call("receive_rows", key, sparse_dims, count);
  }
  void receive_whole(const std::vector<std::size_t>& tickets) override {
    const nb::gil_scoped_acquire acquire;
    call("receive_whole", buffers_with(tickets));
  }
  void receive(const std::vector<std::size_t>& tickets) override {
    const nb::gil_scoped_acquire acquire;
    const nb::list means = buffers_with(tickets);
    in_use_.clear();
    call("receive", means);
  }
  std::pair<std::vector<Fingerprint>, std::set<std::string>> fingerprints() override {
    const nb::gil_scoped_acquire acquire;
    return {fingerprints_in(call<nb::dict>("fingerprints")), call<std::set<std::string>>("written_since_update")};
  }
  void copy_from_chief(const std::vector<std::string>& names) override { call("copy_from_chief", names); }
  void warn(const std::string& text) override { call("warn", text); }

  Session& session_;
  std::optional<int> gpu_;
  std::vector<Memory> in_use_;  ///< By ticket.
};

auto answer(Session& session, const std::string& call, int stage, const std::string& note,
            const std::vector<int>& models, std::optional<std::int64_t> samples, bool has_raised, bool counts_when_idle,
            bool allows_updates, const std::function<BoundReplica*(int)>& find) {
  const Answer mine{stage, note, models, samples, has_raised, counts_when_idle, allows_updates};
  const RollCall result = answer_roll_call(session, call, mine, std::cref(find));
  return std::tuple(result.stages, result.notes, result.models, result.refusal);
}

}  // namespace

void bind_replica(nb::module_& module, nb::class_<Session>& session) {
  nb::enum_<FactorKind>(module, "FactorKind")
      .value("none", FactorKind::none)
      .value("linear", FactorKind::linear)
      .value("embedding", FactorKind::embedding)
      .value("tied", FactorKind::tied);
  const auto stream = "stream"_a.none();
  // `check_weights` counts a step, for a model whose Summary never says that one starts.
  nb::class_<BoundReplica>(module, "Replica")
      .def(nb::init<Session&>())
      .def("declare", &BoundReplica::declare)
      .def("set_samples", &BoundReplica::set_samples, MayWait())
      .def("drop_plan", &BoundReplica::drop_plan, MayWait())
      .def("count_rows", &BoundReplica::count_rows)
      .def("expect_factors", [](BoundReplica& self, Replica::Key key, const std::string& dtype,
                                bool allow_tf32) { self.expect_factors(key, dtype_named(dtype), allow_tf32); })
      .def_prop_ro("native_buffers", [](BoundReplica& self) { return self.buffers(); })
      .def("add_input", &BoundReplica::add_input, "key"_a, "input"_a.noconvert(), stream, MayWait())
      .def("add_dense", &BoundReplica::add_dense, "key"_a, "tensor"_a, "address"_a, "has_dense"_a,
           "factors"_a.noconvert(), "allow_tf32"_a, stream)
      .def("add_rows", &BoundReplica::add_rows, "key"_a, "sparse_dims"_a, "places"_a.noconvert(),
           "values"_a.noconvert(), stream)
      .def("copy_rows", &BoundReplica::copy_rows, "key"_a, "sparse_dims"_a, "places"_a.noconvert(),
           "values"_a.noconvert(), stream, MayWait())
      .def("bytes_sent", &BoundReplica::bytes_sent, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("steps", [](BoundReplica& self) { return self.replica_check().step(); })
      .def_prop_ro("checks_next", [](BoundReplica& self) { return self.replica_check().is_next(); })
      .def("note_weights",
           [](BoundReplica& self, const nb::dict& each) { self.replica_check().note_update(fingerprints_in(each)); })
      .def(
          "check_weights", [](BoundReplica& self) { self.check_weights(false); }, MayWait());
  session.def("answer_roll_call", &answer, "call"_a, "stage"_a, "note"_a, "models"_a, "samples"_a.none(),
              "has_raised"_a, "counts_when_idle"_a, "allows_updates"_a, "find"_a, MayWait());
}

}  // namespace poseidon::python
