#include "runtime/plan/compression.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/code/quantiser.h"

namespace poseidon {
namespace {

/// From the mildest to the strongest. docs/compression.md has what each costs in loss.
constexpr auto gradient_ladder = std::to_array<Compression>({{}, {8}, {4}, {2}});
constexpr auto update_ladder = std::to_array<Compression>({{4, 1}, {2, 1}, {1, 1}});

/// What `auto` may take: all that has been shown to stay within 2% of the exact loss, for that many workers.
std::vector<Compression> ladder_for(int workers, Payloads payloads) {
  constexpr int most_workers_tried = 4;
  std::vector<Compression> ladder;
  if (payloads != Payloads::updates) ladder.assign(gradient_ladder.begin(), gradient_ladder.end() - 1);
  if (payloads == Payloads::updates || (payloads == Payloads::either && workers <= most_workers_tried)) {
    ladder.insert(ladder.end(), update_ladder.begin(), update_ladder.end());
  }
  return ladder;
}

/// One for each layer.
std::vector<Cost> costs_under(Compression compression, const Workload& model, const Config& config) {
  std::vector<Cost> all;
  if (compression.of_updates()) {
    for (const Layer& layer : model.layers) all.push_back(estimate_updates(layer, model.costs, compression));
    return all;
  }
  CostModel costs = model.costs;
  costs.gradient_bits = compression.bits;
  for (const Choice& choice : choose_schemes(model.layers, costs, config)) {
    all.push_back(choice.scheme->estimate(model.layers[all.size()], costs));
  }
  return all;
}

double bytes_under(Compression compression, std::span<const Workload> models, const Config& config) {
  double bytes = 0;
  for (const Workload& model : models) {
    for (const Cost& cost : costs_under(compression, model, config)) bytes += cost.bytes_sent;
  }
  return bytes;
}

/// How long gradients still travel after backward. That goes from the last layer to the first, and is taken to spend
/// on each a time that goes by its size. A table takes none.
double wait_after_backward_s(const Workload& model, std::span<const Cost> costs) {
  const auto work = [](const Layer& layer) {
    return layer.factors == FactorKind::none || layer.factors == FactorKind::linear ? layer.size_bytes() : 0;
  };
  double all_work = 1;
  for (const Layer& layer : model.layers) all_work += work(layer);
  double link_s = 0;
  double computing_s = 0;
  double wait_s = 0;
  for (std::size_t index = 0; index < costs.size(); ++index) {
    link_s += std::max(costs[index].worker_link_s, costs[index].server_link_s);
    wait_s = std::max(wait_s, link_s + costs[index].latency_s - computing_s);
    computing_s += model.backward_s * work(model.layers[index]) / all_work;
  }
  return wait_s;
}

bool hides(Compression compression, double compute_s, std::span<const Workload> models, const Config& config) {
  double seconds = 0;
  for (const Workload& model : models) {
    const std::vector<Cost> costs = costs_under(compression, model, config);
    if (!compression.of_updates()) seconds += wait_after_backward_s(model, costs);
    for (const Cost& cost : costs) seconds += compression.of_updates() ? cost.worker_link_s : 0;
  }
  return seconds <= (compression.of_updates() ? compute_s : tolerable_wait_s(compute_s));
}

}  // namespace

Compression compression_for_ratio(double ratio, std::span<const Workload> models, const Config& config,
                                  Payloads payloads) {
  const auto mildest_in = [&](std::span<const Compression> ladder) {
    const auto suffices = [&](Compression each) { return ratio <= (each.bits == 0 ? 1 : 32 / each.bits); };
    return *std::find_if(ladder.begin(), ladder.end() - 1, suffices);
  };
  if (payloads == Payloads::gradients || (payloads == Payloads::either && ratio <= strongest_mild_ratio)) {
    return mildest_in(gradient_ladder);
  }
  const Compression updates{mildest_in(update_ladder).bits, static_cast<std::uint16_t>(std::ceil(ratio / 32))};
  if (payloads == Payloads::updates) return updates;
  const double update_bytes = bytes_under(updates, models, config);
  for (const Compression gradients : std::span(gradient_ladder).first(gradient_ladder.size() - 1)) {
    if (bytes_under(gradients, models, config) <= update_bytes) return gradients;
  }
  return updates;
}

Compression compression_for_link(double compute_s, std::span<const Workload> models, const Config& config,
                                 Payloads payloads) {
  const CostModel& costs = models.front().costs;
  const std::vector<Compression> ladder = ladder_for(costs.workers, payloads);
  if (costs.one_host) return ladder.front();
  // Where nothing hides the traffic, a stronger code is worth its loss only if it saves a good part of the bytes.
  Compression smallest = ladder.front();
  for (const Compression each : ladder) {
    if (hides(each, compute_s, models, config)) return each;
    if (bytes_under(each, models, config) < 0.75 * bytes_under(smallest, models, config)) smallest = each;
  }
  return smallest;
}

bool is_stronger(Compression a, Compression b) {
  const auto strength = [](Compression each) { return std::pair(each.period, each.bits == 0 ? 0 : 32 / each.bits); };
  return strength(a) > strength(b);
}

Cost estimate_updates(const Layer& layer, const CostModel& costs, Compression compression) {
  const double bytes = static_cast<double>(quantised_bytes(compression.bits, layer.weights.count())) * 2 *
                       (costs.workers - 1) / costs.workers / compression.period;
  const double link_bytes = bytes * costs.direct_crossings();
  return {.worker_link_s = link_bytes / costs.host.link_bytes_per_s,
          .bytes_sent = costs.sites > 1 ? link_bytes : bytes};
}

std::vector<Choice> choices_for_updates(std::span<const Layer> layers, const CostModel& costs,
                                        Compression compression) {
  std::vector<Choice> choices;
  for (const Layer& layer : layers) {
    const double bytes = estimate_updates(layer, costs, compression).bytes_sent;
    choices.push_back({.bytes_per_step = static_cast<std::uint64_t>(bytes), .why = compression.describe()});
  }
  return choices;
}

}  // namespace poseidon
