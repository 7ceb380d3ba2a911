// The processor works through forward and backward, and hands the link a *transfer* whenever a layer has something to
// send. The link carries the earliest layer's first, and takes a share of the processor while it does. After backward,
// the processor rebuilds the factors in the order of their arrival. The step ends when every layer has its mean.
#include <algorithm>
#include <limits>
#include <map>

#include "predict/predict.h"

namespace poseidon {
namespace {

/// Sending a byte over TCP and receiving one takes a core as long as adding this many.
constexpr double adds_per_tcp_byte = 4;

struct Transfer {
  std::size_t layer = 0;
  double link_s = 0;
  double processor_share = 0;
  double latency_s = 0;
  double rebuild_s = 0;
};

struct Handover {
  double computed_s = 0;  ///< As in the profile.
  double product_s = 0;   ///< What the processor does first.
  Transfer transfer;
};

class Simulation {
 public:
  void start(const Transfer& transfer) { transfers_.emplace(transfer.layer, transfer); }

  void compute(double work_s) {
    while (work_s > 0 && !transfers_.empty()) {
      const Transfer& first = transfers_.begin()->second;
      const double speed = 1 - first.processor_share;
      if (work_s < speed * first.link_s) return carry(work_s / speed);
      work_s -= speed * first.link_s;
      carry(first.link_s);
    }
    now_s_ += work_s;
  }

  double finish() {
    constexpr double never = std::numeric_limits<double>::infinity();
    while (!transfers_.empty() || !arrivals_.empty()) {
      const double arrival_s = arrivals_.empty() ? never : arrivals_.begin()->first;
      if (!transfers_.empty() && now_s_ + transfers_.begin()->second.link_s <= arrival_s) {
        carry(transfers_.begin()->second.link_s);
        continue;
      }
      carry(std::max(arrival_s - now_s_, 0.0));
      compute(arrivals_.extract(arrivals_.begin()).mapped());
    }
    return now_s_;
  }

 private:
  /// For no longer than the first transfer takes, if there is one.
  void carry(double seconds) {
    now_s_ += seconds;
    if (transfers_.empty()) return;
    Transfer& first = transfers_.begin()->second;
    first.link_s -= seconds;
    if (first.link_s > 0) return;
    arrivals_.emplace(now_s_ + first.latency_s, first.rebuild_s);
    transfers_.erase(transfers_.begin());
  }

  double now_s_ = 0;
  std::multimap<std::size_t, Transfer> transfers_;  ///< By layer.
  std::multimap<double, double> arrivals_;          ///< When each will be there, and the time to rebuild it.
};

Transfer transfer_of(std::size_t layer, const Cost& cost, const Profile& profile, const Rates& rates) {
  const double link_s = std::max(cost.worker_link_s, cost.server_link_s);
  const double tcp_s = link_s * rates.link_bytes_per_s * adds_per_tcp_byte / rates.add_bytes_per_s;
  const double processor_s = profile.threads > 0 ? tcp_s + cost.adding_s : 0;
  // One thread moves the bytes, so it can be slower than the link.
  const double seconds = std::max(link_s, processor_s);
  return {layer, seconds, processor_s > 0 ? processor_s / seconds / profile.threads : 0, cost.latency_s};
}

}  // namespace

double predict_step_s(const Profile& profile, const CostModel& costs, std::span<const Choice> choices) {
  std::vector<Handover> handovers;
  for (std::size_t index = 0; index < profile.layers.size(); ++index) {
    const Layer& layer = profile.layers[index];
    const LayerTimes& times = profile.times[index];
    Cost cost = choices[index].scheme->estimate(layer, costs);
    const double own_product_s = costs.rebuild_s(layer, layer.most_rows);
    if (times.product_s && own_product_s > 0) cost.product_s *= *times.product_s / own_product_s;
    Transfer transfer = costs.workers > 1 ? transfer_of(index, cost, profile, costs.rates) : Transfer{index};
    if (!choices[index].scheme->sends_factors) {
      handovers.push_back({times.ready_s, cost.product_s, transfer});
      continue;
    }
    if (times.input_s && has_product(layer.factors)) {
      const Shape& shape = layer.weights.shape;
      const double input_s = transfer.link_s * static_cast<double>(shape[1]) / static_cast<double>(shape[0] + shape[1]);
      handovers.push_back({*times.input_s, 0, {index, input_s, transfer.processor_share}});
      transfer.link_s -= input_s;
    }
    transfer.rebuild_s = cost.product_s;
    handovers.push_back({times.ready_s, 0, transfer});
  }
  std::ranges::stable_sort(handovers, {}, &Handover::computed_s);

  Simulation simulation;
  double computed_s = 0;
  for (const Handover& handover : handovers) {
    simulation.compute(handover.computed_s - computed_s + handover.product_s);
    computed_s = handover.computed_s;
    simulation.start(handover.transfer);
  }
  const double gathered_s = profile.gathered_bytes * (costs.workers - 1) / costs.rates.link_bytes_per_s;
  if (gathered_s > 0) simulation.start({.layer = profile.layers.size(), .link_s = gathered_s});
  return simulation.finish();
}

double predict_step_of_updates_s(const Profile& profile, const CostModel& costs, Compression compression) {
  // A core takes as long for the passes over the weights and for their codes as for so many sums.
  constexpr double sums_per_update = 20;
  const CostModel alone({{0}, {}}, costs.host);
  double computing_s = predict_step_s(profile, alone, std::vector<Choice>(profile.layers.size()));
  double link_s = 0;
  for (const Layer& layer : profile.layers) {
    link_s += estimate_updates(layer, costs, compression).worker_link_s;
    computing_s += sums_per_update * layer.size_bytes() / costs.host.add_bytes_per_s;
  }
  return std::max(computing_s, link_s) + profile.gathered_bytes * (costs.workers - 1) / costs.host.link_bytes_per_s;
}

}  // namespace poseidon
