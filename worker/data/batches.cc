#include "worker/data/batches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "worker/base/random.h"

namespace worker {

std::span<const std::uint32_t> deal(std::span<const std::uint32_t> samples, int rank, int workers) {
  // Rounding up gives the chief, whose loss the progress line shows, a sample whenever there is one.
  const auto start = [&](int part) { return (samples.size() * part + workers - 1) / workers; };
  return samples.subspan(start(rank), start(rank + 1) - start(rank));
}

Batches::Batches(std::int64_t samples, std::int64_t batch, std::uint64_t seed, Position start)
    : batch_(batch), seed_(seed), start_(start), order_(samples) {}

std::int64_t Batches::first_step_of(std::int64_t epoch) const {
  if (epoch <= start_.epoch) return start_.step;
  return start_.step + steps_for(std::ssize(order_) - start_.sample) + (epoch - start_.epoch - 1) * steps_per_epoch();
}

Position Batches::position(std::int64_t step) const {
  const std::int64_t later = step - first_step_of(start_.epoch + 1);
  if (later < 0) return {step, start_.epoch, start_.sample + (step - start_.step) * batch_};
  return {step, start_.epoch + 1 + later / steps_per_epoch(), later % steps_per_epoch() * batch_};
}

std::span<const std::uint32_t> Batches::at(std::int64_t step) {
  const auto [unused, epoch, first] = position(step);
  if (epoch != epoch_) {
    epoch_ = epoch;
    Random random(seed_, Random::Use::order, epoch);
    std::iota(order_.begin(), order_.end(), 0U);
    for (std::size_t left = order_.size(); left > 1; --left) std::swap(order_[left - 1], order_[random.below(left)]);
  }
  return std::span(order_).subspan(first, std::min(batch_, std::ssize(order_) - first));
}

}  // namespace worker
