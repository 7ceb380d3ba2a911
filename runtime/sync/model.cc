// Makes and runs a `Model`: counts the steps, checks the caller's calls, and routes each parameter to its bucket.
#include <fmt/core.h>
#include <poseidon/model.h>

#include <algorithm>
#include <exception>
#include <mutex>

#include "core/gpu/nccl_group.h"
#include "core/keeper/status_page.h"
#include "core/math/factors.h"
#include "core/math/tensor_view.h"
#include "runtime/job/agreement.h"
#include "runtime/job/probe.h"
#include "runtime/job/session_state.h"
#include "runtime/sync/background_check.h"
#include "runtime/sync/buckets.h"

namespace poseidon {
namespace {

/// A GPU checks the indices itself, if and when it uses them.
void check_input_values(Device& device, const Parameter& parameter, const ConstTensor& input) {
  device.check_holds(input, fmt::format("the input factor of '{}'", parameter.name));
  if (kind_of_pair(parameter.factors, input) != FactorKind::linear && !device.is_gpu()) {
    check_indices(parameter.weights.shape, input, parameter.name);
  }
}

/// For a tensor that is to be written. `what` names it, and `reason` comes before the wanted shape in the error.
void check_output(Device& device, const Tensor& tensor, const Tensor& wanted, const std::string& what,
                  std::string_view reason = "must be") {
  if (tensor.dtype != wanted.dtype || tensor.shape != wanted.shape) {
    throw Error(fmt::format("{} is {}, but {} {}", what, describe(tensor), reason, describe(wanted)));
  }
  check_tensor(tensor, what);
  device.check_holds(tensor, what);
}

void check_gradient(Device& device, const Parameter& parameter, const Gradient& gradient, const std::string& what) {
  if (parameter.factors == FactorKind::sparse) {
    if (gradient.has_dense) throw Error(what + " is sparse, so it must be pushed as rows, with has_dense = false");
  } else {
    check_output(device, gradient.buffer, parameter.weights, what, "the parameter is");
  }
  for (const Factors& factors : gradient.factors) {
    check_factors(parameter.factors, parameter.weights.shape, factors, parameter.name);
    check_input_values(device, parameter, factors.input);
    device.check_holds(factors.output_gradient, fmt::format("the output gradient of '{}'", parameter.name));
  }
}

}  // namespace

class __attribute__((visibility("hidden"))) Model::State {
 public:
  State(std::shared_ptr<Job> job, Device& device, std::vector<Parameter> parameters, std::vector<Layer> layers,
        const CostModel& costs, const State* earlier)
      : job_(std::move(job)),
        device_(device),
        parameters_(std::move(parameters)),
        compression_(job_->compression().add(layers, costs)),
        buckets_(*job_, device, parameters_, std::move(layers), costs,
                 earlier != nullptr ? &earlier->buckets_ : nullptr),
        routes_(parameters_.size()),
        replica_check_(*job_, device, parameters_) {
    route();
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    const auto busy = [](const Route& route) { return route.bucket->travelling() && !route.bucket->arrived(); };
    // The caller's own calls tell whether a step is open. What is still travelling depends on the other ranks' timing.
    const bool in_step = std::ranges::any_of(routes_, &Route::awaits_wait);
    try {
      if (std::uncaught_exceptions() > 0 && in_step) {
        job_->engine().fail(Liveness::Fault::unexplained, "an exception ended it in the middle of a step");
      }
      for (std::size_t index = 0; index < routes_.size(); ++index) {
        if (busy(routes_[index])) job_->engine().wait([&] { return !busy(routes_[index]); }, awaited(index));
      }
      job_->engine().wait([&] { return !replica_check_.travelling(); }, replica_check_.awaited());
      if (device_.is_gpu()) job_->guarded([&] { job_->catch_up(device_, "the end of a model"); });
    } catch (const Error&) {
      return;  // The job has failed or ended, so no buffer is in use. `Session::close` tells which.
    }
  }

  void set_samples(std::int64_t samples) {
    const std::lock_guard lock(mutex_);
    if (samples < 0) throw Error(fmt::format("a worker cannot have {} samples", samples));
    if (pushes_in_step_ > 0 && samples != samples_) throw Error("set_samples must come before the step's first push");
    samples_ = samples;
  }

  void push_input(std::size_t index, const ConstTensor& input, Stream stream) {
    const auto begin = job_->timeline().now();
    const std::lock_guard lock(mutex_);
    const Route& route = route_of(index);
    const Parameter& parameter = parameters_[index];
    check_input(parameter.factors, parameter.weights.shape, input, parameter.name);
    check_input_values(device_, parameter, input);
    if (route.awaits_wait) return;
    device_.follow(stream);
    route.bucket->push_input(input);
    device_.lead(stream);
    record_span(Span::Kind::push_input, route, begin);
  }

  void push(std::size_t index, const Gradient& gradient, Stream stream) {
    const auto begin = job_->timeline().now();
    const std::lock_guard lock(mutex_);
    check_may_push(index);
    Route& route = routes_[index];
    check_gradient(device_, parameters_[index], gradient, route.gradient_name);
    device_.follow(stream);
    if (samples_ > 0) {
      route.bucket->push(route.member, gradient, samples_);
    } else {
      // A mean over no samples is NaN, and must not stay in the buffer if nobody else has a gradient either.
      if (gradient.has_dense) device_.zero(bytes_of(gradient.buffer));
      route.bucket->push(route.member, {gradient.buffer, /*has_dense=*/false}, 0);
    }
    // The caller may reuse the factors' memory at once, as PyTorch's allocator does.
    if (!gradient.factors.empty()) device_.lead(stream);
    ++route.pushes;
    route.awaits_wait = true;
    record_span(Span::Kind::push, route, begin, /*has_product=*/gradient.has_dense && gradient.factors.empty());
    if (compression_ && pushes_in_step_ == 0) first_push_ = Clock::now();
    if (++pushes_in_step_ < routes_.size()) return;
    if (compression_) compression_->backward_s = seconds_since(first_push_);
    pushes_in_step_ = 0;
    replica_check_.start_if_due();
    own_status_page().reach_step(++whole_steps_);
  }

  bool wait(std::size_t index, Stream stream) {
    std::unique_lock lock(mutex_);
    Route& route = route_of(index);
    check_step_is_whole(index);
    const Bucket& wanted = *route.bucket;
    const std::uint64_t step = route.pushes;
    const auto has_arrived = [](const Route* each) { return each->bucket->arrived(); };
    const auto is_over = [&] { return wanted.arrived() || wanted.finished_steps() >= step; };
    while (!is_over()) {
      // A caller that has to wait anyway rebuilds whatever other factors have come.
      for (const Route* other : factor_routes_) {
        if (!is_over() && has_arrived(other)) finish(*other);
      }
      if (is_over()) break;
      wait_unlocked(
          lock, [&] { return is_over() || std::ranges::any_of(factor_routes_, has_arrived); }, awaited(index));
    }
    if (wanted.finished_steps() < step) finish(route);
    hand_over(lock, stream);
    return end_wait(route, step);
  }

  std::vector<std::pair<std::size_t, bool>> wait_some(Stream stream) {
    struct Open {
      std::size_t index;
      std::uint64_t step;
    };
    std::unique_lock lock(mutex_);
    std::vector<Open> open;
    for (std::size_t index = 0; index < routes_.size(); ++index) {
      if (!routes_[index].awaits_wait) continue;
      check_step_is_whole(index);
      open.push_back({index, routes_[index].pushes});
    }
    if (open.empty()) return {};
    const auto is_over = [&](const Open& each) {
      const Bucket& bucket = *routes_[each.index].bucket;
      return bucket.arrived() || bucket.finished_steps() >= each.step;
    };
    const auto any_is_over = [&] { return std::ranges::any_of(open, is_over); };
    // A worker that is late shows first in the exchange that started first.
    const Open first =
        std::ranges::min(open, {}, [&](const Open& each) { return routes_[each.index].bucket->started(); });
    while (!any_is_over()) wait_unlocked(lock, any_is_over, awaited(first.index));

    std::vector<Open> over;
    for (const Open& each : open) {
      if (!is_over(each)) continue;
      if (routes_[each.index].bucket->finished_steps() < each.step) finish(routes_[each.index]);
      over.push_back(each);
    }
    hand_over(lock, stream);
    std::vector<std::pair<std::size_t, bool>> means;
    means.reserve(over.size());
    for (const auto& [index, step] : over) means.emplace_back(index, end_wait(routes_[index], step));
    return means;
  }

  std::int64_t row_count(std::size_t index) {
    const std::lock_guard lock(mutex_);
    return static_cast<std::int64_t>(rows_in(rows_of(index)));
  }

  void read_rows(std::size_t index, const Tensor& indices, const Tensor& values, Stream stream) {
    const std::lock_guard lock(mutex_);
    const std::span<const ScaledFactors> pairs = rows_of(index);
    const Parameter& parameter = parameters_[index];
    const auto rows = static_cast<std::int64_t>(rows_in(pairs));
    check_output(device_, indices, {nullptr, DType::int64, {rows}},
                 fmt::format("the tensor for the indices of '{}'", parameter.name));
    check_output(device_, values, {nullptr, parameter.weights.dtype, {rows, parameter.weights.shape[1]}},
                 fmt::format("the tensor for the values of '{}'", parameter.name));
    Bytes indices_left = bytes_of(indices);
    Bytes values_left = bytes_of(values);
    const auto append = [&](const ConstTensor& from, double scale, DType dtype, Bytes& left) {
      const Tensor to(left.data(), dtype, from.shape);
      device_.convert(from, to, scale);
      left = left.subspan(to.size_bytes());
    };
    device_.follow(stream);
    for (const auto& [factors, scale] : pairs) {
      append(factors.input, 1, indices.dtype, indices_left);
      append(factors.output_gradient, scale, values.dtype, values_left);
    }
    device_.lead(stream);
  }

  void mend_replicas(Stream stream) {
    const std::lock_guard lock(mutex_);
    check_all_are_waited_for("mend_replicas");
    device_.follow(stream);
    replica_check_.mend();
    device_.lead(stream);
  }

  std::uint64_t bytes_sent(std::size_t index) {
    const std::lock_guard lock(mutex_);
    const Route& route = route_of(index);
    return route.earlier_bytes + route.bucket->bytes_sent(route.member);
  }

  void replan() {
    const std::lock_guard lock(mutex_);
    check_all_are_waited_for("replan");
    for (Route& route : routes_) route.earlier_bytes += route.bucket->bytes_sent(route.member);
    buckets_.plan();
    route();
  }

  Job& job() { return *job_; }
  [[nodiscard]] const std::vector<LayerPlan>& plan() const { return buckets_.layer_plans(); }

 private:
  struct Route : Buckets::Seat {
    std::uint64_t pushes = 0;
    bool awaits_wait = false;
    /// For errors. Making it at each push would take longer than the rest of the push.
    std::string gradient_name = {};
    std::uint64_t earlier_bytes = 0;  ///< Sent under other plans.
  };

  void route() {
    factor_routes_.clear();
    for (std::size_t index = 0; index < routes_.size(); ++index) {
      Route& route = routes_[index];
      static_cast<Buckets::Seat&>(route) = buckets_.seats()[index];
      route.bucket->start_at(whole_steps_);
      route.gradient_name = fmt::format("the gradient of '{}'", parameters_[index].name);
      if (route.bucket->sends_factors()) factor_routes_.push_back(&route);
    }
  }

  void check_all_are_waited_for(std::string_view call) const {
    const auto open = std::ranges::find(routes_, true, &Route::awaits_wait);
    if (open == routes_.end()) return;
    throw Error(fmt::format("'{}' must be waited for before {}", parameters_[open - routes_.begin()].name, call));
  }

  Route& route_of(std::size_t index) {
    if (index >= routes_.size()) {
      throw Error(fmt::format("there is no parameter {}: the model has {}", index, routes_.size()));
    }
    return routes_[index];
  }

  void check_may_push(std::size_t index) {
    const Route& route = route_of(index);
    if (route.pushes > whole_steps_) {
      throw Error(fmt::format("'{}' has already been pushed in step {}", parameters_[index].name, route.pushes));
    }
    if (route.awaits_wait) {
      throw Error(fmt::format("'{}' must be waited for in step {} before its next push", parameters_[index].name,
                              route.pushes));
    }
  }

  /// For a call that has just ended.
  void record_span(Span::Kind kind, const Route& route, Clock::time_point begin, bool has_product = false) {
    if (!job_->timeline().is_on()) return;
    const std::uint64_t step = route.pushes + (kind == Span::Kind::push_input ? 1 : 0);
    job_->timeline().add({.kind = kind,
                          .channel = route.bucket->channel(),
                          .step = step,
                          .begin = begin,
                          .layer = route.id,
                          .has_product = has_product});
  }

  void check_step_is_whole(std::size_t index) const {
    const std::uint64_t step = std::max<std::uint64_t>(routes_[index].pushes, 1);
    if (step <= whole_steps_) return;
    const auto missing = std::ranges::find_if(routes_, [&](const Route& route) { return route.pushes < step; });
    throw Error(
        fmt::format("cannot wait for '{}': '{}' has not been pushed in step {}. Push a parameter that was not "
                    "used with has_dense = false",
                    parameters_[index].name, parameters_[missing - routes_.begin()].name, step));
  }

  [[nodiscard]] Awaited awaited(std::size_t index) const {
    const Route& route = routes_[index];
    const auto text = [name = &parameters_[index].name, step = route.pushes] {
      return fmt::format("'{}' in step {}", *name, step);
    };
    return {.channel = route.bucket->channel(), .describe = text, .layer = route.id, .step = route.pushes};
  }

  void wait_unlocked(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done, const Awaited& what) {
    lock.unlock();
    job_->engine().wait(done, what);
    lock.lock();
  }

  /// From here on, the caller's stream may read the means that are finished, and write the weights.
  void hand_over(std::unique_lock<std::mutex>& lock, Stream stream) {
    const auto is_checked = [&] { return !replica_check_.travelling(); };
    while (!is_checked()) wait_unlocked(lock, is_checked, replica_check_.awaited());
    device_.lead(stream);
  }

  bool end_wait(Route& route, std::uint64_t step) {
    if (!route.bucket->travelling() && route.bucket->stops()) job_->agree_to_stop();
    if (route.pushes == step) route.awaits_wait = false;  // Another thread may have gone on to the next step.
    return route.bucket->has_gradient(route.member);
  }

  void finish(const Route& route) {
    const auto begin = job_->timeline().now();
    route.bucket->finish();
    if (route.bucket->sends_factors()) record_span(Span::Kind::rebuild, route, begin);
  }

  std::span<const ScaledFactors> rows_of(std::size_t index) {
    const Route& route = route_of(index);
    const Parameter& parameter = parameters_[index];
    if (parameter.factors != FactorKind::sparse) {
      throw Error(fmt::format("'{}' is not sparse, so its mean is in its buffer and has no rows", parameter.name));
    }
    if (route.pushes == 0 || route.awaits_wait) {
      throw Error(fmt::format("'{}' must be waited for before its rows are read", parameter.name));
    }
    return route.bucket->rows();
  }

  std::shared_ptr<Job> job_;
  Device& device_;
  std::vector<Parameter> parameters_;
  std::shared_ptr<CompressionControl::Entry> compression_;  ///< Null without any.
  Buckets buckets_;
  std::vector<const Route*> factor_routes_;  ///< By priority.

  std::mutex mutex_;
  std::vector<Route> routes_;
  BackgroundCheck replica_check_;
  std::uint64_t whole_steps_ = 0;  ///< Those in which every parameter has been pushed.
  std::size_t pushes_in_step_ = 0;
  Clock::time_point first_push_;
  std::int64_t samples_ = 1;
};

void Session::State::measure_gpus(Device& gpu) {
  if (!gpu_rates) gpu_rates = measure_gpu_rates(*job, gpu);
}

void Session::State::size_gpu_calls(Device& gpu) {
  measure_gpus(gpu);
  if (gpu_rates->call_bytes > 0) return;
  gpu_rates->call_bytes = job->plans().gpu_call_bytes(gpu_rates->rates.link_bytes_per_s);
  if (gpu.nccl_group() == nullptr) return;
  job->engine().locked([&] { gpu.nccl_group()->fit_link(gpu_rates->rates.link_bytes_per_s, gpu_rates->call_bytes); });
}

Model Session::State::add_model(std::vector<Parameter> parameters, const std::optional<Gpu>& gpu,
                                const Model* earlier) {
  if (job->is_asynchronous()) {
    throw Error(
        "this program averages gradients, so 'staleness' must be 0. To train asynchronously, it needs add_store");
  }
  Device& device = gpu ? job->open_gpus(*gpu) : host_device();
  return job->guarded([&] {
    std::vector<Layer> layers = agree_on_model(*job, device, parameters);
    const Rates& rates = job->rates();
    if (gpu) size_gpu_calls(device);
    const CostModel costs(job->placement(), rates, gpu ? gpu_rates : std::nullopt);

    std::vector<Bytes> weights;
    for (const Parameter& parameter : parameters) {
      if (parameter.weights.data != nullptr) weights.push_back(bytes_of(parameter.weights));
    }
    if (!weights.empty()) job->catch_up(device, "the weights");
    job->collectives().copy_from(0, device, weights, "the chief's weights");
    return Model(std::make_unique<Model::State>(job, device, std::move(parameters), std::move(layers), costs,
                                                earlier != nullptr ? earlier->state_.get() : nullptr));
  });
}

Model Session::add_model(std::vector<Parameter> parameters) { return state_->add_model(std::move(parameters), {}); }
Model Session::add_model(std::vector<Parameter> parameters, const Gpu& gpu) {
  return state_->add_model(std::move(parameters), gpu);
}

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}
Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

void Model::set_samples(std::int64_t samples) { state_->set_samples(samples); }
void Model::push_input(std::size_t parameter, const ConstTensor& input, Stream stream) {
  state_->job().guarded([&] { state_->push_input(parameter, input, stream); });
}
void Model::push(std::size_t parameter, const Gradient& gradient, Stream stream) {
  state_->job().guarded([&] { state_->push(parameter, gradient, stream); });
}
bool Model::wait(std::size_t parameter, Stream stream) {
  return state_->job().guarded([&] { return state_->wait(parameter, stream); });
}
void Model::wait_all(Stream stream) {
  for (std::size_t parameter = 0; parameter < plan().size(); ++parameter) wait(parameter, stream);
}
std::vector<std::pair<std::size_t, bool>> Model::wait_some(Stream stream) {
  return state_->job().guarded([&] { return state_->wait_some(stream); });
}
std::int64_t Model::row_count(std::size_t parameter) const { return state_->row_count(parameter); }
void Model::read_rows(std::size_t parameter, const Tensor& indices, const Tensor& values, Stream stream) {
  state_->job().guarded([&] { state_->read_rows(parameter, indices, values, stream); });
}
void Model::replan() {
  state_->job().guarded([&] { state_->replan(); });
}
void Model::mend_replicas(Stream stream) {
  state_->job().guarded([&] { state_->mend_replicas(stream); });
}
const std::vector<LayerPlan>& Model::plan() const { return state_->plan(); }
std::uint64_t Model::bytes_sent(std::size_t parameter) const { return state_->bytes_sent(parameter); }

}  // namespace poseidon
