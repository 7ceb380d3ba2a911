#include "worker/network/sgd.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace worker {
namespace {

#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void update_range(Sgd sgd, float* weights, float* velocity, const float* gradient, std::int64_t count) {
  // A dead unit's velocity would decay into the subnormal numbers and stay there, where arithmetic is slow.
  constexpr float negligible = 1e-30F;
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const float speed = sgd.momentum * velocity[i] + (gradient[i] + sgd.weight_decay * weights[i]);
    velocity[i] = std::abs(speed) < negligible ? 0 : speed;
    weights[i] -= sgd.rate * speed;
  }
}

}  // namespace

double rate_factor(Schedule schedule, std::int64_t step, std::int64_t steps) {
  const double done = static_cast<double>(step) / static_cast<double>(steps);
  if (schedule == Schedule::linear) return 1 - done;
  if (schedule == Schedule::cosine) return (1 + std::cos(std::numbers::pi * done)) / 2;
  return 1;
}

void Sgd::update(const Buffer& weights, const Buffer& velocity, const Buffer& gradient) const {
  constexpr std::int64_t chunk = 1 << 16;
  const std::int64_t count = weights.size();
#pragma omp parallel for if (count > chunk)
  for (std::int64_t first = 0; first < count; first += chunk) {
    update_range(*this, weights.data() + first, velocity.data() + first, gradient.data() + first,
                 std::min(count - first, chunk));
  }
}

}  // namespace worker
