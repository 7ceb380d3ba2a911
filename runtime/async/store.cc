// Makes a `Store`, and checks the caller's calls.
#include <fmt/core.h>
#include <poseidon/store.h>

#include <algorithm>

#include "core/math/tensor_view.h"
#include "runtime/async/store_kind.h"
#include "runtime/job/agreement.h"
#include "runtime/job/session_state.h"

namespace poseidon {

class __attribute__((visibility("hidden"))) Store::State {
 public:
  State(std::shared_ptr<Job> job, std::span<const Layer> layers, std::unique_ptr<StoreKind> kind)
      : job_(std::move(job)), kind_(std::move(kind)) {
    for (const Layer& layer : layers) turns_.push_back({layer});
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    if (pushes_in_step_ == 0) return;
    job_->engine().fail(Liveness::Fault::unexplained, "it ended with only some of a step's parameters pushed");
  }

  void push(std::size_t index, const ConstTensor& weights) {
    Turn& turn = checked(index, weights);
    if (turn.is_pushed) throw Error(fmt::format("'{}' has already been pushed in this step", turn.layer.name));
    if (pushes_in_step_ == 0) {
      if (const auto due = std::ranges::find(turns_, true, &Turn::awaits_pull); due != turns_.end()) {
        throw Error(fmt::format("'{}' must be pulled before the next step's first push", due->layer.name));
      }
      kind_->begin_step();
    }
    kind_->push(index, weights);
    turn.is_pushed = turn.awaits_pull = true;
    if (++pushes_in_step_ < turns_.size()) return;
    pushes_in_step_ = 0;
    for (Turn& each : turns_) each.is_pushed = false;
    kind_->end_step();
  }

  void pull(std::size_t index, const Tensor& weights, bool is_peek) {
    Turn& turn = checked(index, weights);
    check_step_is_whole(is_peek ? "peek" : "pull");
    is_peek ? kind_->peek(index, weights) : kind_->pull(index, weights);
    turn.awaits_pull = is_peek;
  }

  std::int64_t finish() {
    job_->collectives().check([&] { check_step_is_whole("finish"); });
    for (Turn& turn : turns_) turn.awaits_pull = true;
    return kind_->finish();
  }

  std::uint64_t bytes_sent(std::size_t index) {
    turn_at(index);
    return kind_->bytes_sent(index);
  }

  StoreKind& kind() { return *kind_; }

 private:
  /// Where a parameter stands in the step.
  struct Turn {
    Layer layer;
    bool is_pushed = false;
    bool awaits_pull = false;
  };

  Turn& turn_at(std::size_t index) {
    if (index >= turns_.size()) {
      throw Error(fmt::format("there is no parameter {}: the model has {}", index, turns_.size()));
    }
    return turns_[index];
  }

  Turn& checked(std::size_t index, const ConstTensor& weights) {
    Turn& turn = turn_at(index);
    const Layer& layer = turn.layer;
    if (weights.dtype != layer.weights.dtype || weights.shape != layer.weights.shape) {
      throw Error(fmt::format("'{}' is {} now, but was {}", layer.name, describe(weights), describe(layer.weights)));
    }
    check_tensor(weights, layer.name);
    return turn;
  }

  void check_step_is_whole(std::string_view call) const {
    if (pushes_in_step_ == 0) return;
    throw Error(fmt::format("cannot {}: '{}' has not been pushed in this step", call,
                            std::ranges::find(turns_, false, &Turn::is_pushed)->layer.name));
  }

  std::shared_ptr<Job> job_;
  std::unique_ptr<StoreKind> kind_;
  std::vector<Turn> turns_;
  std::size_t pushes_in_step_ = 0;
};

Store Session::add_store(const std::vector<Parameter>& parameters, std::int64_t first_step) {
  const std::shared_ptr<Job>& job = state_->job;
  const bool is_coded = exchanges_updates();
  if (job->clock() == nullptr && !is_coded) {
    throw Error("add_store needs 'staleness' above 0, and several workers, or else a compression of updates");
  }
  job->collectives().check([&] {
    if (parameters.empty()) throw Error("a store needs a parameter");
    for (const Parameter& parameter : parameters) {
      check_tensor(parameter.weights, "'" + parameter.name + "'");
      if (is_coded && parameter.weights.dtype == DType::float64) {
        throw Error(fmt::format("'{}' is float64, but coded updates are added in float32", parameter.name));
      }
    }
  });
  const std::vector<Layer> layers = agree_on_model(*job, host_device(), parameters);
  return Store(std::make_unique<Store::State>(job, layers,
                                              is_coded ? make_coded_store(job, parameters, first_step)
                                                       : make_server_store(job, parameters, layers, first_step)));
}

Store::Store(std::unique_ptr<State> state) : state_(std::move(state)) {}
Store::Store(Store&& other) noexcept = default;
Store& Store::operator=(Store&& other) noexcept = default;
Store::~Store() = default;

void Store::push(std::size_t parameter, const ConstTensor& weights) { state_->push(parameter, weights); }
void Store::pull(std::size_t parameter, const Tensor& weights) { state_->pull(parameter, weights, /*is_peek=*/false); }
void Store::peek(std::size_t parameter, const Tensor& weights) { state_->pull(parameter, weights, /*is_peek=*/true); }
std::optional<std::int64_t> Store::claim_step(std::int64_t last) { return state_->kind().claim_step(last); }
std::int64_t Store::finish() { return state_->finish(); }
std::uint64_t Store::bytes_sent(std::size_t parameter) const { return state_->bytes_sent(parameter); }

}  // namespace poseidon
