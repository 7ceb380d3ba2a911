#include "runtime/sync/replica_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/serialize.h"

namespace poseidon {
namespace {

constexpr std::uint64_t check_period_steps = 100;

struct WeightState {
  std::string name;
  std::string form;
  std::uint64_t now = 0;
  bool was_updated = false;
  std::uint64_t after_update = 0;
  bool was_written = false;

  [[nodiscard]] bool is_as_updated() const { return was_updated && after_update == now && !was_written; }
  static auto fields(auto& self) {
    return std::tie(self.name, self.form, self.now, self.was_updated, self.after_update, self.was_written);
  }
};

/// For each of the chief's weights, in its order: that weight on each worker that has it in the same form.
std::vector<std::vector<WeightState>> side_by_side(std::span<const ByteString> descriptions) {
  std::vector<std::vector<WeightState>> weights;
  std::map<std::string, std::size_t> places;
  for (const ByteString& description : descriptions) {
    for (WeightState& state : deserialize<std::vector<WeightState>>(description)) {
      if (&description == &descriptions.front()) {
        places[state.name] = weights.size();
        weights.push_back({std::move(state)});
      } else if (places.contains(state.name) && weights[places[state.name]].front().form == state.form) {
        weights[places[state.name]].push_back(std::move(state));
      }
    }
  }
  return weights;
}

}  // namespace

void ReplicaCheck::note_update(const std::vector<Fingerprint>& updated) {
  for (const Fingerprint& weight : updated) updated_[weight.name] = weight.checksum;
}

bool ReplicaCheck::begin_step(bool samples_differ) {
  if (++step_ >= next_step_) return true;
  if (samples_differ && retry_steps_ == 0) next_step_ = step_ + 1;
  return false;
}

ByteString ReplicaCheck::describe(const std::vector<Fingerprint>& weights, const std::set<std::string>& written) {
  std::vector<WeightState> states;
  for (const auto& [name, form, checksum] : weights) {
    const bool was_updated = updated_.contains(name);
    states.push_back({name, form, checksum, was_updated, updated_[name], written.contains(name)});
  }
  updated_.clear();
  return serialize(states);
}

ReplicaCheck::Verdict ReplicaCheck::judge(std::span<const ByteString> descriptions) {
  Verdict verdict;
  std::vector<std::string> left;
  std::map<std::string, int> odd_workers;  // For each weight that differs, the first worker on which it does.
  const std::vector<std::vector<WeightState>> weights = side_by_side(descriptions);
  for (const std::vector<WeightState>& states : weights) {
    const WeightState& chiefs = states.front();
    const auto odd = std::ranges::find_if(states, [&](const WeightState& state) { return state.now != chiefs.now; });
    if (states.size() < descriptions.size() || odd == states.end()) continue;
    odd_workers[chiefs.name] = static_cast<int>(odd - states.begin());
    const auto was_equal = [&](const WeightState& state) {
      return state.was_updated && state.after_update == chiefs.after_update;
    };
    if (std::ranges::all_of(states, &WeightState::is_as_updated)) {
      verdict.drifted.push_back(chiefs.name);
    } else if (!std::ranges::all_of(states, was_equal)) {
      left.push_back(chiefs.name);
    }
  }
  retry_steps_ = odd_workers.empty() ? 0 : std::clamp<std::uint64_t>(2 * retry_steps_, 1, check_period_steps);
  next_step_ = step_ + (retry_steps_ == 0 ? check_period_steps : retry_steps_);

  const auto among = [&](const std::vector<std::string>& names) {
    return fmt::format("{} of {} parameters, first in '{}'", names.size(), weights.size(), names.front());
  };
  if (!verdict.drifted.empty() && std::has_single_bit(++repairs_)) {  // Ever more rarely.
    verdict.warning = fmt::format(
        "before step {}, the replicas had diverged in {} on {}, and now take the chief's weights. See that every "
        "worker applies the same update, with the same learning rate",
        step_, among(verdict.drifted), worker_name_(odd_workers[verdict.drifted.front()]));
  } else if (verdict.drifted.empty() && !left.empty() && !std::exchange(has_reported_, true)) {
    verdict.warning = fmt::format("the replicas differ: in step {}, {} differed from the chief in {}. {}", step_,
                                  worker_name_(odd_workers[left.front()]), among(left), advice_);
  }
  return verdict;
}

}  // namespace poseidon
