#include "runtime/plan/plan_cache.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "core/math/tensor_view.h"
#include "core/transport/tree.h"

namespace poseidon {
namespace {

std::string model_key(std::span<const Layer> layers, bool on_gpu) {
  std::string text = on_gpu ? "GPU" : "host";
  for (const Layer& layer : layers) {
    text += fmt::format("\n{} {} {}", layer.name, describe(layer.weights), static_cast<int>(layer.factors));
  }
  return fmt::format("{:08x}", crc32_of(bytes_of(text)));
}

nlohmann::json cluster_of(const Placement& placement, const Config& config) {
  return {{"worker_hosts", placement.worker_hosts},
          {"server_hosts", placement.server_hosts},
          {"scheme", config.scheme},
          {"use_sfb", config.use_sfb}};
}

}  // namespace

PlanCache::Plan PlanCache::choose(std::span<const Layer> layers, const CostModel& costs, const Config& config) {
  const std::lock_guard lock(mutex_);
  const std::string key = model_key(layers, costs.gpu.has_value());
  Entry& entry = entries_[key];
  Plan plan;
  entry.is_adopted &= entry.gradient_bits == costs.gradient_bits && had_sites_.value_or(false) == (costs.sites > 1);
  for (std::size_t index = 0; entry.is_adopted && index < layers.size(); ++index) {
    const Layer& layer = layers[index];
    const SchemeType* scheme = find_scheme(entry.schemes.at(index));
    const bool factors_fit = layer.factors == FactorKind::sparse ||
                             (layer.total_rows <= 2 * entry.rows.at(index) && costs.rebuilds_alike(layer));
    entry.is_adopted = scheme != nullptr && (factors_fit || !scheme->sends_factors);
    if (entry.is_adopted) plan.choices.push_back(make_choice(*scheme, "as in the checkpoint", layer, costs, config));
  }
  if (!entry.is_adopted) {
    plan.choices = choose_schemes(layers, costs, config);
    entry = {.schemes = {}, .rows = {}, .gradient_bits = costs.gradient_bits};
    for (const Choice& choice : plan.choices) entry.schemes.emplace_back(choice.scheme->name);
    for (const Layer& layer : layers) entry.rows.push_back(layer.total_rows);
  }
  const auto [shown, is_first] = shown_.try_emplace({key, costs.gradient_bits});
  plan.is_new = std::exchange(shown->second, entry.schemes) != entry.schemes || is_first;
  return plan;
}

std::size_t PlanCache::gpu_call_bytes(double link_bytes_per_s) {
  const std::lock_guard lock(mutex_);
  if (gpu_call_bytes_ == 0) gpu_call_bytes_ = gpu_call_bytes_for(link_bytes_per_s);
  return gpu_call_bytes_;
}

std::optional<bool> PlanCache::had_sites() const {
  const std::lock_guard lock(mutex_);
  return had_sites_;
}

std::string PlanCache::encode(const Placement& placement, const Config& config) const {
  const std::lock_guard lock(mutex_);
  nlohmann::json models = nlohmann::json::object();
  for (const auto& [key, entry] : entries_) {
    models[key] = {{"schemes", entry.schemes}, {"rows", entry.rows}};
    if (entry.gradient_bits > 0) models[key]["bits"] = entry.gradient_bits;
  }
  nlohmann::json encoded{{"cluster", cluster_of(placement, config)}, {"models", models}};
  if (group_by(placement.worker_sites).size() > 1) encoded["has_sites"] = true;
  if (gpu_call_bytes_ > 0) encoded["gpu_call_bytes"] = gpu_call_bytes_;
  return encoded.dump();
}

void PlanCache::adopt(const std::string& encoded, const Placement& placement, const Config& config) {
  const std::lock_guard lock(mutex_);
  const nlohmann::json saved = nlohmann::json::parse(encoded);
  if (saved.at("cluster") != cluster_of(placement, config)) return;
  if (!saved.at("models").empty()) had_sites_ = saved.value("has_sites", false);
  if (gpu_call_bytes_ == 0) gpu_call_bytes_ = saved.value("gpu_call_bytes", std::size_t{0});
  for (const auto& [key, plan] : saved.at("models").items()) {
    entries_[key] = {plan.at("schemes"), plan.at("rows"), plan.value("bits", 0), /*is_adopted=*/true};
  }
}

}  // namespace poseidon
