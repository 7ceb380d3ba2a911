#include "core/scheme/cost.h"

#include <algorithm>
#include <limits>
#include <map>

#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

/// One-way trips before the first byte of a result is back, beyond those of the data itself: the roll call and a grant.
constexpr double opening_trips = 2;
/// The request, the block and its result. A server that was idle also has to wake.
constexpr double server_trips = 5;

/// Of a dense exchange's latency, how much falls to the layer.
double latency_share(const Layer& layer) {
  const std::size_t size_bytes = layer.weights.size_bytes();
  return size_bytes < fused_tensor_bytes ? static_cast<double>(size_bytes) / fused_bucket_bytes : 1;
}

double fused_bytes(const Layer& layer) {
  return layer.weights.size_bytes() < fused_tensor_bytes ? static_cast<double>(layer.weights.size_bytes()) : 0;
}

}  // namespace

std::size_t factor_row_bytes(const Layer& layer) {
  const Shape& shape = layer.weights.shape;
  const std::size_t value_bytes = size_of(layer.weights.dtype);
  return layer.factors == FactorKind::linear ? (shape[0] + shape[1]) * value_bytes
                                             : sizeof(std::int64_t) + shape[1] * value_bytes;
}

CostModel::CostModel(const Placement& placement, const Rates& host, const std::optional<GpuRates>& gpu)
    : host_(host),
      gpu_(gpu),
      workers_(static_cast<int>(placement.worker_hosts.size())),
      servers_(static_cast<int>(placement.server_hosts.size())) {
  std::map<int, double> workers_on;
  for (const int number : placement.worker_hosts) ++workers_on[number];
  one_host_ = workers_on.size() == 1;
  const bool pooled = pools_workers(placement);
  for (const auto& [number, count] : workers_on) {
    crossings_ = std::max(crossings_, count * (workers_ - count));
    if (pooled) group_size_ = std::max(group_size_, count);
  }
  if (one_host_ || (gpu && gpu->uses_nccl)) crossings_ = workers_ - 1;
  if (servers_ == 0) return;

  const std::vector<double> shares = shard_shares(placement);
  std::map<int, double> share_on;
  for (int server = 0; server < servers_; ++server) {
    const int number = placement.server_hosts[server];
    if (workers_on.contains(number)) nearby_share_ = std::max(nearby_share_, share_on[number] += shares[server]);
  }
  // On one host every byte is copied to a server and back, and no link could do better.
  shard_loads_ = one_host_ ? ShardLoads{.worker_hosts = 2} : shard_loads(placement);
}

double CostModel::most_factor_bytes(const Layer& layer) const {
  return workers_ == 1 ? std::numeric_limits<double>::infinity() : estimate_allreduce(layer).bytes_sent / crossings_;
}

double CostModel::rebuild_s(const Layer& layer, std::int64_t rows) const {
  if (layer.factors == FactorKind::none) return 0;
  const auto count = static_cast<double>(rows);
  if (layer.factors == FactorKind::linear) {
    return 2 * count * static_cast<double>(layer.weights.count()) / rates().gemm_flops_per_s;
  }
  const auto row_bytes = static_cast<double>(layer.weights.shape[1] * size_of(layer.weights.dtype));
  if (layer.factors == FactorKind::sparse) return count * row_bytes / rates().add_bytes_per_s;
  // The other rows are cleared, which is about twice as quick as adding.
  return (count * row_bytes + static_cast<double>(layer.weights.size_bytes()) / 2) / rates().add_bytes_per_s;
}

Cost CostModel::estimate(SchemeKind scheme, const Layer& layer) const {
  if (scheme == SchemeKind::sfb) return estimate_factors(layer);
  return scheme == SchemeKind::ps ? estimate_servers(layer) : estimate_allreduce(layer);
}

Cost CostModel::estimate_allreduce(const Layer& layer) const {
  const double share_bytes = static_cast<double>(layer.weights.size_bytes()) * (workers_ - 1) / workers_;
  // Over NCCL, the sums of a 16-bit type travel as float32.
  const double sent_bytes = share_bytes * (gpu_ && gpu_->uses_nccl && is_half(layer.weights.dtype) ? 3 : 2);
  const double trips = (opening_trips + 2 * (workers_ - 1)) * latency_share(layer);
  return {.worker_link_s = sent_bytes / rates().link_bytes_per_s,
          .product_s = rebuild_s(layer, layer.most_rows),
          .adding_s = share_bytes / rates().add_bytes_per_s,
          .latency_s = trips * rates().latency_s,
          .bytes_sent = sent_bytes,
          .memory_bytes = fused_bytes(layer)};
}

Cost CostModel::estimate_servers(const Layer& layer) const {
  const auto own_bytes = static_cast<double>(layer.weights.size_bytes());
  const double bytes = own_bytes * (group_size_ > 1 && is_half(layer.weights.dtype) ? 2 : 1);
  const double link_s = bytes / host_.link_bytes_per_s;
  const double copy_s = gpu_ ? own_bytes / gpu_->copy_bytes_per_s : 0;
  // A server beside a worker takes that host's time: it reads every worker's copy, and copies to and from its own.
  const double passes = nearby_share_ * (workers_ / group_size_ + 2) + (group_size_ > 1 ? 2 : 0);
  const double trips = (opening_trips + server_trips) * latency_share(layer);
  return {.worker_link_s = std::max(shard_loads_.worker_hosts * link_s, copy_s),
          .server_link_s = shard_loads_.server_hosts * link_s,
          .product_s = rebuild_s(layer, layer.most_rows),
          .adding_s = passes * bytes / host_.add_bytes_per_s,
          .latency_s = trips * std::max(host_.latency_s, rates().latency_s),
          .bytes_sent = bytes * (2 - 1 / group_size_),
          .memory_bytes = fused_bytes(layer)};
}

Cost CostModel::estimate_factors(const Layer& layer) const {
  const auto row_bytes = static_cast<double>(factor_row_bytes(layer));
  const double own_bytes = static_cast<double>(layer.most_rows) * row_bytes;
  return {.worker_link_s = crossings_ * own_bytes / rates().link_bytes_per_s,
          .product_s = rebuild_s(layer, layer.total_rows),
          .adding_s = own_bytes / rates().add_bytes_per_s,
          .latency_s = (opening_trips + 1) * rates().latency_s,
          .bytes_sent = own_bytes * (workers_ - 1),
          .memory_bytes = static_cast<double>(layer.total_rows) * row_bytes};
}

}  // namespace poseidon
