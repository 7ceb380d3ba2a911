#include "core/transport/timeline.h"

#include <utility>

namespace poseidon {

void Timeline::start(std::size_t most_spans) {
  const std::lock_guard lock(mutex_);
  most_spans_ = most_spans;
  is_on_ = true;
}

void Timeline::add(const Span& span) {
  if (!is_on()) return;
  const std::lock_guard lock(mutex_);
  if (is_on()) spans_.push_back(span);
  if (spans_.size() == most_spans_) is_on_ = false;
}

std::vector<Span> Timeline::end() {
  const std::lock_guard lock(mutex_);
  is_on_ = false;
  return std::exchange(spans_, {});
}

void Timeline::open_message(const MessageId& id) {
  if (is_on()) ++busy_periods_.try_emplace(id.channel, BusyPeriod{id.round}).first->second.messages;
}

void Timeline::move_fragment(const MessageId& id, std::size_t sent_bytes) {
  if (!is_on()) return;
  BusyPeriod& period = busy_periods_.at(id.channel);
  if (!period.moved) period.moved = Clock::now();
  period.sent_bytes += sent_bytes;
}

void Timeline::close_message(const MessageId& id) {
  if (!is_on() || --busy_periods_.at(id.channel).messages > 0) return;
  const BusyPeriod period = busy_periods_.extract(id.channel).mapped();
  const Clock::time_point moved = period.moved.value_or(period.opened);
  const std::uint64_t step = id.channel < first_model_channel ? 0 : period.round + 1;
  add({.kind = Span::Kind::queued, .channel = id.channel, .step = step, .begin = period.opened, .end = moved});
  add({.kind = Span::Kind::traffic,
       .channel = id.channel,
       .step = step,
       .begin = moved,
       .sent_bytes = period.sent_bytes});
}

}  // namespace poseidon
