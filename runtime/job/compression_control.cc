#include "runtime/job/compression_control.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "core/base/log.h"
#include "core/keeper/status_page.h"
#include "runtime/job/job.h"
#include "runtime/plan/units.h"

namespace poseidon {
namespace {

constexpr const char* review_call = "the choice of the compression";
/// Reviews come after 2, 4, 8 ... steps, and then this far apart. After a change, they begin again from a few steps.
constexpr double review_interval_s = 10;
constexpr std::uint64_t steps_after_change = 8;
/// Less traffic than this says little of the link.
constexpr std::uint64_t least_measured_bytes = 128 * kibibyte;

}  // namespace

bool CompressionControl::is_on() const { return job_.config().compression != 1 && job_.workers().size() > 1; }

int CompressionControl::gradient_bits() const {
  constexpr int beside_updates = 4;
  return current().of_updates() ? beside_updates : current().bits;
}

std::shared_ptr<CompressionControl::Entry> CompressionControl::add(std::vector<Layer> layers, const CostModel& costs,
                                                                   bool of_updates) {
  if (!is_on()) return nullptr;
  std::shared_ptr<Entry> entry(new Entry{{std::move(layers), costs}, of_updates});
  std::erase_if(entries_, [](const std::weak_ptr<Entry>& each) { return each.expired(); });
  entries_.push_back(entry);
  has_exchanged_updates_ |= of_updates;
  const std::optional<double> ratio = job_.config().compression;
  if (ratio) next_review_ = 0;
  if (current_) return entry;
  if (ratio) {
    // Adam takes the noise of a coarse code for the size of its gradients, and remembers that for a thousand steps. So
    // the steps before the change to updates get the finest one.
    constexpr double finest_ratio = 4;
    const bool is_opening = will_review_ && *ratio > strongest_mild_ratio;
    set(compression_for_ratio(is_opening ? finest_ratio : *ratio, {}, job_.config(), Payloads::gradients));
    return entry;
  }
  // No step has been timed. The time so far is longer than one, so the first steps err on the mild side.
  const double guess_s = std::ranges::max(job_.collectives().allgather_values(review_call, seconds_since(made_) + 1));
  Workload first = entry->workload;
  first.backward_s = guess_s / 2;
  set(compression_for_link(guess_s, {&first, 1}, job_.config(), Payloads::gradients));
  return entry;
}

void CompressionControl::adopt(Compression saved) {
  // Workers that have gone over to updates stay with them.
  if (is_on() && !current().of_updates()) set(saved);
  has_exchanged_updates_ |= current().of_updates();
}

void CompressionControl::set(Compression compression) {
  own_status_page().compression = compression;
  current_ = compression;
}

std::vector<Workload> CompressionControl::workloads() const {
  std::vector<Workload> models;
  for (const std::weak_ptr<Entry>& each : entries_) {
    const std::shared_ptr<Entry> entry = each.lock();
    if (!entry || entry->of_updates != current().of_updates()) continue;
    models.push_back(entry->workload);
    models.back().backward_s = entry->backward_s;
  }
  return models;
}

bool CompressionControl::end_step(bool allows_updates) {
  if (!is_on() || !current_) return false;
  const bool is_auto = !job_.config().compression;
  const auto waited = own_status_page().waited();
  auto for_link = waited - std::exchange(waited_before_, waited);
  {
    const std::lock_guard lock(excuse_mutex_);
    for_link -= std::min(std::exchange(excused_, {}), for_link);
  }
  const double wait_s = std::chrono::duration<double>(for_link).count();
  const auto now = Clock::now();
  const double step_s = seconds_between(std::exchange(step_began_, now), now);
  if (++steps_ <= last_untimed_step()) {
    static_cast<void>(measure());
    return false;
  }
  if (is_auto) computes_s_.push_back(step_s - wait_s);
  wait_s_ += wait_s;
  if (steps_ < next_review_) return false;

  const bool may_change_over = allows_updates && job_.config().scheme != "sfb";
  const Compression chosen = review(current().of_updates() ? Payloads::updates
                                    : may_change_over      ? Payloads::either
                                                           : Payloads::gradients);
  if (chosen == current_) return false;
  set(chosen);
  return true;
}

void CompressionControl::excuse_waits_since(std::chrono::nanoseconds waited) {
  const std::lock_guard lock(excuse_mutex_);
  const auto since = std::max(waited, excused_until_);
  excused_until_ = std::max(since, own_status_page().waited());
  excused_ += excused_until_ - since;
}

StepMeasures CompressionControl::measure() {
  LinkUse use;
  job_.engine().locked([&] { use = job_.engine().transport().link_use(); });
  // The workers of a site share its link.
  const Communicator& workers = job_.workers();
  use.bytes *= workers.spans_sites() ? workers.own_site().size() : 1;
  const auto sent_bytes = static_cast<double>(use.bytes - std::exchange(sent_before_, use.bytes));
  StepMeasures mine{.steps = computes_s_.size()};
  if (!computes_s_.empty()) {
    // The median leaves out the steps with an evaluation or a save.
    const auto middle = computes_s_.begin() + (std::ssize(computes_s_) - 1) / 2;
    std::ranges::nth_element(computes_s_, middle);
    mine.compute_s = *middle;
    mine.wait_s = wait_s_ / static_cast<double>(mine.steps);
    mine.sent_bytes = sent_bytes / static_cast<double>(mine.steps);
  }
  computes_s_.clear();
  wait_s_ = 0;
  if (use.bytes >= link_before_.bytes + least_measured_bytes) {
    mine.link_bytes_per_s = static_cast<double>(use.bytes - link_before_.bytes) / (use.busy_s - link_before_.busy_s);
    link_before_ = use;
  }
  return mine;
}

Compression CompressionControl::review(Payloads payloads) {
  const Config& config = job_.config();
  const std::vector<Workload> models = workloads();
  const StepMeasures mine = measure();
  // The slowest worker sets the pace, and is the one that waits for the link alone.
  StepMeasures all = mine;
  for (const StepMeasures& each : job_.collectives().allgather_values(review_call, mine)) {
    all.compute_s = std::max(all.compute_s, each.compute_s);
    all.wait_s = std::min(all.wait_s, each.wait_s);
    all.sent_bytes = std::max(all.sent_bytes, each.sent_bytes);
    all.link_bytes_per_s = std::min(all.link_bytes_per_s, each.link_bytes_per_s);
  }
  const auto decide = [&] {
    if (models.empty()) return current();
    if (config.compression) return compression_for_ratio(*config.compression, models, config, payloads);
    return auto_.review(all, current(), models, config, payloads);
  };
  // A model that the program has dropped may live on for longer on one worker, so the chief decides.
  const Compression chosen = job_.collectives().allgather_values(review_call, decide()).front();
  if (chosen != current_ && !config.compression) {
    job_.print_on_chief(fmt::format("Compression after step {}: {} (a step has computed for {}, and waited for {})\n",
                                    steps_, chosen.describe(), format_time(all.compute_s), format_time(all.wait_s)));
    last_change_ = steps_;
  }
  const auto steps_in_interval = static_cast<std::uint64_t>(review_interval_s / (all.compute_s + all.wait_s + 1e-6));
  const std::uint64_t most_steps = std::min(steps_, std::max(steps_ - last_change_, steps_after_change));
  next_review_ = std::max(steps_, last_untimed_step()) + std::clamp<std::uint64_t>(steps_in_interval, 1, most_steps);
  if (config.compression) next_review_ = std::numeric_limits<std::uint64_t>::max();
  constexpr double largest_gradient_ratio = 16;
  if (payloads == Payloads::gradients && config.compression > largest_gradient_ratio && job_.is_chief() &&
      !std::exchange(has_warned_, true)) {
    log_line(fmt::format("warning: this training cannot exchange updates, so its 'compression' is {}, and not {}",
                         largest_gradient_ratio, config.compression.value_or(0)));
  }
  return chosen;
}

}  // namespace poseidon
