#include "runtime/trace/profile.h"

#include <omp.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

namespace poseidon {
namespace {

double median_of(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

/// `all_s` is the cost model's time for all workers' rows, and `own_s` for one's.
std::optional<double> own_product_s(const std::vector<double>& rebuild_s, double own_s, double all_s) {
  if (all_s <= 0 || rebuild_s.empty()) return std::nullopt;
  return median_of(rebuild_s) * own_s / all_s;
}

}  // namespace

std::optional<Profile> profile_of(std::span<const Span> spans, const TracedModel& model) {
  if (!model.rates || spans.empty()) return std::nullopt;
  const std::size_t count = model.layers.size();
  std::map<std::pair<Channel, LayerId>, std::size_t> indices;
  for (std::size_t index = 0; index < count; ++index) indices[{model.channels[index], model.ids[index]}] = index;

  const CostModel costs({{0}, {}}, *model.rates);
  std::vector<std::vector<double>> ready_s(count);
  std::vector<std::vector<double>> input_s(count);
  std::vector<std::vector<double>> rebuild_s(count);
  std::vector<double> gathered_bytes{0};  // In each step.
  Clock::time_point resumed = spans.front().begin;
  double computed_s = 0;
  std::size_t pushes = 0;
  for (const Span& span : spans) {
    if (!span.holds_program()) continue;
    const double gap_s = std::max(seconds_between(resumed, span.begin), 0.0);
    resumed = std::max(resumed, span.end);
    computed_s += gap_s;
    if (span.kind == Span::Kind::allgather) gathered_bytes.back() += static_cast<double>(span.sent_bytes);
    const auto found = indices.find({span.channel, span.layer});
    if (found == indices.end()) continue;
    const std::size_t index = found->second;
    if (span.kind == Span::Kind::rebuild) rebuild_s[index].push_back(seconds_between(span.begin, span.end));
    if (span.kind > Span::Kind::push) continue;
    const Layer& layer = model.layers[index];
    if (span.has_product) computed_s -= std::min(gap_s, costs.rebuild_s(layer, layer.most_rows));
    // The first step has no step before it.
    auto& times_s = span.kind == Span::Kind::push ? ready_s : input_s;
    if (pushes >= count) times_s[index].push_back(computed_s);
    if (span.kind != Span::Kind::push || ++pushes % count != 0) continue;
    computed_s = 0;
    gathered_bytes.push_back(0);
  }
  if (count == 0 || pushes < 2 * count) return std::nullopt;

  Profile profile{*model.rates, omp_get_max_threads(), median_of(gathered_bytes), model.layers};
  for (std::size_t index = 0; index < count; ++index) {
    LayerTimes& times = profile.times.emplace_back(LayerTimes{median_of(ready_s[index])});
    if (!input_s[index].empty()) times.input_s = std::min(median_of(input_s[index]), times.ready_s);
    const Layer& layer = model.layers[index];
    times.product_s = own_product_s(rebuild_s[index], costs.rebuild_s(layer, layer.most_rows),
                                    costs.rebuild_s(layer, layer.total_rows));
  }
  return profile;
}

nlohmann::ordered_json profile_json(const Profile& profile) {
  constexpr std::array factor_names{"none", "linear", "embedding", "sparse", "tied"};
  const auto ms = [](double seconds) { return std::round(seconds * 1e6) / 1e3; };
  auto layers = nlohmann::ordered_json::array();
  for (std::size_t index = 0; index < profile.layers.size(); ++index) {
    const Layer& layer = profile.layers[index];
    const LayerTimes& times = profile.times[index];
    nlohmann::ordered_json& entry = layers.emplace_back();
    entry["name"] = layer.name;
    entry["shape"] = layer.weights.shape;
    entry["dtype"] = name_of(layer.weights.dtype);
    entry["ready_ms"] = ms(times.ready_s);
    if (layer.factors == FactorKind::none) continue;
    entry["factors"] = factor_names.at(static_cast<std::size_t>(layer.factors));
    entry["rows"] = layer.most_rows;
    if (times.input_s) entry["input_ms"] = ms(*times.input_s);
    if (times.product_s) entry["product_ms"] = ms(*times.product_s);
  }
  return {{"gemm_gflops", profile.rates.gemm_flops_per_s / 1e9},
          {"add_gbytes_per_s", profile.rates.add_bytes_per_s / 1e9},
          {"threads", profile.threads},
          {"gathered_bytes", std::llround(profile.gathered_bytes)},
          {"layers", std::move(layers)}};
}

}  // namespace poseidon
