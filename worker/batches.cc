#include "worker/batches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "worker/random.h"

namespace worker {

std::span<const std::uint32_t> deal(std::span<const std::uint32_t> samples, int rank, int workers) {
  // Rounding up gives the chief, whose loss the progress line shows, a sample whenever there is one.
  const auto start = [&](int part) { return (samples.size() * part + workers - 1) / workers; };
  return samples.subspan(start(rank), start(rank + 1) - start(rank));
}

Batches::Batches(std::int64_t samples, std::int64_t combined_batch, std::uint64_t seed)
    : combined_batch_(combined_batch), seed_(seed), order_(samples) {}

std::int64_t Batches::steps_per_epoch() const { return (std::ssize(order_) + combined_batch_ - 1) / combined_batch_; }

std::span<const std::uint32_t> Batches::at(std::int64_t step) {
  if (const std::int64_t epoch = step / steps_per_epoch(); epoch != epoch_) {
    epoch_ = epoch;
    Random random(seed_, Random::Use::order, epoch);
    std::iota(order_.begin(), order_.end(), 0U);
    for (std::size_t left = order_.size(); left > 1; --left) std::swap(order_[left - 1], order_[random.below(left)]);
  }
  const std::int64_t first = step % steps_per_epoch() * combined_batch_;
  return std::span(order_).subspan(first, std::min(combined_batch_, std::ssize(order_) - first));
}

}  // namespace worker
