// Makes and runs a `Store`. It keeps a copy of the weights as they were last pulled. A push replaces the copy with the
// weights' change, which goes to the servers, and the servers' answer replaces the change with fresh weights.
#include <fmt/core.h>
#include <poseidon/store.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <numeric>

#include "core/math/combine.h"
#include "core/math/tensor_view.h"
#include "runtime/job/agreement.h"
#include "runtime/job/probe.h"
#include "runtime/job/session_state.h"
#include "runtime/plan/plan.h"

namespace poseidon {
namespace {

Task clear_when_done(Task task, std::atomic<bool>& flag) {
  co_await task;
  flag = false;
}

}  // namespace

class __attribute__((visibility("hidden"))) Store::State {
 public:
  /// A collective.
  State(std::shared_ptr<Job> job, const std::vector<Parameter>& parameters, std::span<const Layer> layers,
        std::int64_t first_step)
      : job_(std::move(job)), channel_(job_->new_channel()), clock_(*job_->clock()), first_step_(first_step) {
    job_->collectives().allgather_bytes(fmt::format("add_store(at step {})", first_step));
    lay_out(layers);
    std::vector<Bytes> weights;
    for (const Parameter& parameter : parameters) weights.push_back(bytes_of(parameter.weights));
    job_->collectives().copy_from(0, host_device(), weights, "the chief's weights");
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const Tensor& from = parameters[index].weights;
      convert(from.dtype, from.data, members_[index].copy.dtype, members_[index].copy.data, from.count());
    }
    if (job_->is_chief()) exchange_all(StoreAction::seed, "the first weights");
    clock_.open_store();
    job_->collectives().barrier();
    const std::vector<LayerId> ids =
        job_->recorder().register_layers(layers, std::vector(layers.size(), channel_), std::nullopt);
    for (std::size_t index = 0; index < ids.size(); ++index) members_[index].id = ids[index];
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    try {
      if (pushes_in_step_ > 0) {
        job_->engine().fail(Liveness::Fault::unexplained, "it ended with only some of a step's parameters pushed");
      }
      clock_.close_store();
      wait_for_all("the end of a model");
      clock_.drop(channel_);
    } catch (const Error&) {
      return;  // The job has failed or ended, so no buffer is in use.
    }
  }

  void push(std::size_t index, const ConstTensor& weights) {
    const auto begin = job_->timeline().now();
    Member& member = checked(index, weights);
    if (member.is_pushed) throw Error(fmt::format("'{}' has already been pushed in this step", member.layer.name));
    if (pushes_in_step_ == 0) {
      if (const auto due = std::ranges::find(members_, true, &Member::awaits_pull); due != members_.end()) {
        throw Error(fmt::format("'{}' must be pulled before the next step's first push", due->layer.name));
      }
      ++round_;
    }
    const Tensor& copy = member.copy;
    if (is_half(weights.dtype)) {
      convert(copy.dtype, copy.data, copy.dtype, copy.data, copy.count(), -1);
      add_scaled(weights.dtype, weights.data, copy.dtype, copy.data, copy.count(), 1);
    } else {
      const std::array terms{Term{bytes_of(weights).data()}, Term{bytes_of(copy).data(), -1}};
      combine(Operation::sum, copy.dtype, terms, 1, bytes_of(copy));
    }
    member.is_pushed = member.awaits_pull = true;
    member.bytes_sent += copy.size_bytes();
    job_->recorder().count_trip_to_servers(copy.size_bytes());
    job_->timeline().add(
        {.kind = Span::Kind::push, .channel = channel_, .step = round_ + 1, .begin = begin, .layer = member.id});
    if (Group& group = groups_[member.group]; ++group.pushed == group.members) {
      group.pushed = 0;
      start(StoreAction::update, member.group, clock_.now() + 1);
    }
    if (++pushes_in_step_ < members_.size()) return;
    pushes_in_step_ = 0;
    for (Member& each : members_) each.is_pushed = false;
    clock_.tick();
  }

  void pull(std::size_t index, const Tensor& weights) {
    Member& member = checked(index, weights);
    check_step_is_whole("pull");
    const Group& group = groups_[member.group];
    if (group.travelling) wait_for(group, fmt::format("'{}'", member.layer.name), member.id);
    const Tensor& copy = member.copy;
    convert(copy.dtype, copy.data, weights.dtype, weights.data, copy.count());
    // The rounding is no part of the next update.
    if (is_half(weights.dtype)) convert(weights.dtype, weights.data, copy.dtype, copy.data, copy.count());
    member.awaits_pull = false;
  }

  std::optional<std::int64_t> claim_step(std::int64_t last) {
    const std::optional<std::int64_t> number = clock_.claim(channel_, last - first_step_);
    if (!number) return std::nullopt;
    ++claimed_steps_;
    return first_step_ + *number;
  }

  std::int64_t finish() {
    job_->collectives().check([&] { check_step_is_whole("finish"); });
    const auto claimed = job_->collectives().allgather_values("the end of asynchronous training", claimed_steps_);
    wait_for_all("the last update");
    exchange_all(StoreAction::fetch, "the final weights");
    // Or a quick worker's next update could get into a slow one's.
    job_->collectives().allgather_bytes("the final weights");
    for (Member& member : members_) member.awaits_pull = true;
    return std::accumulate(claimed.begin(), claimed.end(), first_step_);
  }

  std::uint64_t bytes_sent(std::size_t index) { return member_at(index).bytes_sent; }

 private:
  /// Parameters that travel together. The 16-bit types are kept, and added, in float32.
  struct Group {
    Buffer memory;
    Tensor values;
    std::size_t members = 0;
    std::size_t pushed = 0;
    std::atomic<bool> travelling = false;
  };

  struct Member {
    Layer layer;
    std::size_t group = 0;
    Tensor copy = {};
    bool is_pushed = false;
    bool awaits_pull = false;
    std::uint64_t bytes_sent = 0;
    LayerId id = no_layer;
  };

  void lay_out(std::span<const Layer> layers) {
    for (const Layer& layer : layers) members_.push_back({layer});
    for (const std::vector<std::size_t>& indices : form_buckets(layers, std::vector<Choice>(layers.size()))) {
      const DType dtype = sum_type(layers[indices.front()].weights.dtype);
      std::size_t count = 0;
      for (const std::size_t index : indices) count += layers[index].weights.count();
      Group& group = groups_.emplace_back();
      std::byte* next = group.memory.resize(count * size_of(dtype)).data();
      group.values = {next, dtype, {static_cast<std::int64_t>(count)}};
      group.members = indices.size();
      for (const std::size_t index : indices) {
        members_[index].group = groups_.size() - 1;
        members_[index].copy = {next, dtype, layers[index].weights.shape};
        next += members_[index].copy.size_bytes();
      }
    }
  }

  Member& member_at(std::size_t index) {
    if (index >= members_.size()) {
      throw Error(fmt::format("there is no parameter {}: the model has {}", index, members_.size()));
    }
    return members_[index];
  }

  Member& checked(std::size_t index, const ConstTensor& weights) {
    Member& member = member_at(index);
    const Layer& layer = member.layer;
    if (weights.dtype != layer.weights.dtype || weights.shape != layer.weights.shape) {
      throw Error(fmt::format("'{}' is {} now, but was {}", layer.name, describe(weights), describe(layer.weights)));
    }
    check_tensor(weights, layer.name);
    return member;
  }

  void check_step_is_whole(std::string_view call) const {
    if (pushes_in_step_ == 0) return;
    throw Error(fmt::format("cannot {}: '{}' has not been pushed in this step", call,
                            std::ranges::find(members_, false, &Member::is_pushed)->layer.name));
  }

  void start(StoreAction action, std::size_t group, std::int64_t clock) {
    groups_[group].travelling = true;
    Task exchange = clock_.client().exchange(action, {channel_, round_}, clock, group, groups_[group].values);
    job_->engine().start(clear_when_done(std::move(exchange), groups_[group].travelling));
  }

  void exchange_all(StoreAction action, std::string_view what) {
    ++round_;
    for (std::size_t group = 0; group < groups_.size(); ++group) start(action, group, clock_.now());
    wait_for_all(what);
  }

  void wait_for_all(std::string_view what) {
    for (const Group& group : groups_) wait_for(group, what);
  }

  void wait_for(const Group& group, std::string_view what, LayerId layer = no_layer) {
    if (!group.travelling) return;
    Awaited awaited = clock_.awaited(channel_, std::string(what));
    awaited.layer = layer;
    job_->engine().wait([&] { return !group.travelling; }, awaited);
  }

  std::shared_ptr<Job> job_;
  Channel channel_;
  WorkerClock& clock_;
  std::deque<Group> groups_;
  std::vector<Member> members_;

  std::int64_t first_step_;
  std::int64_t claimed_steps_ = 0;
  std::uint64_t round_ = 0;
  std::size_t pushes_in_step_ = 0;
};

Store Session::add_store(const std::vector<Parameter>& parameters, std::int64_t first_step) {
  const std::shared_ptr<Job>& job = state_->job;
  if (job->clock() == nullptr) throw Error("add_store needs 'staleness' above 0, and several workers");
  job->collectives().check([&] {
    if (parameters.empty()) throw Error("a store needs a parameter");
    for (const Parameter& parameter : parameters) check_tensor(parameter.weights, "'" + parameter.name + "'");
  });
  const std::vector<Layer> layers = agree_on_model(*job, host_device(), parameters);
  if (!state_->rates) {
    state_->rates = measure_rates(*job);  // The transport paces itself by them.
    job->print_on_chief(
        fmt::format("Asynchronous training with staleness {}: the servers hold the parameters, and add "
                    "1/{} of each worker's update\n",
                    shared_settings(job->config()).at("staleness"), job->workers().size()));
  }
  return Store(std::make_unique<Store::State>(job, parameters, layers, first_step));
}

Store::Store(std::unique_ptr<State> state) : state_(std::move(state)) {}
Store::Store(Store&& other) noexcept = default;
Store& Store::operator=(Store&& other) noexcept = default;
Store::~Store() = default;

void Store::push(std::size_t parameter, const ConstTensor& weights) { state_->push(parameter, weights); }
void Store::pull(std::size_t parameter, const Tensor& weights) { state_->pull(parameter, weights); }
std::optional<std::int64_t> Store::claim_step(std::int64_t last) { return state_->claim_step(last); }
std::int64_t Store::finish() { return state_->finish(); }
std::uint64_t Store::bytes_sent(std::size_t parameter) const { return state_->bytes_sent(parameter); }

}  // namespace poseidon
