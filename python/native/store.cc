#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/process_session.h"
#include "runtime/step/adapter.h"

namespace poseidon::python {
namespace {

class BoundStore {
 public:
  explicit BoundStore(Store store) : store_(std::make_unique<Store>(std::move(store))) {}
  ~BoundStore() { destroy_without_gil(std::move(store_)); }

  void exchange(const std::vector<ConstArray>& updated, const std::vector<Array>& fresh) {
    for (std::size_t index = 0; index < updated.size(); ++index) store_->push(index, view_of(updated[index]));
    pull(fresh);
  }

  void finish(const std::vector<Array>& fresh) {
    store_->finish();
    pull(fresh);
  }

 private:
  void pull(const std::vector<Array>& fresh) {
    for (std::size_t index = 0; index < fresh.size(); ++index) store_->pull(index, view_of(fresh[index]));
  }

  std::unique_ptr<Store> store_;
};

BoundStore* add_store(Session& session, const std::vector<std::pair<std::string, Array>>& weights) {
  std::vector<Parameter> parameters;
  for (const auto& [name, array] : weights) parameters.push_back({name, view_of(array)});
  return new BoundStore(session.add_store(parameters));
}

}  // namespace

void bind_store(nanobind::module_& module, nanobind::class_<Session>& session) {
  using namespace nanobind::literals;
  nanobind::class_<BoundStore>(module, "Store")
      .def("exchange", &BoundStore::exchange, "updated"_a.noconvert(), "fresh"_a.noconvert(), MayWait())
      .def("finish", &BoundStore::finish, "fresh"_a.noconvert(), MayWait());
  session.def("add_store", &add_store, "weights"_a.noconvert(), MayWait());
  session.def("claim_step", &Adapter::claim_step, "counter"_a, "limit"_a.none(), MayWait());
}

}  // namespace poseidon::python
