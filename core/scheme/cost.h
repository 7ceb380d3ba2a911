// Predicts what a layer costs under a scheme. It needs no MPI, so it can be asked about any cluster.
#pragma once

#include <poseidon/gradient.h>

#include <cstdint>
#include <optional>
#include <string>

#include "core/scheme/shard_shares.h"
#include "core/settings/config.h"

namespace poseidon {

/// Dense tensors under this size are fused, into buckets of at most the second size.
constexpr std::size_t fused_tensor_bytes = std::size_t{128} << 10;
constexpr std::size_t fused_bucket_bytes = std::size_t{512} << 10;

/// The slowest of the workers' figures.
struct Rates {
  double latency_s = 0;
  /// Each way. Among workers that are all on one host, this is shared memory's rate.
  double link_bytes_per_s = 1;
  double gemm_flops_per_s = 1;
  double add_bytes_per_s = 1;
  /// Empty if all workers get the same bits from a product. Otherwise it names two that may not.
  std::string unlike_rounding = {};
};

struct GpuRates {
  /// Of the traffic among the workers, and of the GPU's own kernels.
  Rates rates;
  /// To the host and back, both at once.
  double copy_bytes_per_s = 1;
  bool uses_nccl = false;
};

struct Layer {
  std::string name;
  ConstTensor weights;  ///< The shape and type.
  FactorKind factors = FactorKind::none;
  std::int64_t most_rows = 0;   ///< On one worker.
  std::int64_t total_rows = 0;  ///< On all.
};

/// Of the factors of one row, in the weights' type.
std::size_t factor_row_bytes(const Layer& layer);

/// Of one step, from the moment at which backward has the layer's factors or gradient.
struct Cost {
  double worker_link_s = 0;  ///< On the busiest link of a host with a worker.
  double server_link_s = 0;  ///< On the busiest link of a host without one.
  double product_s = 0;      ///< Multiplying out factors: one's own before the traffic, or with `sfb` all after it.
  double adding_s = 0;       ///< Sums and copies, beside the traffic.
  double latency_s = 0;
  double bytes_sent = 0;    ///< By one worker, to other ranks.
  double memory_bytes = 0;  ///< Of the runtime's own, on one worker.
};

class CostModel {
 public:
  CostModel(const Placement& placement, const Rates& host, const std::optional<GpuRates>& gpu = {});

  /// `ps` needs a server, and `sfb` a layer with factors.
  [[nodiscard]] Cost estimate(SchemeKind scheme, const Layer& layer) const;
  /// The most that one worker's factors may be, if the busiest link is to carry no more than under `allreduce`.
  [[nodiscard]] double most_factor_bytes(const Layer& layer) const;
  /// From that many rows of factors to the gradient.
  [[nodiscard]] double rebuild_s(const Layer& layer, std::int64_t rows) const;

  [[nodiscard]] int workers() const { return workers_; }
  [[nodiscard]] int servers() const { return servers_; }
  /// Those of the model's device.
  [[nodiscard]] const Rates& rates() const { return gpu_ ? gpu_->rates : host_; }
  [[nodiscard]] const std::optional<GpuRates>& gpu() const { return gpu_; }
  [[nodiscard]] bool one_host() const { return one_host_; }

 private:
  [[nodiscard]] Cost estimate_allreduce(const Layer& layer) const;
  [[nodiscard]] Cost estimate_servers(const Layer& layer) const;
  [[nodiscard]] Cost estimate_factors(const Layer& layer) const;

  Rates host_;
  std::optional<GpuRates> gpu_;
  int workers_;
  int servers_;
  bool one_host_ = true;     ///< Whether all the workers share a host.
  double crossings_ = 0;     ///< How many copies of one worker's factors cross the busiest link.
  double nearby_share_ = 0;  ///< The most that the servers on one worker's host own.
  double group_size_ = 1;    ///< The most workers that pool their values for the servers.
  ShardLoads shard_loads_;
};

}  // namespace poseidon
