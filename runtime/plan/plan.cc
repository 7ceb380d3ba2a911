#include "runtime/plan/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "runtime/plan/units.h"

namespace poseidon {
namespace {

/// The factors that `auto` keeps may exceed the size of the gradients by this much.
constexpr double spare_memory_bytes = 32 * mebibyte;

/// `Budget::factor_bytes`.
double most_factor_bytes(const Layer& layer, const CostModel& costs) {
  if (costs.workers == 1) return std::numeric_limits<double>::infinity();
  const Cost dense = plain_allreduce().estimate(layer, costs);
  return dense.bytes_sent / dense.code.share / costs.crossings;  // A dense step has no code.
}

/// Takes layers one by one, and gives each the scheme that adds least to the step. The workers' and the servers' links
/// work side by side, so a layer is free on the servers' for as long as the workers' are busier.
class Planner {
 public:
  Planner(const CostModel& costs, const Config& config, double memory_bytes)
      : costs_(costs), config_(config), memory_left_bytes_(memory_bytes) {}

  Choice choose(const Layer& layer) {
    auto [scheme, why] = decide(layer);
    const Cost cost = scheme->estimate(layer, costs_);
    worker_link_s_ += cost.worker_link_s;
    server_link_s_ += cost.server_link_s;
    latency_s_ = std::max(latency_s_, cost.latency_s);
    memory_left_bytes_ -= cost.memory_bytes;
    return make_choice(*scheme, std::move(why), layer, costs_, config_);
  }

 private:
  [[nodiscard]] std::pair<const SchemeType*, std::string> decide(const Layer& layer) const {
    for (const SchemeType* scheme : all_schemes()) {
      if (layer.factors == FactorKind::sparse && scheme->sends_factors) return {scheme, "its gradient is sparse"};
    }
    const bool has_factors = layer.factors != FactorKind::none && costs_.rebuilds_alike(layer);
    if (forced_ != nullptr && (has_factors || !forced_->sends_factors)) return {forced_, "set by 'scheme'"};

    const Budget budget{most_factor_bytes(layer, costs_), memory_left_bytes_};
    const Cost coded = plain_allreduce().estimate(layer, costs_);
    std::multimap<double, const SchemeType*> by_time;
    std::string obstacles;
    for (const SchemeType* scheme : all_schemes()) {
      if (scheme->uses_servers() && costs_.servers == 0) continue;
      const std::string_view obstacle = scheme->obstacle ? scheme->obstacle(layer, costs_, config_, budget) : "";
      if (!obstacle.empty()) {
        obstacles += fmt::format("; {}", obstacle);
        continue;
      }
      // Whoever asks for compression wants few bytes, which exact factors may give too.
      const Cost cost = scheme->estimate(layer, costs_);
      if (coded.code.bits > 0 && scheme->sends_factors && cost.bytes_sent <= coded.bytes_sent) {
        return {scheme, "factors smaller than the code"};
      }
      if (cost.code.bits == coded.code.bits) by_time.emplace(added_s(cost, layer, *scheme), scheme);
    }
    if (costs_.workers == 1) {
      // With factors, a trace has the time of each layer's product, for psd_predict.
      const auto factors = std::ranges::find_if(by_time, [](const auto& each) { return each.second->sends_factors; });
      const bool times_product = factors != by_time.end() && !config_.trace.empty();
      return {times_product ? factors->second : &plain_allreduce(), "one worker: nothing travels"};
    }
    std::string why;
    for (const auto& [seconds, scheme] : by_time) {
      why += fmt::format("{}{} {}", why.empty() ? "" : ", ", scheme->name, format_time(seconds));
    }
    return {by_time.begin()->second, why + obstacles};
  }

  [[nodiscard]] double added_s(const Cost& cost, const Layer& layer, const SchemeType& scheme) const {
    // A short trip is mostly the hosts' own work, which each bucket needs. The buckets' long trips overlap.
    constexpr double longest_work_s = 0.002;
    const double share = scheme.sends_factors || cost.code.bits > 0 ? 1 : costs_.latency_share(layer);
    const double latency_s = share * std::min(cost.latency_s, longest_work_s) +
                             std::max(cost.latency_s - std::max(latency_s_, longest_work_s), 0.0);
    const double link_s = std::max(worker_link_s_ + cost.worker_link_s, server_link_s_ + cost.server_link_s);
    return link_s - std::max(worker_link_s_, server_link_s_) + cost.product_s + cost.adding_s + latency_s;
  }

  const CostModel& costs_;
  const Config& config_;
  const SchemeType* forced_ = find_scheme(config_.scheme);
  double memory_left_bytes_;
  double worker_link_s_ = 0;
  double server_link_s_ = 0;
  double latency_s_ = 0;  ///< The longest so far.
};

}  // namespace

Choice make_choice(const SchemeType& scheme, std::string why, const Layer& layer, const CostModel& costs,
                   const Config& config) {
  const bool is_limited =
      scheme.sends_factors && config.scheme == "auto" && costs.workers > 1 && layer.factors != FactorKind::sparse;
  const Cost cost = scheme.estimate(layer, costs);
  if (cost.code.bits > 0) why = fmt::format("{} bits a value; {}", cost.code.bits, why);
  if (cost.code.packing != Packing::none) why = (cost.code.share < 1 ? "packed; " : "in fewer hops; ") + why;
  return {&scheme, static_cast<std::uint64_t>(std::llround(cost.bytes_sent)), std::move(why),
          is_limited ? std::optional(most_factor_bytes(layer, costs)) : std::nullopt, cost.code};
}

std::vector<Choice> choose_schemes(std::span<const Layer> layers, const CostModel& costs, const Config& config) {
  double gradient_bytes = 0;
  for (const Layer& layer : layers) {
    if (layer.factors != FactorKind::sparse) gradient_bytes += layer.size_bytes();
  }
  std::vector<std::size_t> largest_first(layers.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::stable_sort(largest_first.begin(), largest_first.end(), [&](std::size_t a, std::size_t b) {
    return layers[a].weights.size_bytes() > layers[b].weights.size_bytes();
  });

  Planner planner(costs, config, gradient_bytes + spare_memory_bytes);
  std::vector<Choice> choices(layers.size());
  for (const std::size_t index : largest_first) choices[index] = planner.choose(layers[index]);
  return choices;
}

std::vector<std::vector<std::size_t>> form_buckets(std::span<const Layer> layers, std::span<const Choice> choices,
                                                   std::size_t most_bytes) {
  struct Open {
    std::optional<std::size_t> bucket;
    std::size_t room_bytes = 0;
  };
  std::map<std::pair<const SchemeType*, DType>, Open> open;
  std::vector<std::vector<std::size_t>> buckets;
  std::size_t earlier_bytes = 0;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const std::size_t size_bytes = layers[index].weights.size_bytes();
    const std::size_t bucket_bytes = bucket_bytes_after(earlier_bytes, most_bytes);
    earlier_bytes += size_bytes;
    // A lossy code would mix a bucket's members, of which some may have no gradient.
    if (choices[index].scheme->sends_factors || choices[index].code.bits > 0 || !is_fused(size_bytes, bucket_bytes)) {
      buckets.push_back({index});
      continue;
    }
    Open& current = open[{choices[index].scheme, layers[index].weights.dtype}];
    if (!current.bucket || size_bytes > current.room_bytes) {
      current = {buckets.size(), bucket_bytes};
      buckets.emplace_back();
    }
    buckets[current.bucket.value()].push_back(index);
    current.room_bytes -= size_bytes;
  }
  return buckets;
}

}  // namespace poseidon
