#include "allreduce/estimate.h"

#include <cmath>

#include "core/code/quantiser.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

/// A code takes as long as so many sums.
constexpr double sums_to_pack = 2;
constexpr double sums_to_quantise = 6;

/// Those among whom the tensor crosses the slowest links: the workers, or a relay for each site.
int parties(const CostModel& costs) { return costs.sites > 1 ? costs.sites : costs.workers; }

double share_bytes(const Layer& layer, const CostModel& costs) {
  const double widening = costs.sites > 1 && is_half(layer.weights.dtype) ? 2 : 1;
  return widening * layer.size_bytes() * (parties(costs) - 1) / parties(costs);
}

double coded_crossings(const CostModel& costs) { return costs.sites > 1 ? 1 : costs.direct_crossings(); }
double coded_hops(const CostModel& costs) { return parties(costs) == 2 ? 1 : 2; }
double ring_hops(const CostModel& costs) { return 2 * (parties(costs) - 1); }

bool halves(const Layer& layer, const CostModel& costs) {
  return !costs.uses_nccl() && goes_by_halving(layer.weights.size_bytes(), parties(costs));
}

/// Packed values go straight to their owners. On a long link, that may save far more than the packing takes.
bool saves_hops(const Layer& layer, const CostModel& costs) {
  // The layers' hops overlap, and their packing does not.
  constexpr double layers_at_once = 8;
  constexpr double least_latency_s = 0.002;
  const double saved_s = (ring_hops(costs) - coded_hops(costs)) * costs.host.latency_s;
  return costs.host.latency_s >= least_latency_s && coded_crossings(costs) == 1 &&
         layers_at_once * sums_to_pack * share_bytes(layer, costs) / costs.host.add_bytes_per_s < saved_s;
}

Code code_for(const Layer& layer, const CostModel& costs) {
  // Packed exponents save an eighth of the bytes, for a core's time. On faster links, backward hides that much anyway.
  constexpr double slow_link_bytes_per_s = 250e6 / 8;
  const DType dtype = costs.sites > 1 ? sum_type(layer.weights.dtype) : layer.weights.dtype;
  const auto count = static_cast<double>(layer.weights.count());
  const auto own_bits = static_cast<double>(8 * size_of(dtype));
  if (costs.workers == 1) return {};
  if (const int bits = costs.lossy_bits(layer); bits > 0) {
    const auto code_bytes = static_cast<double>(quantised_bytes(bits, layer.weights.count()));
    return {.bits = bits, .share = 8 * code_bytes / (count * own_bits)};
  }
  if (costs.one_host || costs.uses_nccl() || halves(layer, costs)) return {};
  if (dtype != DType::float32 && dtype != DType::bfloat16) return {};
  const bool packs_exponents = costs.rates.link_bytes_per_s < slow_link_bytes_per_s;
  const double part_bits = layer.fits_16_bits && costs.sites == 1 ? 16 : own_bits;
  const double mean_bits = parties(costs) == 2 ? part_bits : own_bits;
  const double share = ((part_bits + mean_bits) / 2 - (packs_exponents ? 4 : 0)) / own_bits;
  // The ring leaves a host once, but coded values leave it once for each of its workers.
  if (share * coded_crossings(costs) >= 1 && !saves_hops(layer, costs)) return {};
  return {.packing = packs_exponents ? Packing::exponents : Packing::narrow, .share = share};
}

}  // namespace

Cost estimate_allreduce(const Layer& layer, const CostModel& costs) {
  const double own_bytes = share_bytes(layer, costs);
  // Over NCCL, the sums of a 16-bit type travel as float32.
  const double sent_bytes = own_bytes * (costs.uses_nccl() && is_half(layer.weights.dtype) ? 3 : 2);
  const double hops = halves(layer, costs) ? 2 * std::ceil(std::log2(costs.workers)) : ring_hops(costs);
  // Only the first hop goes beside the roll call. NCCL waits for that, and then for the chief's word.
  const double trips = costs.roll_call_trips() + (costs.uses_nccl() ? hops + 1 : hops - 1);
  Cost cost{.worker_link_s = sent_bytes / costs.rates.link_bytes_per_s,
            .product_s = costs.rebuild_s(layer, layer.most_rows),
            .adding_s = own_bytes / costs.rates.add_bytes_per_s,
            .latency_s = trips * costs.rates.latency_s,
            .bytes_sent = sent_bytes,
            .memory_bytes = costs.fused_bytes(layer),
            .code = code_for(layer, costs)};
  const bool is_lossy = cost.code.bits > 0;
  if (!is_lossy && cost.code.packing == Packing::none) return cost;

  cost.bytes_sent = 2 * own_bytes * cost.code.share;
  cost.worker_link_s = cost.bytes_sent * coded_crossings(costs) / costs.host.link_bytes_per_s;
  // Values are packed on the host, and rounded on their own device.
  cost.adding_s = is_lossy ? sums_to_quantise * own_bytes / costs.rates.add_bytes_per_s
                           : sums_to_pack * own_bytes / costs.host.add_bytes_per_s;
  cost.latency_s = (costs.roll_call_trips() + coded_hops(costs) - (is_lossy ? 0 : 1)) * costs.host.latency_s;
  return cost;
}

}  // namespace poseidon
