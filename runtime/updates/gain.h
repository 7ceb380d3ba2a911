// Makes up for what an adaptive optimizer loses when each worker runs it alone.
//
// Adam and its kin divide by the size of the gradients, and one worker's gradients are noisier than their mean. So the
// mean of the workers' updates is shorter than the update from the mean gradient would be, by up to the root of their
// number, and training is as with a lower rate. Each worker therefore lengthens its updates by a *gain*: the length of
// one worker's update over that of their mean. Both come from *probes*, a few values that travel as they are.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "core/math/half.h"
#include "core/math/tensor_view.h"

namespace poseidon {

/// Of one group of weights.
class Gain {
 public:
  static constexpr std::size_t probe_count = 32;

  [[nodiscard]] float factor() const { return static_cast<float>(std::sqrt(square_)); }

  /// Takes an update's values from `first` on, in a group of `count`. The probes move from round to round. `forgetting`
  /// is the share of its estimate of the gradients' size that the optimizer has replaced in this step.
  void probe(std::uint64_t round, std::size_t count, std::size_t first, std::span<const float> update,
             double forgetting) {
    const std::size_t stride = count / probe_count;
    for (std::size_t number = first / stride; number * stride < first + update.size(); ++number) {
      const std::size_t place = number * stride + (round * probe_count + number) * 2654435761U % 1000003 % stride;
      if (place >= first && place < first + update.size()) probes_.at(number) += update[place - first];
    }
    forgetting_ = forgetting;
  }

  /// As bfloat16. The next round's start from zero.
  void append_probes(std::vector<std::uint16_t>& all) {
    for (float& each : probes_) all.push_back(std::bit_cast<std::uint16_t>(BFloat16(std::exchange(each, 0))));
  }

  /// Takes each worker's probes of a round that stands for so many steps.
  void follow(std::span<const std::span<const std::uint16_t>> everyones, int steps) {
    constexpr double kept_share = 0.9;
    std::array<double, probe_count> sums{};
    double squares = 0;
    double workers = 0;
    for (const std::span<const std::uint16_t> probes : everyones) {
      if (std::ranges::all_of(probes, [](std::uint16_t each) { return each == 0; })) continue;
      ++workers;
      for (std::size_t number = 0; number < probe_count; ++number) {
        const double value = static_cast<float>(std::bit_cast<BFloat16>(probes[number]));
        sums.at(number) += value;
        squares += value * value;
      }
    }
    if (workers == 0 || !std::isfinite(squares)) return;
    // The first probes also stand for the round that has been trained while they travelled.
    if (own_ == 0) steps *= 2;
    own_ = kept_share * own_ + squares / workers;
    mean_ *= kept_share;
    for (const double sum : sums) mean_ += (sum / workers) * (sum / workers);
    // An optimizer that has so far had mean gradients takes larger steps, until it has forgotten those.
    const double ratio = own_ >= workers * mean_ ? workers : std::max(own_ / mean_, 1.0);
    square_ += std::min(forgetting_ * steps, 1.0) * (ratio - square_);
  }

 private:
  std::array<float, probe_count> probes_{};
  double forgetting_ = 0;
  double own_ = 0;
  double mean_ = 0;
  double square_ = 1;
};

}  // namespace poseidon
