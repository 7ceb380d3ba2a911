#include "runtime/trace/worker_stats.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/settings/config_value.h"
#include "runtime/plan/units.h"

namespace poseidon {
namespace {

using Waits = std::map<int, double>;

double total_of(const Waits& waits) {
  double total_s = 0;
  for (const auto& [cause, seconds] : waits) total_s += seconds;
  return total_s;
}

/// As in "1.2 s for traffic: "fc2" 0.8 s, "fc1" 0.3 s". A cause of under a twentieth is left out.
std::string longest_waits(const Waits& waits, std::string_view what, const std::function<std::string(int)>& name) {
  constexpr std::size_t most_causes = 3;
  std::vector<std::pair<int, double>> causes(waits.begin(), waits.end());
  std::ranges::sort(causes, std::greater(), &std::pair<int, double>::second);
  const double total_s = total_of(waits);
  std::string text = fmt::format("  {} for {}", format_time(total_s), what);
  for (std::size_t place = 0; place < std::min(causes.size(), most_causes); ++place) {
    const auto [cause, seconds] = causes[place];
    if (place > 0 && seconds < total_s / 20) break;
    text += fmt::format("{} {} {}", place == 0 ? ":" : ",", name(cause), format_time(seconds));
  }
  return text;
}

std::string savings(const WorkerStats& mean) {
  const std::string traffic = format_bytes(mean.traffic_bytes);
  const std::string dense = format_bytes(mean.allreduce_bytes);
  const std::string text = fmt::format("  {} of traffic a worker, ", traffic);
  if (traffic == dense) return text + "as with plain allreduce";
  const double saved = 1 - mean.traffic_bytes / mean.allreduce_bytes;
  if (saved < 0) return text + fmt::format("against {} with plain allreduce", dense);
  return text + fmt::format("against {} with plain allreduce: {:.1f}% saved", dense, 100 * saved);
}

}  // namespace

std::vector<std::string> summarise(std::span<const WorkerStats> all_stats, std::span<const std::string> layer_names,
                                   const std::function<std::string(int)>& rank_name) {
  const auto workers = static_cast<double>(all_stats.size());
  WorkerStats mean;
  for (const WorkerStats& stats : all_stats) {
    mean.total_s += stats.total_s / workers;
    mean.traffic_bytes += stats.traffic_bytes / workers;
    mean.allreduce_bytes += stats.allreduce_bytes / workers;
    for (const auto& [rank, seconds] : stats.waited_for_rank_s) mean.waited_for_rank_s[rank] += seconds / workers;
    for (const auto& [layer, seconds] : stats.waited_for_layer_s) mean.waited_for_layer_s[layer] += seconds / workers;
  }
  const auto layer_name = [&](LayerId layer) {
    return layer == no_layer ? "collectives" : excerpt(layer_names[layer]);
  };
  const double waited_s = total_of(mean.waited_for_rank_s) + total_of(mean.waited_for_layer_s);
  return {fmt::format("summary: in {}, a worker waited {} ({:.0f}%)", format_time(mean.total_s), format_time(waited_s),
                      100 * waited_s / mean.total_s),
          longest_waits(mean.waited_for_rank_s, "other workers", rank_name),
          longest_waits(mean.waited_for_layer_s, "traffic", layer_name), savings(mean)};
}

}  // namespace poseidon
