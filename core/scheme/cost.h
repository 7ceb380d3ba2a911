// The terms in which a scheme predicts what a layer costs. They need no MPI, so they can describe any cluster.
#pragma once

#include <poseidon/gradient.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/scheme/shard_shares.h"

namespace poseidon {

/// Small dense tensors are fused into buckets. This is the most that one holds on the host; a GPU's may be larger.
constexpr std::size_t host_bucket_bytes = std::size_t{512} << 10;
/// The first layers leave last, when no backward is left to hide them. So a bucket is no larger than all layers before.
constexpr std::size_t bucket_bytes_after(std::size_t earlier_bytes, std::size_t most_bytes) {
  return std::clamp(earlier_bytes, host_bucket_bytes, most_bytes);
}
constexpr bool is_fused(std::size_t tensor_bytes, std::size_t bucket_bytes) { return tensor_bytes < bucket_bytes / 4; }

/// A call to NCCL has a fixed cost, so it should take some milliseconds of the link. The order of its sums depends on
/// its size, so there are only four sizes, which change at rates that lie far from those of common links.
constexpr std::size_t gpu_call_bytes_for(double link_bytes_per_s) {
  std::size_t size_bytes = std::size_t{64} << 20;
  while (size_bytes > (1 << 20) && static_cast<double>(size_bytes) > 0.008 * link_bytes_per_s) size_bytes /= 4;
  return size_bytes;
}

/// The slowest of the workers' figures.
struct Rates {
  double latency_s = 0;  ///< One way.
  /// Each way. Among workers that are all on one host, this is shared memory's rate. Among sites, it is their link's.
  double link_bytes_per_s = 1;
  double gemm_flops_per_s = 1;
  double add_bytes_per_s = 1;
  /// Empty if all workers get the same bits from a product. Otherwise it names two that may not.
  std::string unlike_rounding = {};
  /// Lines for the plan, which name the sites and the hosts with slow links.
  std::vector<std::string> about_sites = {};
};

struct GpuRates {
  /// Of the traffic among the workers, and of the GPU's own kernels.
  Rates rates;
  /// To the host and back, both at once.
  double copy_bytes_per_s = 1;
  bool uses_nccl = false;
  /// `rates` has that of float32.
  double half_gemm_flops_per_s = 1;
  double tf32_gemm_flops_per_s = 1;
  std::size_t call_bytes = 0;  ///< From `gpu_call_bytes_for`, or from a checkpoint.
};

/// How far a lossless code goes: to 16-bit types where the values fit one, or on to packed exponents.
enum class Packing : std::uint8_t { none, narrow, exponents };

/// What a scheme does to the bytes that it moves.
struct Code {
  int bits = 0;  ///< For each value, in a lossy code.
  Packing packing = Packing::none;
  double share = 1;  ///< The part of the bytes that is expected to be left.
};

/// Smaller tensors have too few bytes to be worth any loss.
constexpr std::size_t least_lossy_values = 4096;

struct Layer {
  std::string name;
  ConstTensor weights;  ///< The shape and type.
  FactorKind factors = FactorKind::none;
  std::int64_t most_rows = 0;   ///< On one worker.
  std::int64_t total_rows = 0;  ///< On all.
  std::string why_no_factors = {};
  std::optional<DType> expected_factor_type = {};
  bool allow_tf32 = false;
  std::size_t earlier_bytes = 0;  ///< Of the weights of all layers before it.
  bool fits_16_bits = false;      ///< Expected of a float32 gradient.
  bool stays_exact = false;

  [[nodiscard]] DType factor_type() const { return expected_factor_type.value_or(weights.dtype); }
  [[nodiscard]] double size_bytes() const { return static_cast<double>(weights.size_bytes()); }
};

/// Of one step, from the moment at which backward has the layer's factors or gradient.
struct Cost {
  double worker_link_s = 0;  ///< On the busiest link of a host with a worker.
  double server_link_s = 0;  ///< On the busiest link of a host without one.
  double product_s = 0;      ///< Multiplying out factors: one's own before the traffic, or with `sfb` all after it.
  double adding_s = 0;       ///< Sums and copies, beside the traffic.
  double latency_s = 0;      ///< From the last byte's leaving until the result is there.
  double bytes_sent = 0;     ///< By one worker, to other ranks. Among sites: by one site, to the others.
  double memory_bytes = 0;   ///< Of the runtime's own, on one worker.
  Code code = {};
};

/// A cluster, as far as the costs depend on it.
struct CostModel {
  CostModel(const Placement& placement, const Rates& host_rates, const std::optional<GpuRates>& gpu_rates = {});

  /// From that many rows of factors to the gradient.
  [[nodiscard]] double rebuild_s(const Layer& layer, std::int64_t rows) const;
  /// Whether every worker would rebuild the same bits from the layer's factors.
  [[nodiscard]] bool rebuilds_alike(const Layer& layer) const {
    return !has_product(layer.factors) || rates.unlike_rounding.empty();
  }
  /// For each value of the layer's dense gradient, or 0 if that is exact.
  [[nodiscard]] int lossy_bits(const Layer& layer) const {
    const bool is_exact = layer.stays_exact || layer.factors == FactorKind::sparse;
    return is_exact || layer.weights.count() < least_lossy_values ? 0 : gradient_bits;
  }
  /// When each worker sends to all others by way of the host: the busiest link's bytes, for each byte that one sends.
  [[nodiscard]] double direct_crossings() const { return direct_crossings_; }
  [[nodiscard]] bool uses_nccl() const { return gpu && gpu->uses_nccl && sites == 1; }
  [[nodiscard]] double roll_call_trips() const;
  [[nodiscard]] std::size_t most_bucket_bytes() const { return std::max(gpu ? gpu->call_bytes : 0, host_bucket_bytes); }
  /// If the layer goes dense: the room that it takes in a shared bucket, and its part of the bucket's latency.
  [[nodiscard]] double fused_bytes(const Layer& layer) const;
  [[nodiscard]] double latency_share(const Layer& layer) const;

  Rates host;
  std::optional<GpuRates> gpu;
  Rates rates;  ///< Those of the model's device.
  int workers;
  int servers;
  int sites = 1;
  bool one_host = true;     ///< Whether all the workers share a host.
  double crossings = 0;     ///< In an allgather, how many copies of one worker's part cross the busiest link.
  double nearby_share = 0;  ///< The most that the servers on one worker's host own.
  double group_size = 1;    ///< The most workers that pool their values for the servers.
  ShardLoads server_loads;
  int gradient_bits = 0;  ///< From the job's compression.

 private:
  double direct_crossings_ = 1;
};

}  // namespace poseidon
