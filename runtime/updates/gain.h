// Makes up for what an adaptive optimizer loses when each worker runs it alone.
//
// Adam and its kin divide by the size of the gradients, and one worker's gradients are noisier than their mean. So the
// mean of the workers' updates is shorter than the update from the mean gradient would be, by up to the root of their
// number, and training is as with a lower rate. Each worker therefore lengthens its updates by a *gain*: the length of
// one worker's gradient over that of their mean. Both come from *probes*, a few values that travel as they are.
//
// A probe is what an update has beyond the momentum of the last one, which is the step's gradient as the optimizer has
// scaled it. Whole updates would agree more than gradients do, since momentum has averaged much of the noise away.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "core/math/half.h"
#include "core/math/tensor_view.h"

namespace poseidon {

/// What the gain needs to know of an optimizer, in one step.
struct Adaptation {
  /// The share of its estimate of the gradients' size that it has replaced. With 0, it keeps none, and gets no gain.
  double forgetting = 0;
  double momentum = 0;  ///< The share of the last update that is in this one.
};

/// Of one group of weights.
class Gain {
 public:
  static constexpr std::size_t probe_count = 32;

  Gain() { last_updates_.fill(NAN); }

  [[nodiscard]] float factor() const { return static_cast<float>(std::sqrt(square_)); }

  /// Where a probe lies in a group of `count` values, after so many rounds. They move now and then.
  static std::size_t place_of(std::size_t number, std::size_t count, std::uint64_t rounds) {
    const std::size_t stride = count / probe_count;
    return number * stride + (rounds / rounds_in_place * probe_count + number) * 2654435761U % 1000003 % stride;
  }

  /// Takes an update's value at that place.
  void probe(std::size_t number, float update, Adaptation adaptation) {
    const double fresh = update - adaptation.momentum * std::exchange(last_updates_.at(number), update);
    if (std::isfinite(fresh)) probes_.at(number) += static_cast<float>(fresh);
    forgetting_ = adaptation.forgetting;
  }

  /// Ends the round that makes it so many. The probes are in bfloat16.
  void append_probes(std::uint64_t rounds, std::vector<std::uint16_t>& all) {
    for (float& each : probes_) all.push_back(std::bit_cast<std::uint16_t>(BFloat16(std::exchange(each, 0))));
    if (rounds % rounds_in_place == 0) last_updates_.fill(NAN);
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
    // The first probes also stand for the step before them, and for the round in which they have travelled.
    if (own_ == 0) steps = 2 * steps + 1;
    own_ = kept_share * own_ + squares / workers;
    mean_ *= kept_share;
    for (const double sum : sums) mean_ += (sum / workers) * (sum / workers);
    // A few probes may well show a ratio above the true limit. Cutting those off would make the mean too low.
    const double ratio = own_ >= 2 * workers * mean_ ? 2 * workers : std::max(own_ / mean_, 1.0);
    // An optimizer that has so far had mean gradients takes larger steps, until it has forgotten those.
    square_ += std::min(forgetting_ * steps, 1.0) * (ratio - square_);
    square_ = std::min(square_, static_cast<double>(everyones.size()));
  }

 private:
  static constexpr std::uint64_t rounds_in_place = 64;

  std::array<float, probe_count> probes_{};
  std::array<float, probe_count> last_updates_{};  ///< NaN where they are not known.
  double forgetting_ = 0;
  double own_ = 0;
  double mean_ = 0;
  double square_ = 1;
};

}  // namespace poseidon
