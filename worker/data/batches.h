// Which samples each step and each worker takes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "worker/base/random.h"

namespace worker {

/// One worker's part of some samples. The parts are disjoint and complete, and differ in size by at most one.
inline std::span<const std::uint32_t> deal(std::span<const std::uint32_t> samples, int rank, int workers) {
  // Rounding up gives the chief, whose loss the progress line shows, a sample whenever there is one.
  const auto start = [&](int part) { return (samples.size() * part + workers - 1) / workers; };
  return samples.subspan(start(rank), start(rank + 1) - start(rank));
}

/// Where in the data a step starts. Steps and epochs count from 0.
struct Position {
  std::int64_t step = 0;
  std::int64_t epoch = 0;
  std::int64_t sample = 0;  ///< In the epoch's order.
};

/// The batch of every step from `start` on. An epoch takes each sample once, so its last batch may be short.
class Batches {
 public:
  Batches(std::int64_t samples, std::int64_t batch, std::uint64_t seed, Position start = {})
      : batch_(batch), seed_(seed), start_(start), order_(samples) {}

  [[nodiscard]] std::int64_t steps_per_epoch() const { return steps_for(std::ssize(order_)); }
  [[nodiscard]] Position position(std::int64_t step) const {
    const std::int64_t later = step - first_step_of(start_.epoch + 1);
    if (later < 0) return {step, start_.epoch, start_.sample + (step - start_.step) * batch_};
    return {step, start_.epoch + 1 + later / steps_per_epoch(), later % steps_per_epoch() * batch_};
  }

  /// The start's step, if that epoch has begun by then.
  [[nodiscard]] std::int64_t first_step_of(std::int64_t epoch) const {
    if (epoch <= start_.epoch) return start_.step;
    return start_.step + steps_for(std::ssize(order_) - start_.sample) + (epoch - start_.epoch - 1) * steps_per_epoch();
  }

  /// Depends on the seed and the position alone. Valid until the next call.
  std::span<const std::uint32_t> at(std::int64_t step) {
    const auto [unused, epoch, first] = position(step);
    if (epoch != epoch_) {
      epoch_ = epoch;
      Random random(seed_, Random::Use::order, epoch);
      std::iota(order_.begin(), order_.end(), 0U);
      for (std::size_t left = order_.size(); left > 1; --left) std::swap(order_[left - 1], order_[random.below(left)]);
    }
    return std::span(order_).subspan(first, std::min(batch_, std::ssize(order_) - first));
  }

 private:
  [[nodiscard]] std::int64_t steps_for(std::int64_t samples) const { return (samples + batch_ - 1) / batch_; }

  std::int64_t batch_;
  std::uint64_t seed_;
  Position start_;
  std::int64_t epoch_ = -1;
  std::vector<std::uint32_t> order_;
};

}  // namespace worker
