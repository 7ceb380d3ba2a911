// Which samples each step and each worker takes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace worker {

/// One worker's part of some samples. The parts are disjoint and complete, and differ in size by at most one.
std::span<const std::uint32_t> deal(std::span<const std::uint32_t> samples, int rank, int workers);

/// Where in the data a step starts. Steps and epochs count from 0.
struct Position {
  std::int64_t step = 0;
  std::int64_t epoch = 0;
  std::int64_t sample = 0;  ///< In the epoch's order.
};

/// The batch of every step from `start` on. An epoch takes each sample once, so its last batch may be short.
class Batches {
 public:
  Batches(std::int64_t samples, std::int64_t batch, std::uint64_t seed, Position start = {});

  [[nodiscard]] std::int64_t steps_per_epoch() const { return steps_for(std::ssize(order_)); }
  [[nodiscard]] Position position(std::int64_t step) const;
  /// The start's step, if that epoch has begun by then.
  [[nodiscard]] std::int64_t first_step_of(std::int64_t epoch) const;

  /// Depends on the seed and the position alone. Valid until the next call.
  std::span<const std::uint32_t> at(std::int64_t step);

 private:
  [[nodiscard]] std::int64_t steps_for(std::int64_t samples) const { return (samples + batch_ - 1) / batch_; }

  std::int64_t batch_;
  std::uint64_t seed_;
  Position start_;
  std::int64_t epoch_ = -1;
  std::vector<std::uint32_t> order_;
};

}  // namespace worker
