// The scheme `sfb`, sufficient factor broadcasting: what it costs, and which layers `auto` may give it.
#include "sfb/sfb.h"

namespace poseidon {
namespace {

/// Of that many rows of the layer's factors.
double factor_bytes(const Layer& layer, std::int64_t rows) {
  const Shape& shape = layer.weights.shape;
  const std::size_t value_bytes = size_of(layer.factor_type());
  const std::size_t row_bytes =
      has_product(layer.factors) ? (shape[0] + shape[1]) * value_bytes : sizeof(std::int64_t) + shape[1] * value_bytes;
  return static_cast<double>(rows) * static_cast<double>(row_bytes);
}

Cost estimate_sfb(const Layer& layer, const CostModel& costs) {
  const double own_bytes = factor_bytes(layer, layer.most_rows);
  return {.worker_link_s = costs.crossings * own_bytes / costs.rates.link_bytes_per_s,
          .product_s = costs.rebuild_s(layer, layer.total_rows),
          .adding_s = own_bytes / costs.rates.add_bytes_per_s,
          .latency_s = (costs.roll_call_trips() + (costs.uses_nccl() ? 2 : 0)) * costs.rates.latency_s,
          .bytes_sent = own_bytes * (costs.sites > 1 ? costs.crossings : costs.workers - 1),
          .memory_bytes = factor_bytes(layer, layer.total_rows)};
}

std::string_view obstacle_to_sfb(const Layer& layer, const CostModel& costs, const Config& config, Budget budget) {
  const bool has_none = layer.factors == FactorKind::none || layer.total_rows == 0;
  if (has_none && !layer.why_no_factors.empty()) return layer.why_no_factors;
  if (layer.factors == FactorKind::none) return "no factors";
  if (!config.use_sfb) return "'use_sfb' is off";
  if (!costs.rebuilds_alike(layer)) return "the workers round products differently";
  if (layer.total_rows == 0) return "no factor rows expected";
  if (has_product(layer.factors) && layer.weights.dtype == DType::float64) return "no fast float64 GEMM";
  if (factor_bytes(layer, layer.most_rows) > budget.factor_bytes) return "factors larger than dense";
  if (factor_bytes(layer, layer.total_rows) > budget.memory_bytes) return "factors too large to keep";
  return {};
}

std::unique_ptr<Scheme> make_sfb(const SchemeContext& context) {
  return context.factors == FactorKind::sparse ? make_sparse_scheme(context) : make_factor_scheme(context);
}

}  // namespace

extern const SchemeType sfb_scheme{
    .name = "sfb", .make = make_sfb, .estimate = estimate_sfb, .obstacle = obstacle_to_sfb, .sends_factors = true};

}  // namespace poseidon
