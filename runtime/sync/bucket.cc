#include "runtime/sync/bucket.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/keeper/status_page.h"
#include "core/math/tensor_view.h"

namespace poseidon {

Bucket::Bucket(Job& job, Device& device, const Choice& choice, Priority priority,
               const std::vector<const Parameter*>& parameters, CarriedError error)
    : job_(job),
      device_(device),
      type_(*choice.scheme),
      channel_(job.new_channel()),
      priority_(priority),
      dtype_(parameters.front()->weights.dtype),
      error_(std::move(error)) {
  for (const Parameter* parameter : parameters) members_.emplace_back().factors = parameter->factors;
  scheme_ = type_.make({job.workers(), job.servers(), job.config(), device, members_.front().factors,
                        choice.most_factor_bytes, &plain_allreduce(), choice.code,
                        error_ ? error_->values() : std::span<float>()});
  for (const Parameter* parameter : parameters) size_bytes_ += parameter->weights.size_bytes();
  if (!is_fused()) return;
  Bytes rest = fused_.resize(size_bytes_);
  for (std::size_t member = 0; member < members_.size(); ++member) {
    members_[member].slot = rest.first(parameters[member]->weights.size_bytes());
    rest = rest.subspan(members_[member].slot.size());
  }
}

void Bucket::push_input(const ConstTensor& input) {
  if (std::optional<Task> task = scheme_->stage_input(input, id(1), priority_)) {
    job_.engine().start(send_input(shared_from_this(), device_.caught_up(), std::move(*task)));
  }
}

Task Bucket::send_input(std::shared_ptr<Bucket> self, Task staged, Task task) {
  self->input_sent_.add();
  co_await staged;
  co_await task;
  self->input_sent_.count_down();
}

void Bucket::push(std::size_t member, const Gradient& gradient, std::int64_t samples) {
  Member& pushed = members_[member];
  pushed.i_have = gradient.has_dense || !gradient.factors.empty();
  if (type_.sends_factors) return start(gradient, samples);
  make_dense(device_, pushed.factors, gradient);
  if (!is_fused()) return start({gradient.buffer, pushed.i_have}, samples);

  pushed.buffer = bytes_of(gradient.buffer);
  if (!pushed.i_have) device_.zero(pushed.slot);
  if (++pushed_ < members_.size()) return;
  pushed_ = 0;
  std::vector<Copy> copies;
  for (const Member& each : members_) {
    if (each.i_have) copies.push_back({each.buffer, each.slot});
  }
  device_.copy_each(copies);
  const auto count = static_cast<std::int64_t>(fused_.bytes().size() / size_of(dtype_));
  start({Tensor(fused_.bytes().data(), dtype_, {count}), std::ranges::any_of(members_, &Member::i_have)}, samples);
}

void Bucket::start(const Gradient& gradient, std::int64_t samples) {
  ByteString payload;
  write(payload, samples);
  write(payload, own_status_page().stop_is_requested.load());
  for (const Member& member : members_) write(payload, member.i_have);
  const bool contributes = samples > 0 && std::ranges::any_of(members_, &Member::i_have);
  scheme_->stage(gradient);
  Task staged = device_.caught_up();
  travelling_ = true;
  started_ = Clock::now();
  if (device_.is_gpu()) waited_at_start_ = own_status_page().waited();
  job_.engine().start(exchange(shared_from_this(), std::move(staged), std::move(payload), contributes));
}

void Bucket::read_roll_call() {
  for (Member& member : members_) member.anyone_has = false;
  // In lowest terms, equal counts become weights of 1, and the sum is the plain one.
  std::int64_t unit = 0;
  for (const ByteString& payload : roll_call_) unit = std::gcd(unit, ByteReader(payload).read<std::int64_t>());
  for (const ByteString& payload : roll_call_) {
    ByteReader reader(payload);
    const std::int64_t weight = reader.read<std::int64_t>() / std::max<std::int64_t>(unit, 1);
    stops_ |= reader.read<bool>();
    bool has_any = false;
    for (Member& member : members_) {
      const bool has = reader.read<bool>();
      member.anyone_has |= has;
      has_any |= has;
    }
    // A worker that did not use the parameter still has its samples in the combined batch.
    round_.divisor += static_cast<double>(weight);
    round_.weights.push_back(has_any ? static_cast<double>(weight) : 0);
    round_.metadata.push_back(reader.read_bytes());
  }
}

void Bucket::record_span(Span::Kind kind, Clock::time_point begin) {
  job_.timeline().add({.kind = kind, .channel = channel_, .step = finished_steps_ + 1, .begin = begin});
}

Task Bucket::exchange(std::shared_ptr<Bucket> self, Task staged, ByteString mine, bool contributes) {
  // A program runs far ahead of its GPU. The roll call says that the values are really there.
  co_await staged;
  if (self->device_.is_gpu()) self->job_.compression().excuse_waits_since(self->waited_at_start_);
  write_bytes(mine, self->scheme_->metadata());
  const auto ready = Clock::now();
  auto agreed = ready;
  const auto read = [&](const std::vector<ByteString>& /*answers*/) {
    self->read_roll_call();
    self->record_span(Span::Kind::roll_call, ready);
    agreed = Clock::now();
    return true;
  };
  self->round_ = {.id = self->id(1), .priority = self->priority_, .divisor = 0};
  RoundOpening opening{contributes, std::move(mine), read};
  Task round = run_round(self->job_.workers(), *self->scheme_, self->round_, std::move(opening), self->roll_call_);
  co_await round;
  // The transport records its own traffic.
  if (nccl_group_among(self->job_.workers(), self->device_) != nullptr && !self->type_.uses_servers()) {
    self->record_span(Span::Kind::nccl, agreed);
  }
  co_await self->input_sent_;
  self->arrived_.store(true, std::memory_order_release);
}

void Bucket::count_traffic() {
  const std::uint64_t earlier_bytes = std::exchange(bytes_sent_, scheme_->bytes_sent());
  // The summary compares with allreduce, by which no program would send a sparse gradient.
  if (members_.front().factors == FactorKind::sparse) return;
  const std::size_t dense_bytes = round_.anyone_contributes() ? size_bytes_ : 0;
  if (type_.uses_servers()) return job_.recorder().count_trip_to_servers(dense_bytes);
  job_.recorder().count_exchange(bytes_sent_ - earlier_bytes, dense_bytes);
}

void Bucket::finish() {
  scheme_->finish(round_);
  std::vector<Copy> copies;
  for (const Member& member : members_) {
    if (is_fused() && member.anyone_has) copies.push_back({member.slot, member.buffer});
  }
  device_.copy_each(copies);
  count_traffic();
  arrived_ = false;
  travelling_ = false;
  ++finished_steps_;
}

std::uint64_t Bucket::bytes_sent(std::size_t member) const {
  if (fused_.bytes().empty()) return bytes_sent_;
  const double part = static_cast<double>(members_[member].slot.size()) / static_cast<double>(fused_.bytes().size());
  return static_cast<std::uint64_t>(std::llround(part * static_cast<double>(bytes_sent_)));
}

}  // namespace poseidon
