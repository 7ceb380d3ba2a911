// The optimizer, and the schedules of its rate.
#pragma once

#include <cstdint>

#include "worker/network/buffer.h"

namespace worker {

enum class Schedule : std::uint8_t { constant, linear, cosine };

/// The share of the full rate that a step, counted from 0, gets.
double rate_factor(Schedule schedule, std::int64_t step, std::int64_t steps);

/// One step of torch.optim.SGD: v ← momentum·v + g + weight_decay·w, then w ← w − rate·v.
struct Sgd {
  float rate = 0;
  float momentum = 0;
  float weight_decay = 0;

  void update(const Buffer& weights, const Buffer& velocity, const Buffer& gradient) const;
};

}  // namespace worker
