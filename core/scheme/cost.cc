#include "core/scheme/cost.h"

#include <algorithm>
#include <map>

#include "core/math/tensor_view.h"
#include "core/transport/tree.h"

namespace poseidon {

CostModel::CostModel(const Placement& placement, const Rates& host_rates, const std::optional<GpuRates>& gpu_rates)
    : host(host_rates),
      gpu(gpu_rates),
      rates(gpu ? gpu->rates : host),
      workers(static_cast<int>(placement.worker_hosts.size())),
      servers(static_cast<int>(placement.server_hosts.size())) {
  std::map<int, double> workers_on;
  for (const int number : placement.worker_hosts) ++workers_on[number];
  one_host = workers_on.size() == 1;
  const bool pooled = pools_workers(placement);
  for (const auto& [number, count] : workers_on) {
    crossings = std::max(crossings, count * (workers - count));
    if (pooled) group_size = std::max(group_size, count);
  }
  if (!one_host) direct_crossings_ = crossings / (workers - 1);
  if (const auto groups = group_by(placement.worker_sites); groups.size() > 1) {
    sites = static_cast<int>(groups.size());
    rates.link_bytes_per_s = host.link_bytes_per_s;
    rates.latency_s = host.latency_s;
    crossings = direct_crossings_ = 0;
    for (const std::vector<int>& site : groups) {
      const auto count = static_cast<double>(site.size());
      // A worker's part goes to one worker of each other site, which passes it on.
      crossings = std::max({crossings, count * (sites - 1), workers - count});
      direct_crossings_ = std::max(direct_crossings_, count * (workers - count) / (workers - 1));
    }
  }
  if (one_host || uses_nccl()) crossings = workers - 1;
  if (servers == 0) return;

  const std::vector<double> shares = shard_shares(placement);
  std::map<int, double> share_on;
  for (int server = 0; server < servers; ++server) {
    const int number = placement.server_hosts[server];
    if (workers_on.contains(number)) nearby_share = std::max(nearby_share, share_on[number] += shares[server]);
  }
  // On one host every byte is copied to a server and back, and no link could do better.
  server_loads = one_host ? ShardLoads{.worker_hosts = 2} : shard_loads(placement);
}

double CostModel::roll_call_trips() const {
  // Among sites, only one of the trips crosses the slow link.
  return sites > 1 ? 1 : poseidon::roll_call_trips(workers);
}

double CostModel::fused_bytes(const Layer& layer) const {
  const std::size_t bucket_bytes = bucket_bytes_after(layer.earlier_bytes, most_bucket_bytes());
  return is_fused(layer.weights.size_bytes(), bucket_bytes) ? layer.size_bytes() : 0;
}

double CostModel::latency_share(const Layer& layer) const {
  const std::size_t bucket_bytes = bucket_bytes_after(layer.earlier_bytes, most_bucket_bytes());
  return is_fused(layer.weights.size_bytes(), bucket_bytes) ? layer.size_bytes() / static_cast<double>(bucket_bytes)
                                                            : 1;
}

double CostModel::rebuild_s(const Layer& layer, std::int64_t rows) const {
  if (layer.factors == FactorKind::none) return 0;
  const auto count = static_cast<double>(rows);
  if (has_product(layer.factors)) {
    double flops_per_s = rates.gemm_flops_per_s;
    if (gpu && is_half(layer.factor_type())) flops_per_s = gpu->half_gemm_flops_per_s;
    if (gpu && layer.factor_type() == DType::float32 && layer.allow_tf32) flops_per_s = gpu->tf32_gemm_flops_per_s;
    return 2 * count * static_cast<double>(layer.weights.count()) / flops_per_s;
  }
  const auto row_bytes = static_cast<double>(layer.weights.shape[1] * size_of(layer.weights.dtype));
  if (layer.factors == FactorKind::sparse) return count * row_bytes / rates.add_bytes_per_s;
  // The other rows are cleared, which is about twice as quick as adding.
  return (count * row_bytes + layer.size_bytes() / 2) / rates.add_bytes_per_s;
}

}  // namespace poseidon
