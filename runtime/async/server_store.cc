// The Store of `staleness`. It keeps a copy of the weights as they were last pulled. A push replaces the copy with the
// weights' change, which goes to the servers, and the servers' answer replaces the change with fresh weights.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <numeric>

#include "core/math/combine.h"
#include "core/math/tensor_view.h"
#include "runtime/async/store_kind.h"
#include "runtime/plan/plan.h"

namespace poseidon {
namespace {

Task clear_when_done(Task task, std::atomic<bool>& flag) {
  co_await task;
  flag = false;
}

class ServerStore final : public StoreKind {
 public:
  ServerStore(std::shared_ptr<Job> job, const std::vector<Parameter>& parameters, std::span<const Layer> layers,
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

  ~ServerStore() override {
    try {
      clock_.close_store();
      wait_for_all("the end of a model");
      clock_.drop(channel_);
    } catch (const Error&) {
      return;  // The job has failed or ended, so no buffer is in use.
    }
  }

  void begin_step() override { ++round_; }

  void push(std::size_t index, const ConstTensor& weights) override {
    const auto begin = job_->timeline().now();
    Member& member = members_[index];
    const Tensor& copy = member.copy;
    if (is_half(weights.dtype)) {
      convert(copy.dtype, copy.data, copy.dtype, copy.data, copy.count(), -1);
      add_scaled(weights.dtype, weights.data, copy.dtype, copy.data, copy.count(), 1);
    } else {
      const std::array terms{Term{bytes_of(weights).data()}, Term{bytes_of(copy).data(), -1}};
      combine(Operation::sum, copy.dtype, terms, 1, bytes_of(copy));
    }
    member.bytes_sent += copy.size_bytes();
    job_->recorder().count_trip_to_servers(copy.size_bytes());
    job_->timeline().add(
        {.kind = Span::Kind::push, .channel = channel_, .step = round_ + 1, .begin = begin, .layer = member.id});
    if (Group& group = groups_[member.group]; ++group.pushed == group.members) {
      group.pushed = 0;
      start(StoreAction::update, member.group, clock_.now() + 1);
    }
  }

  void end_step() override { clock_.tick(); }

  void pull(std::size_t index, const Tensor& weights) override {
    const Member& member = members_[index];
    const Group& group = groups_[member.group];
    if (group.travelling) wait_for(group, fmt::format("'{}'", member.layer.name), member.id);
    const Tensor& copy = member.copy;
    convert(copy.dtype, copy.data, weights.dtype, weights.data, copy.count());
    // The rounding is no part of the next update.
    if (is_half(weights.dtype)) convert(weights.dtype, weights.data, copy.dtype, copy.data, copy.count());
  }

  std::optional<std::int64_t> claim_step(std::int64_t last) override {
    const std::optional<std::int64_t> number = clock_.claim(channel_, last - first_step_);
    if (!number) return std::nullopt;
    ++claimed_steps_;
    return first_step_ + *number;
  }

  std::int64_t finish() override {
    const auto claimed = job_->collectives().allgather_values("the end of asynchronous training", claimed_steps_);
    wait_for_all("the last update");
    exchange_all(StoreAction::fetch, "the final weights");
    // Or a quick worker's next update could get into a slow one's.
    job_->collectives().allgather_bytes("the final weights");
    return std::accumulate(claimed.begin(), claimed.end(), first_step_);
  }

  std::uint64_t bytes_sent(std::size_t index) override { return members_[index].bytes_sent; }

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
};

}  // namespace

std::unique_ptr<StoreKind> make_server_store(std::shared_ptr<Job> job, const std::vector<Parameter>& parameters,
                                             std::span<const Layer> layers, std::int64_t first_step) {
  if (!job->has_rates()) {
    job->rates();
    job->print_on_chief(
        fmt::format("Asynchronous training with staleness {}: the servers hold the parameters, and add "
                    "1/{} of each worker's update\n",
                    shared_settings(job->config()).at("staleness"), job->workers().size()));
  }
  return std::make_unique<ServerStore>(std::move(job), parameters, layers, first_step);
}

}  // namespace poseidon
