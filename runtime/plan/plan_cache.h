// The last plan for each of a session's models. A checkpoint carries these, since another plan would round differently.
#pragma once

#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "runtime/plan/plan.h"

namespace poseidon {

class PlanCache {
 public:
  struct Plan {
    std::vector<Choice> choices;
    bool is_new = false;  ///< Whether the schemes differ from this session's last ones for such a model and code.
  };

  /// The checkpoint's plan, unless a layer's factors have over twice the rows that it was made for. Or else a new one.
  Plan choose(std::span<const Layer> layers, const CostModel& costs, const Config& config);

  /// The size of the GPUs' buckets and slices: the checkpoint's, or else the one for the link.
  std::size_t gpu_call_bytes(double link_bytes_per_s);

  /// As JSON.
  [[nodiscard]] std::string encode(const Placement& placement, const Config& config) const;
  /// Takes nothing from a job whose ranks stood otherwise, or whose settings allowed other schemes.
  void adopt(const std::string& encoded, const Placement& placement, const Config& config);
  /// Whether the job whose plans were adopted spanned several sites.
  [[nodiscard]] std::optional<bool> had_sites() const;

 private:
  struct Entry {
    std::vector<std::string> schemes;
    std::vector<std::int64_t> rows;
    int gradient_bits = 0;
    bool is_adopted = false;
  };

  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  /// By model and bits: the schemes that were shown last. `auto` may go to and fro between two compressions.
  std::map<std::pair<std::string, int>, std::vector<std::string>> shown_;
  std::optional<bool> had_sites_;
  std::size_t gpu_call_bytes_ = 0;
};

}  // namespace poseidon
