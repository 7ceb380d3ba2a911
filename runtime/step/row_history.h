// Follows how many factor rows a layer has in a step, and says when the plan is out of date.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace poseidon {

class RowHistory {
 public:
  /// For each step in which the layer had a gradient. `is_mixed` says that a dense part came beside factors that
  /// travelled, as from an L2 term. Such a step counts as having no rows, and so do all after four in a row.
  void note(std::int64_t rows, bool goes_by_factors, bool is_mixed) {
    if (goes_by_factors) mixed_steps_ = is_mixed ? mixed_steps_ + 1 : 0;
    if (recent_.size() == patience_steps) recent_.erase(recent_.begin());
    recent_.push_back(is_mixed || mixed_steps_ >= 4 ? 0 : rows);
  }

  /// Whether the count has been off by more than half for good, and not just for an epoch's last batch.
  [[nodiscard]] bool has_changed() const {
    const auto is_off = [&](std::int64_t rows) { return 2 * std::max(rows, planned_) > 3 * std::min(rows, planned_); };
    return recent_.size() == patience_steps && std::ranges::all_of(recent_, is_off);
  }

  /// The count for a new plan: the median of the recent ones.
  std::int64_t plan() {
    std::vector<std::int64_t> sorted = recent_;
    std::ranges::sort(sorted);
    if (!sorted.empty()) planned_ = sorted[(sorted.size() - 1) / 2];
    return planned_;
  }

 private:
  static constexpr std::size_t patience_steps = 8;

  std::vector<std::int64_t> recent_;
  std::int64_t planned_ = 0;
  int mixed_steps_ = 0;
};

}  // namespace poseidon
