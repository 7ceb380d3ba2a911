#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace worker {

/// One worker's part of some samples. The parts are disjoint and complete, and differ in size by at most one.
std::span<const std::uint32_t> deal(std::span<const std::uint32_t> samples, int rank, int workers);

/// The combined batch of every step. An epoch takes each sample once, so its last batch may be short.
class Batches {
 public:
  Batches(std::int64_t samples, std::int64_t combined_batch, std::uint64_t seed);

  [[nodiscard]] std::int64_t steps_per_epoch() const;

  /// Depends on the seed and the step alone. Valid until the next call.
  std::span<const std::uint32_t> at(std::int64_t step);

 private:
  std::int64_t combined_batch_;
  std::uint64_t seed_;
  std::int64_t epoch_ = -1;
  std::vector<std::uint32_t> order_;
};

}  // namespace worker
