#include "runtime/plan/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "core/math/tensor_view.h"
#include "runtime/plan/units.h"

namespace poseidon {
namespace {

/// The factors that `auto` keeps may exceed the size of the gradients by this much.
constexpr double spare_memory_bytes = 32 * mebibyte;

/// Takes layers one by one, and gives each the scheme that adds least to the step. The workers' and the servers' links
/// work side by side, so a layer is free on the servers' for as long as the workers' are busier.
class Planner {
 public:
  Planner(const CostModel& costs, const Config& config, double memory_bytes)
      : costs_(costs), config_(config), memory_left_bytes_(memory_bytes) {}

  Choice choose(const Layer& layer) {
    Choice choice = decide(layer);
    const Cost cost = costs_.estimate(choice.scheme, layer);
    worker_link_s_ += cost.worker_link_s;
    server_link_s_ += cost.server_link_s;
    memory_left_bytes_ -= cost.memory_bytes;
    return make_choice(choice.scheme, std::move(choice.why), layer, costs_, config_);
  }

 private:
  [[nodiscard]] Choice decide(const Layer& layer) const {
    if (layer.factors == FactorKind::sparse) return {.scheme = SchemeKind::sfb, .why = "its gradient is sparse"};
    const bool has_factors = layer.factors != FactorKind::none && rebuilds_alike(layer, costs_);
    if (config_.scheme && (config_.scheme != SchemeKind::sfb || has_factors)) {
      return {.scheme = *config_.scheme, .why = "set by 'scheme'"};
    }
    const std::string obstacle = obstacle_to_factors(layer);
    if (costs_.workers() == 1) {
      // A trace then has the time of each layer's product, for psd_predict.
      const bool times_product = obstacle.empty() && !config_.trace.empty();
      return {.scheme = times_product ? SchemeKind::sfb : SchemeKind::allreduce, .why = "one worker: nothing travels"};
    }
    std::vector<std::pair<double, SchemeKind>> times{{added_s(SchemeKind::allreduce, layer), SchemeKind::allreduce}};
    if (costs_.servers() > 0) times.emplace_back(added_s(SchemeKind::ps, layer), SchemeKind::ps);
    if (obstacle.empty()) times.emplace_back(added_s(SchemeKind::sfb, layer), SchemeKind::sfb);
    std::stable_sort(times.begin(), times.end(), [](const auto& a, const auto& b) { return a.first < b.first; });

    std::string why;
    for (const auto& [seconds, scheme] : times) {
      why += fmt::format("{}{} {}", why.empty() ? "" : ", ", name_of(scheme), format_time(seconds));
    }
    return {.scheme = times.front().second, .why = obstacle.empty() ? why : why + "; " + obstacle};
  }

  [[nodiscard]] std::string obstacle_to_factors(const Layer& layer) const {
    if (layer.factors == FactorKind::none) return "no factors";
    if (!config_.use_sfb) return "'use_sfb' is off";
    if (!rebuilds_alike(layer, costs_)) return "the workers round products differently";
    if (layer.total_rows == 0) return "no factor rows expected";
    if (layer.factors == FactorKind::linear && layer.weights.dtype == DType::float64) return "no fast float64 GEMM";
    if (static_cast<double>(layer.most_rows) * static_cast<double>(factor_row_bytes(layer)) >
        costs_.most_factor_bytes(layer)) {
      return "factors larger than dense";
    }
    if (costs_.estimate(SchemeKind::sfb, layer).memory_bytes > memory_left_bytes_) return "factors too large to keep";
    return {};
  }

  [[nodiscard]] double added_s(SchemeKind scheme, const Layer& layer) const {
    const Cost cost = costs_.estimate(scheme, layer);
    const double link_s = std::max(worker_link_s_ + cost.worker_link_s, server_link_s_ + cost.server_link_s);
    return link_s - std::max(worker_link_s_, server_link_s_) + cost.product_s + cost.adding_s + cost.latency_s;
  }

  const CostModel& costs_;
  const Config& config_;
  double memory_left_bytes_;
  double worker_link_s_ = 0;
  double server_link_s_ = 0;
};

std::string format_heading(const CostModel& costs) {
  const auto counted = [](int count, const char* noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
  };
  const std::optional<GpuRates>& gpu = costs.gpu();
  std::string heading = fmt::format("Plan for {} and {}", counted(costs.workers(), gpu ? "GPU worker" : "worker"),
                                    counted(costs.servers(), "server"));
  if (costs.workers() == 1) return heading;
  const Rates& rates = costs.rates();
  const char* path = gpu && gpu->uses_nccl ? "NCCL" : costs.one_host() ? "shared memory" : "link";
  const std::string copies = gpu ? fmt::format(", copies {:.1f} GB/s", gpu->copy_bytes_per_s * 1e-9) : "";
  return heading + fmt::format(" ({} {:.2f} Gbit/s, latency {}, GEMM {:.0f} GFLOP/s{})", path,
                               rates.link_bytes_per_s * 8e-9, format_time(rates.latency_s),
                               rates.gemm_flops_per_s * 1e-9, copies);
}

}  // namespace

bool rebuilds_alike(const Layer& layer, const CostModel& costs) {
  return layer.factors != FactorKind::linear || costs.rates().unlike_rounding.empty();
}

Choice make_choice(SchemeKind scheme, std::string why, const Layer& layer, const CostModel& costs,
                   const Config& config) {
  const bool is_limited =
      scheme == SchemeKind::sfb && !config.scheme && costs.workers() > 1 && layer.factors != FactorKind::sparse;
  return {scheme, static_cast<std::uint64_t>(std::llround(costs.estimate(scheme, layer).bytes_sent)), std::move(why),
          is_limited ? std::optional(costs.most_factor_bytes(layer)) : std::nullopt};
}

std::vector<Choice> choose_schemes(std::span<const Layer> layers, const CostModel& costs, const Config& config) {
  double gradient_bytes = 0;
  for (const Layer& layer : layers) {
    if (layer.factors != FactorKind::sparse) gradient_bytes += static_cast<double>(layer.weights.size_bytes());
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

std::vector<std::vector<std::size_t>> form_buckets(std::span<const Layer> layers, std::span<const Choice> choices) {
  struct Open {
    std::size_t bucket = 0;
    std::size_t size_bytes = fused_bucket_bytes + 1;
  };
  std::map<std::pair<SchemeKind, DType>, Open> open;
  std::vector<std::vector<std::size_t>> buckets;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const std::size_t size_bytes = layers[index].weights.size_bytes();
    if (choices[index].scheme == SchemeKind::sfb || size_bytes >= fused_tensor_bytes) {
      buckets.push_back({index});
      continue;
    }
    Open& current = open[{choices[index].scheme, layers[index].weights.dtype}];
    if (current.size_bytes + size_bytes > fused_bucket_bytes) {
      current = {buckets.size(), 0};
      buckets.emplace_back();
    }
    buckets[current.bucket].push_back(index);
    current.size_bytes += size_bytes;
  }
  return buckets;
}

std::string format_plan(std::span<const Layer> layers, std::span<const Choice> choices, const CostModel& costs) {
  using Row = std::array<std::string, 5>;
  std::vector<Row> rows{{"layer", "shape", "scheme", "bytes", "why"}};
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const Choice& choice = choices[index];
    rows.push_back({layers[index].name, describe(layers[index].weights.shape), std::string(name_of(choice.scheme)),
                    format_bytes(static_cast<double>(choice.bytes_per_step)), choice.why});
  }
  std::array<std::size_t, 4> widths{};
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string table = format_heading(costs) + "\n";
  for (const Row& row : rows) {
    table += fmt::format("  {:<{}}  {:<{}}  {:<{}}  {:>{}}  {}\n", row[0], widths[0], row[1], widths[1], row[2],
                         widths[2], row[3], widths[3], row[4]);
  }
  const std::string& unlike = costs.rates().unlike_rounding;
  return unlike.empty()
             ? table
             : fmt::format("{}  Linear layers go dense, so that the replicas stay equal: {}\n", table, unlike);
}

}  // namespace poseidon
