#include "runtime/cost.h"

#include <algorithm>
#include <map>

namespace poseidon {
namespace {

/// One-way trips before the first byte of a result is back, beyond those of the data itself: the roll call and a grant.
constexpr double opening_trips = 2;
/// The order, the block and its result. A server that was idle also has to wake.
constexpr double server_trips = 5;

}  // namespace

CostModel::CostModel(const Placement& placement, const Rates& rates)
    : rates_(rates),
      workers_(static_cast<int>(placement.worker_hosts.size())),
      servers_(static_cast<int>(placement.server_hosts.size())) {
  std::map<int, double> workers_on;
  for (const int host : placement.worker_hosts) ++workers_on[host];
  one_host_ = workers_on.size() == 1;
  for (const auto& [host, count] : workers_on) crossings_ = std::max(crossings_, count * (workers_ - count));
  if (one_host_) crossings_ = workers_ - 1;
  if (servers_ == 0) return;

  const std::vector<double> shares = shard_shares(placement);
  std::map<int, double> share_on;
  for (int server = 0; server < servers_; ++server) {
    const int host = placement.server_hosts[server];
    if (workers_on.contains(host)) nearby_share_ = std::max(nearby_share_, share_on[host] += shares[server]);
  }
  // On one host every byte is copied to a server and back, and no link could do better.
  shard_loads_ = one_host_ ? ShardLoads{.worker_hosts = 2} : shard_loads(placement);
}

double CostModel::rebuild_s(const Layer& layer, std::int64_t rows) const {
  if (layer.factors == FactorKind::none) return 0;
  const auto count = static_cast<double>(rows);
  if (layer.factors == FactorKind::linear) {
    return 2 * count * static_cast<double>(layer.weights.count()) / rates_.gemm_flops_per_s;
  }
  return count * static_cast<double>(layer.weights.shape[1] * size_of(layer.weights.dtype)) / rates_.add_bytes_per_s;
}

Cost CostModel::estimate(SchemeKind scheme, const Layer& layer) const {
  return scheme == SchemeKind::sfb ? estimate_factors(layer) : estimate_dense(scheme, layer);
}

Cost CostModel::estimate_dense(SchemeKind scheme, const Layer& layer) const {
  const auto bytes = static_cast<double>(layer.weights.size_bytes());
  const double link_s = bytes / rates_.link_bytes_per_s;
  const double add_s = bytes / rates_.add_bytes_per_s;
  const bool fused = layer.weights.size_bytes() < fused_tensor_bytes;
  const double latency_s = rates_.latency_s * (fused ? bytes / fused_bucket_bytes : 1);
  Cost cost{.other_s = rebuild_s(layer, layer.most_rows), .memory_bytes = fused ? bytes : 0};
  if (scheme == SchemeKind::allreduce) {
    const double others = static_cast<double>(workers_ - 1) / workers_;
    cost.bytes_sent = 2 * others * bytes;
    cost.worker_link_s = 2 * others * link_s;
    cost.other_s += others * add_s + (opening_trips + 2 * (workers_ - 1)) * latency_s;
  } else {
    cost.bytes_sent = bytes;
    cost.worker_link_s = shard_loads_.worker_hosts * link_s;
    cost.server_link_s = shard_loads_.server_hosts * link_s;
    // A server beside a worker takes that host's time: it reads every worker's copy, and copies to and from its own.
    cost.other_s += nearby_share_ * (workers_ + 2) * add_s + (opening_trips + server_trips) * latency_s;
  }
  return cost;
}

Cost CostModel::estimate_factors(const Layer& layer) const {
  const Shape& shape = layer.weights.shape;
  const std::size_t value_bytes = size_of(layer.weights.dtype);
  const auto row_bytes =
      static_cast<double>(layer.factors == FactorKind::linear ? (shape[0] + shape[1]) * value_bytes
                                                              : sizeof(std::int64_t) + shape[1] * value_bytes);
  const double own_bytes = static_cast<double>(layer.most_rows) * row_bytes;
  return {.worker_link_s = crossings_ * own_bytes / rates_.link_bytes_per_s,
          .other_s = rebuild_s(layer, layer.total_rows) + own_bytes / rates_.add_bytes_per_s +
                     (opening_trips + 1) * rates_.latency_s,
          .bytes_sent = own_bytes * (workers_ - 1),
          .memory_bytes = static_cast<double>(layer.total_rows) * row_bytes};
}

}  // namespace poseidon
