// The predicted step for each number of hosts, and the plan for one of them.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <numeric>
#include <set>

#include "predict/predict.h"
#include "runtime/plan/units.h"

namespace poseidon {
namespace {

struct Forecast {
  Profile profile;
  CostModel costs;
  std::vector<Choice> choices;
  double step_s = 0;
  Compression compression;
};

Compression compression_for(const Profile& profile, const CostModel& costs, const Config& config) {
  if (costs.workers == 1 || config.compression == 1) return {};
  const auto [first, last] = std::ranges::minmax(profile.times, {}, &LayerTimes::ready_s);
  const Workload model{profile.layers, costs, last.ready_s - first.ready_s};
  if (config.compression) return compression_for_ratio(*config.compression, {&model, 1}, config, Payloads::either);
  return compression_for_link(last.ready_s, {&model, 1}, config, Payloads::either);
}

Forecast forecast(Profile profile, int hosts, const Config& config) {
  std::vector<int> numbers(hosts);
  std::iota(numbers.begin(), numbers.end(), 0);
  CostModel costs({numbers, numbers}, profile.rates);
  for (Layer& layer : profile.layers) layer.total_rows = layer.most_rows * hosts;
  const Compression compression = compression_for(profile, costs, config);
  costs.gradient_bits = compression.bits;
  std::vector<Choice> choices = compression.of_updates() ? choices_for_updates(profile.layers, costs, compression)
                                                         : choose_schemes(profile.layers, costs, config);
  const double step_s = compression.of_updates() ? predict_step_of_updates_s(profile, costs, compression)
                                                 : predict_step_s(profile, costs, choices);
  return {std::move(profile), costs, std::move(choices), step_s, compression};
}

/// Each host keeps its batch, so the speed-up is in samples a second.
struct Point {
  int hosts = 1;
  double step_s = 0;
  double speedup = 0;
  double allreduce_step_s = 0;
  double allreduce_speedup = 0;
};

std::vector<Point> scaling_curve(const Profile& profile, int asked_hosts, const Config& config) {
  Config dense;
  dense.scheme = plain_allreduce().name;
  std::set<int> counts{asked_hosts};
  for (int hosts = 1; hosts <= most_predicted_hosts; hosts *= 2) counts.insert(hosts);
  const double alone_s = forecast(profile, 1, config).step_s;
  std::vector<Point> curve;
  for (const int hosts : counts) {
    const double step_s = forecast(profile, hosts, config).step_s;
    const double dense_s = forecast(profile, hosts, dense).step_s;
    curve.push_back({hosts, step_s, hosts * alone_s / step_s, dense_s, hosts * alone_s / dense_s});
  }
  return curve;
}

}  // namespace

std::string answer_as_text(const Profile& profile, int asked_hosts, const Config& config) {
  const Forecast asked = forecast(profile, asked_hosts, config);
  std::string text = "This is a prediction, not a measurement.\n\n";
  text += format_plan(asked.profile.layers, asked.choices, asked.costs);
  if (config.compression != 1) text += fmt::format("  Compression: {}\n", asked.compression.describe());
  if (const double bytes = profile.gathered_bytes; bytes > 0) {
    text += fmt::format("  Besides, {} of allgathers go to every other worker.\n", format_bytes(bytes));
  }
  text += "\n  hosts  predicted step  speed-up  by allreduce alone  speed-up\n";
  for (const Point& point : scaling_curve(profile, asked_hosts, config)) {
    text += fmt::format("{} {:>5}  {:>14}  {:>8.1f}  {:>18}  {:>8.1f}\n", point.hosts == asked_hosts ? '>' : ' ',
                        point.hosts, format_time(point.step_s), point.speedup, format_time(point.allreduce_step_s),
                        point.allreduce_speedup);
  }
  return text;
}

std::string answer_as_json(const Profile& profile, int asked_hosts, const Config& config) {
  const Forecast asked = forecast(profile, asked_hosts, config);
  nlohmann::ordered_json answer{{"hosts", asked_hosts}, {"predicted_step_ms", asked.step_s * 1e3}};
  answer["compression"] = asked.compression.describe();
  for (std::size_t index = 0; index < asked.choices.size(); ++index) {
    const Choice& choice = asked.choices[index];
    answer["plan"].push_back({{"name", asked.profile.layers[index].name},
                              {"scheme", choice.scheme->name},
                              {"bytes_per_step", choice.bytes_per_step}});
  }
  for (const Point& point : scaling_curve(profile, asked_hosts, config)) {
    answer["curve"].push_back({{"hosts", point.hosts},
                               {"predicted_step_ms", point.step_s * 1e3},
                               {"speedup", point.speedup},
                               {"allreduce_step_ms", point.allreduce_step_s * 1e3},
                               {"allreduce_speedup", point.allreduce_speedup}});
  }
  return answer.dump(2) + "\n";
}

}  // namespace poseidon
