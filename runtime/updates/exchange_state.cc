// An UpdateExchange in a checkpoint. The shared weights and the leads hold all the work that has been done. The round
// that travels is saved too, but only so that a resumed run is the same run: without it, its codes are sent again.
#include <fmt/core.h>

#include "runtime/updates/exchange.h"

namespace poseidon {
namespace {

/// Changes with the code's format, and with that of what is saved here.
constexpr int round_version = 2;

/// What decides whether a write replaces a tensor's weights.
struct UpdateHistory {
  double update_square;
  std::uint64_t has_optimizer;
};

}  // namespace

std::string UpdateExchange::layout() {
  std::string text = fmt::format("{} {}", round_version, job_->compression().current().describe());
  for (const SplitWeights::Member& member : weights_.members())
    text += fmt::format("\n{} {}", member.name, member.values.end);
  return text;
}

void UpdateExchange::describe(const Carried::Add& add) {
  std::vector<UpdateHistory> histories;
  for (const SplitWeights::Member& member : weights_.members()) {
    histories.push_back({member.update_square, member.has_optimizer ? 1U : 0U});
    // Otherwise the checkpoint's model has this worker's own weights, which the resume will average.
    if (!member.is_shown) continue;
    add(Carried::shared, member.name, device_, flat_tensor(weights_.shared(member.values)));
    add(Carried::lead, member.name, device_, weights_.lead(member.values));
  }
  const ByteString rest = serialize(
      std::tuple(progress_, period_samples_, groups_, histories, travelling_ ? travelling_->save() : ByteString()));
  saved_round_ = serialize(std::pair(layout(), rest));
  add(Carried::round, "", host_device(), {saved_round_.data(), DType::uint8, {std::ssize(saved_round_)}});
}

void UpdateExchange::resume(std::span<const std::pair<std::string, Tensor>> tensors) {
  const Carried& carried = job_->carried();
  bool has_all = true;
  for (std::size_t member = 0; const auto& [name, tensor] : tensors) {
    const ByteString* const shared = carried.resumed(Carried::shared, name);
    const ByteString* const lead = carried.resumed(Carried::lead, name);
    has_all &= shared != nullptr && lead != nullptr && weights_.restore({member, tensor.data}, *shared, *lead);
    ++member;
  }
  const ByteString* const saved = carried.resumed(Carried::round);
  if (!has_all || saved == nullptr) return;
  const auto [saved_layout, rest] = deserialize<std::pair<std::string, ConstBytes>>(*saved);
  if (saved_layout != layout()) return;
  std::vector<UpdateHistory> histories;
  ConstBytes round;
  std::tie(progress_, period_samples_, groups_, histories, round) =
      deserialize<std::tuple<Progress, std::int64_t, std::vector<Group>, std::vector<UpdateHistory>, ConstBytes>>(rest);
  for (std::size_t index = 0; SplitWeights::Member & member : weights_.members()) {
    member.update_square = histories.at(index).update_square;
    member.has_optimizer = histories.at(index++).has_optimizer != 0;
  }
  if (round.empty()) return;
  travelling_ = new_round();
  travelling_->restore(round);
}

}  // namespace poseidon
